//! A line keeps more and more memory. `growth::leaks` says how that is detected.

use memshim_trace::pool::{Amount, Pool, PoolKind};
use schemars::JsonSchema;
use serde::Serialize;

use super::{Kind, Severity};
use crate::document::{Document, Section};
use crate::growth::{self, HolderKind};
use crate::limits::{Limit, Outlook};
use crate::rows::{HolderRow, PlaceFields, PoolFields, whole};
use crate::site_table::View;
use crate::sites::Place;
use crate::words::units::{self, count, counted, duration, size};
use crate::{Facts, ProcessId, words};

/// How many of the lines that leak through the same holder are named.
const MAX_OTHERS_NAMED: usize = 3;

#[derive(Serialize, JsonSchema)]
pub struct Leak {
    #[serde(flatten)]
    pub process: ProcessId,
    /// The pool that grew most.
    #[serde(flatten)]
    pub pool: PoolFields,
    pub estimated: bool,
    /// All that the line held at the end of its loop.
    pub bytes: u64,
    /// Two standard deviations of the part that is known from samples.
    pub error_bytes: Option<u64>,
    pub blocks: Option<u64>,
    pub tensors: u64,
    pub bytes_per_step: Option<u64>,
    pub tensors_per_step: Option<f64>,
    pub bytes_per_second: u64,
    /// Whether the site is known only from a sample of the blocks.
    pub site_is_sampled: bool,
    pub holder: Option<HolderRow>,
    pub advice: &'static str,
    pub outlook: Option<OutlookRow>,
    /// The slower lines that leak through the same holder.
    pub others: Vec<Leak>,
    #[serde(flatten)]
    pub place: PlaceFields,
    #[serde(skip)]
    pub detail: growth::Leak,
}

/// A prediction of when the leak fills a limit, if it goes on at its rate.
#[derive(Serialize, JsonSchema)]
pub struct OutlookRow {
    pub limit: Limit,
    pub limit_bytes: u64,
    /// The time until the limit is reached, counted from the end of the growth that was seen.
    pub seconds: f64,
    pub step: Option<u64>,
}

impl Leak {
    fn new(leak: &growth::Leak, process: ProcessId) -> Self {
        Self {
            process,
            pool: leak.pool.into(),
            estimated: leak.estimated,
            bytes: leak.amount.bytes,
            error_bytes: leak.error_bytes(),
            blocks: words::blocks(leak.is_sampled(leak.pool), leak.amount.blocks),
            tensors: leak.tensors,
            bytes_per_step: leak.per_step.map(|rate| whole(rate.bytes)),
            tensors_per_step: leak.per_step.map(|rate| rate.tensors),
            bytes_per_second: whole(leak.bytes_per_second),
            site_is_sampled: leak.place.is_sampled,
            holder: leak.holder.as_ref().map(HolderRow::from),
            advice: advice(leak),
            outlook: leak.outlook.map(|Outlook { room, seconds, step }| OutlookRow {
                limit: room.limit,
                limit_bytes: room.limit_bytes,
                seconds,
                step,
            }),
            others: leak.others.iter().map(|other| Self::new(other, process)).collect(),
            place: (&leak.place).into(),
            detail: leak.clone(),
        }
    }
}

impl Kind for Leak {
    fn find(facts: &Facts<'_>) -> Vec<Self> {
        facts.growth.leaks.iter().map(|leak| Self::new(leak, facts.id_of(leak.pid))).collect()
    }

    fn severity(&self) -> Severity {
        Severity::Problem
    }

    fn headline(&self) -> String {
        let leak = &self.detail;
        format!("Leak at {}, {}", words::subject(&leak.place, 40), words::rate(leak))
    }

    fn describe(&self, view: &View<'_>) -> Document {
        let leak = &self.detail;
        let text = format!(
            "{} {} and holds {}{}",
            words::subject(&leak.place, 50),
            words::keeps(leak),
            words::about(leak.estimated),
            size(leak.amount.bytes)
        );
        let parts: Vec<_> =
            leak.parts.iter().map(|(pool, held)| part(leak, *pool, *held)).collect();
        let section = Section::new("LEAK", text)
            .place("made at", &leak.place, view.named(leak.pid))
            .detail("held by", leak.holder.as_ref().map_or("unknown".into(), words::holder))
            .detail("what", parts.join(", "))
            .detail("evidence", evidence(leak))
            .detail_if("with it", others(leak))
            .detail_if("outlook", leak.outlook.as_ref().map(outlook))
            .detail("try", self.advice);
        vec![section]
    }

    fn weight(&self) -> u64 {
        self.bytes_per_second
    }

    fn pid(&self) -> Option<u32> {
        Some(self.process.pid)
    }

    fn place(&self) -> Option<&Place> {
        Some(&self.detail.place)
    }

    fn at_ns(&self) -> Option<u64> {
        Some(self.detail.since_ns)
    }
}

/// "149 MiB of cpu-tensors in 149 tensors".
fn part(leak: &growth::Leak, pool: Pool, held: Amount) -> String {
    if leak.is_sampled(pool) {
        let what = if pool == Pool::PYTHON { "Python objects".into() } else { pool.to_string() };
        return format!("~{} {} of {what}", size(held.bytes), words::error(held));
    }
    let blocks = counted(held.blocks, words::block(pool.kind));
    format!("{}{} of {pool} in {blocks}", words::about(leak.is_doubtful), size(held.bytes))
}

fn evidence(leak: &growth::Leak) -> String {
    let [from, to] =
        [leak.floor.first(), leak.floor.last()].map(|end| end.map_or(0.0, |(x, _)| *x));
    let span = match leak.per_step {
        Some(_) => format!("steps {}-{}", count(from as u64), count(to as u64)),
        None => format!("{} to {}", duration(from), duration(to)),
    };
    format!(
        "its floor rose in {} of {} samples, {span}   {}",
        count(leak.rises as u64),
        count(leak.floor.len() as u64 - 1),
        sparkline(&leak.floor)
    )
}

fn others(leak: &growth::Leak) -> Option<String> {
    let line = |other: &growth::Leak| {
        format!("{} ({})", words::fit_end(&words::line(&other.place), 30), words::rate(other))
    };
    let unnamed = leak.others.len().saturating_sub(MAX_OTHERS_NAMED) as u64;
    let more = (unnamed > 0).then(|| counted(unnamed, "more line"));
    let lines: Vec<_> = leak.others.iter().take(MAX_OTHERS_NAMED).map(line).chain(more).collect();
    (!lines.is_empty()).then(|| lines.join(", "))
}

fn sparkline(floor: &[(f64, u64)]) -> String {
    const WIDTH: u8 = 12;
    let [from, to] = [floor.first(), floor.last()].map(|end| end.map_or(0.0, |(x, _)| *x));
    // The samples of a thinned trace lie closer together towards its end.
    let columns = (0..WIDTH).filter_map(|column| {
        let x = from + (to - from) * f64::from(column) / f64::from(WIDTH - 1);
        floor.get(floor.partition_point(|(own, _)| *own < x)).or(floor.last())
    });
    units::sparkline(&columns.map(|(_, bytes)| *bytes).collect::<Vec<_>>())
}

fn outlook(outlook: &Outlook) -> String {
    // It is a projection, so two digits are enough.
    let rounded = |step: u64| 10u64.pow(step.max(1).ilog10().saturating_sub(1));
    let step = outlook
        .step
        .map(|step| format!(", near step {}", count(step / rounded(step) * rounded(step))));
    format!(
        "at this rate it fills {} in ~{}{}",
        words::limit(&outlook.room),
        duration(outlook.seconds),
        step.unwrap_or_default()
    )
}

fn advice(leak: &growth::Leak) -> &'static str {
    let keeps_tensors = leak.tensors > 2 && leak.tensors_per_second > 0.0;
    match (leak.holder.as_ref().map(|holder| &holder.kind), leak.pool.kind) {
        (Some(HolderKind::Graph), _) => {
            "Keep .detach() or .item() of it, or run under torch.no_grad()."
        }
        (Some(HolderKind::View), _) => {
            "Keep a .clone() of the view: a view keeps its whole storage."
        }
        (Some(HolderKind::Hook), _) => "Register the hook once, or call .remove() on its handle.",
        (Some(HolderKind::Cache), _) => "Give the cache a maxsize, or clear it.",
        (Some(HolderKind::Traceback), _) => {
            "Keep str(error), not the error: its traceback has every local of every frame."
        }
        (Some(HolderKind::Cycle), _) => words::CYCLE_ADVICE,
        (_, PoolKind::MappedTensors) => {
            "These lie in shared memory or a mapped file, as a DataLoader worker's batches do, and each \
             takes a descriptor too. Keep fewer, or a .clone() of the part that you need."
        }
        (Some(HolderKind::Plain(_)), _) if keeps_tensors => {
            "Keep fewer of them, or keep numbers (.item()) in place of tensors."
        }
        (Some(HolderKind::Plain(_)), _) => "Limit its size, or empty it regularly.",
        (None, PoolKind::Heap) if leak.place.operator.is_some() && !keeps_tensors => {
            "An operator's own library keeps this. If it is a cache by shape, pad the inputs to a few \
             shapes; for oneDNN's two, set ONEDNN_PRIMITIVE_CACHE_CAPACITY=16 and LRU_CACHE_CAPACITY=16."
        }
        (None, PoolKind::Heap) if !keeps_tensors => {
            "If C code allocates it, look for the missing free. MEMSHIM_NATIVE=1 names the function."
        }
        (None, _) => "Look for what keeps the result of this line from one step to the next.",
    }
}
