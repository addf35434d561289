//! Which lines keep more and more memory?
//!
//! A leak is growth that goes on. It is not what is alive at exit (most leaks are freed when `main`
//! returns), nor what is large, nor what is old. So each site's floor (see `floors`) is followed
//! through the job's loop: by step where there are steps, and by time after the last of them. A
//! site leaks if its floor passes the test in `steady` and its gain is not negligible.

use std::ops::Range;

use memshim_trace::context::ContextId;
use memshim_trace::pool::{Amount, Pool, PoolKind};
use memshim_trace::record::ExitKind;
use memshim_trace::steps::StepSource;

use super::floors::{self, Axis, Series, sums};
use super::holder::{self, Holder};
use super::role::Role;
use super::sawtooth::{self, Recurring};
use super::steady;
use crate::accuracy::{is_estimated, sampling_error};
use crate::limits::Outlook;
use crate::sites::{Place, Sites};

/// Growth is negligible if it is below both this and `MIN_TENSORS`.
const MIN_BYTES: u64 = 256 << 10;
const MIN_TENSORS: u64 = 100;

/// A line with fewer blocks or samples than this may have got them by chance.
const MIN_SAMPLES: u64 = 4;
/// In a sampled pool, this takes the place of `MIN_BYTES`.
const MIN_SAMPLED_BYTES: u64 = 1 << 20;

/// If a job did not end well, growth in model code that is not measured in steps must span this
/// many passes through the model. Within one pass, activations pile up as steadily as a leak.
const MIN_PASSES: u64 = 4;

/// The steps or the seconds of work over which a program was checked for leaks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Judged {
    Steps(u64),
    Seconds(f64),
    TooShort,
}

/// A site whose floor keeps rising.
#[derive(Clone)]
pub struct Leak {
    pub pid: u32,
    /// The pool that has most of the growth.
    pub pool: Pool,
    pub place: Place,
    /// What the site held in each pool at the end of the loop, without what each step frees again.
    /// `amount` is the sum, in which no byte counts twice.
    pub parts: Vec<(Pool, Amount)>,
    pub amount: Amount,
    pub tensors: u64,
    pub bytes_per_second: f64,
    pub tensors_per_second: f64,
    /// `None` where the growth was not seen across steps.
    pub per_step: Option<PerStep>,
    /// The site's floor as `(x, bytes)`, where `x` is the step if `per_step` is known, and
    /// otherwise the time in seconds.
    pub floor: Vec<(f64, u64)>,
    /// For each entry of `floor`, the floor of the site's count of tensors, or of blocks if it has
    /// no tensors.
    pub floor_counts: Vec<u64>,
    /// The floor rose this many times between the first and the last entry of `floor`.
    pub rises: usize,
    /// When the growth that was judged begins and ends.
    pub since_ns: u64,
    pub until_ns: u64,
    /// Events were lost, and a lost release looks like growth.
    pub is_doubtful: bool,
    /// Whether `is_doubtful` is set, or more than 1% of the bytes are known only from samples.
    pub estimated: bool,
    sampled_pools: Vec<Pool>,
    pub holder: Option<Holder>,
    /// The slower lines that leak through the same holder.
    pub others: Vec<Leak>,
    pub outlook: Option<Outlook>,
}

#[derive(Clone, Copy)]
pub struct PerStep {
    pub bytes: f64,
    pub tensors: f64,
}

pub fn find(sites: &Sites<'_>, role: Role) -> (Judged, Vec<Leak>, Vec<Recurring>) {
    let (program, points) = (sites.program, floors::points(sites, u64::MAX));
    let ended_well = program.ending.is_some_and(|ending| ending.how == ExitKind::Exit(0));
    if role == Role::Tool {
        return (Judged::TooShort, Vec::new(), Vec::new());
    }
    let by_step = floors::by_step(sites, points);
    let has_optimizer = program.ticks.ticks(StepSource::Optimizer) > 0;
    let after = program.ticks.best().filter(|_| by_step.is_some() || has_optimizer);
    let axes: Vec<_> = by_step.into_iter().chain(floors::by_work(sites, points, after)).collect();
    let judged = match (axes.first(), program.steps()) {
        (Some(axis), Some((_, steps))) if axis.counts_steps => Judged::Steps(steps),
        // If the optimizer's steps were too few, the program counts as too short, however long the
        // work after them.
        (Some(axis), _) if !has_optimizer => Judged::Seconds(axis.length()),
        _ => Judged::TooShort,
    };
    let all = floors::of(sites, points);
    let leaks = search(sites, &all, &axes, ended_well);
    // A helper can be found healthy, but never leaking: if it grows, it may only be preparing data.
    if role == Role::Helper && !leaks.is_empty() {
        return (Judged::TooShort, Vec::new(), Vec::new());
    }
    let recurring = all
        .iter()
        .filter_map(|site| sawtooth::find(sites, &resident_and_mapped(site).0, axes.first()?));
    let recurring =
        recurring.filter(|found| leaks.iter().all(|leak| !leak.has_line(&found.place))).collect();
    (judged, leaks, recurring)
}

/// Whether a line of the user's code piled up blocks, in a program that was too short to be judged.
/// A fork child must still hold them at its end, since a worker's batch also piles up.
pub fn may_have_leaked(sites: &Sites<'_>) -> bool {
    let points = floors::points(sites, u64::MAX);
    let has_piled_up = |series: &Series| {
        let held = if sites.program.identity.is_fork {
            series.live_before(points.len())
        } else {
            series.most
        };
        series.is_users
            && series.pool != Pool::MMAP
            && held.bytes >= MIN_SAMPLED_BYTES
            && held.blocks >= MIN_SAMPLES
    };
    sites.ran_users_code() && floors::of(sites, points).iter().flatten().any(has_piled_up)
}

/// The pool and the context of the line that gained most in a stretch of time, and how much.
pub fn most_gained(sites: &Sites<'_>, time: Range<u64>) -> Option<(Pool, ContextId, u64)> {
    let points = floors::points(sites, time.end);
    let first = points.partition_point(|point| point.end_ns < time.start);
    let gain =
        |series: &Series| (series.live_before(points.len()) - series.live_before(first)).bytes;
    let on_host = floors::of(sites, points)
        .into_iter()
        .flatten()
        .filter(|series| series.pool.device.is_none());
    let series = on_host
        .filter(|series| gain(series) >= 1 << 20)
        .max_by_key(|series| (series.pool != Pool::MMAP, gain(series)))?;
    Some((series.pool, *series.grown(sites, first..points.len()).first()?, gain(&series)))
}

impl Leak {
    pub fn is_sampled(&self, pool: Pool) -> bool {
        self.sampled_pools.contains(&pool)
    }

    /// The sampling error of the leak's bytes, if any of them are in a sampled pool.
    pub fn error_bytes(&self) -> Option<u64> {
        let sampled = self.parts.iter().filter(|(pool, _)| self.is_sampled(*pool));
        sampled.map(|(_, amount)| *amount).reduce(|sum, more| sum + more).map(sampling_error)
    }

    pub fn has_line(&self, place: &Place) -> bool {
        std::iter::once(self).chain(&self.others).any(|leak| leak.place.line() == place.line())
    }
}

/// The leaks as they stood when a request for `pool` failed.
pub fn before_failure(sites: &Sites<'_>, pool: Pool, at_ns: u64) -> Vec<Leak> {
    let points = floors::points(sites, at_ns);
    let axes: Vec<_> = floors::by_step(sites, points)
        .into_iter()
        .chain(floors::by_allocation(points, pool))
        .collect();
    search(sites, &floors::of(sites, points), &axes, false)
}

/// Splits a site's series into those of resident pools and those of mappings. A mapping may never
/// be touched, so mappings are judged only if nothing else of the site leaks.
fn resident_and_mapped(site: &[Series]) -> (Vec<&Series>, Vec<&Series>) {
    let parts = site
        .iter()
        .filter(|series| series.pool != Pool::PYTHON || series.most.blocks >= MIN_SAMPLES);
    parts.partition(|series| series.pool.kind != PoolKind::Mmap)
}

/// Finds the leaks, fastest first. Lines that leak through the same holder are merged into one
/// leak.
fn search(sites: &Sites<'_>, all: &[Vec<Series>], axes: &[Axis], ended_well: bool) -> Vec<Leak> {
    let judge_site = |site: &Vec<Series>| {
        let (resident, mapped) = resident_and_mapped(site);
        let mut tries = [&resident, &mapped]
            .into_iter()
            .flat_map(|parts| axes.iter().map(move |axis| (parts, axis)));
        tries.find_map(|(parts, axis)| judge(sites, parts, axis, ended_well))
    };
    let mut lines: Vec<_> = all.iter().filter_map(judge_site).collect();
    lines.sort_by(|a, b| b.bytes_per_second.total_cmp(&a.bytes_per_second));
    let mut leaks = Vec::<Leak>::new();
    for line in lines {
        let cause = |leak: &Leak| leak.holder.as_ref().map(|holder| holder.cause);
        match leaks.iter_mut().find(|leak| cause(&line).is_some() && cause(leak) == cause(&line)) {
            Some(leak) => leak.others.push(line),
            None => leaks.push(line),
        }
    }
    leaks
}

fn block_floors(sites: &Sites<'_>, parts: &[&Series], axis: &Axis) -> Vec<u64> {
    let mut blocks = vec![0u64; axis.samples.len()];
    for series in parts.iter().filter(|series| !sites.program.is_sampled(series.pool)) {
        for (sum, floor) in blocks.iter_mut().zip(series.floors(axis)) {
            *sum = sum.saturating_add(floor.blocks);
        }
    }
    blocks
}

fn judge(sites: &Sites<'_>, parts: &[&Series], axis: &Axis, ended_well: bool) -> Option<Leak> {
    let most: Amount = parts.iter().map(|series| series.most).sum();
    if most.bytes < MIN_BYTES && most.blocks < MIN_TENSORS {
        return None;
    }
    let largest = parts.iter().max_by_key(|series| series.most.bytes)?.pool;
    let is_sampled = |pool: Pool| sites.program.is_sampled(pool);
    let min_bytes = if is_sampled(largest) { MIN_SAMPLED_BYTES } else { MIN_BYTES };
    let (bytes, tensors) = sums(parts, axis);
    let progress: Vec<_> = axis.samples.iter().map(|sample| sample.progress).collect();
    let growth = steady::growth(&progress, &bytes, !axis.counts_steps)?;
    let (kept_bytes, kept_tensors) =
        (steady::kept(&bytes[..=growth.end]), steady::kept(&tensors[..=growth.end]));
    let gain = |kept: &[u64], from: usize, to: usize| kept[to] - kept[from];
    let is_negligible = gain(&kept_bytes, growth.from, growth.end) < min_bytes
        && gain(&kept_tensors, growth.from, growth.end) < MIN_TENSORS;
    // The growth must span a larger share of the run if the job ended well, since such a job may
    // only have been collecting results near its end.
    let min_share = if ended_well { 0.25 } else { 0.02 };
    if is_negligible || progress[growth.end] - progress[growth.start] < min_share * axis.work {
        return None;
    }

    let (from, to) = (&axis.samples[growth.from], &axis.samples[growth.to]);
    let [byte_gain, tensor_gain] =
        [&kept_bytes, &kept_tensors].map(|kept| gain(kept, growth.from, growth.to) as f64);
    let (steps, seconds) = (to.progress - from.progress, (to.seconds - from.seconds).max(1e-9));
    let last_point = axis.samples[growth.end].points.end - 1;
    let mut held: Vec<_> =
        parts.iter().map(|series| (*series, series.live_after(last_point))).collect();
    held.retain(|(_, amount)| *amount != Amount::ZERO);
    let first_point = from.points.end - 1;
    held.sort_by_key(|(series, amount)| {
        std::cmp::Reverse(*amount - series.live_after(first_point))
    });
    let grown = |series: &Series| series.grown(sites, first_point + 1..last_point + 1);
    let context = grown(held.first()?.0).first().copied().unwrap_or_default();
    let span =
        &sites.program.history.points()[axis.samples[growth.start].points.start..=last_point];
    let passes =
        span.iter().fold(0, |sum: u64, point| sum.saturating_add(point.ticks(StepSource::Model)));
    // A job that was cut short may have ended in the middle of a pass, with its activations piled
    // up.
    if !ended_well && !axis.counts_steps && sites.origin(context).in_model && passes < MIN_PASSES {
        return None;
    }
    let until_ns = span.last()?.end_ns;
    // A line's gradients are alive at the end of each step, but are not part of its leak.
    for (series, amount) in held.iter_mut().filter(|_| axis.counts_steps) {
        *amount -= series.passing(sites, axis.samples[growth.end].points.clone());
    }
    held.retain(|(_, amount)| *amount != Amount::ZERO);
    // A holder scan finds tensors most reliably, so they are tried first. The line's other blocks
    // mostly have the same holder.
    let mut by_promise: Vec<_> = held.iter().map(|(series, _)| *series).collect();
    let has_grown = |series: &Series| {
        (series.live_after(last_point) - series.live_after(first_point)).blocks > 2
    };
    by_promise.retain(|series| series.pool == held[0].0.pool || has_grown(series));
    by_promise.sort_by_key(|series| !series.pool.kind.holds_tensors());
    let start_point = axis.samples[growth.start].points.end - 1;
    let holder = by_promise.iter().find_map(|series| {
        holder::of(sites.program, series.pool, &grown(series), series.live_after(start_point).bytes)
    });
    let counted = |(series, amount): &(&Series, Amount)| match is_sampled(series.pool) {
        true => Amount { blocks: 0, ..*amount },
        false => *amount,
    };
    let amount: Amount = held.iter().map(counted).sum();
    let is_doubtful = held
        .iter()
        .any(|(series, _)| !is_sampled(series.pool) && is_estimated(sites.program, series.pool));
    let x = |index: usize| {
        if axis.counts_steps { progress[index] } else { axis.samples[index].seconds }
    };
    Some(Leak {
        pid: sites.program.identity.pid,
        pool: held.first()?.0.pool,
        place: sites.place_of_sample(context),
        amount,
        tensors: held
            .iter()
            .filter(|(series, _)| series.pool.kind.holds_tensors())
            .map(|(_, amount)| *amount)
            .sum::<Amount>()
            .blocks,
        bytes_per_second: byte_gain / seconds,
        tensors_per_second: tensor_gain / seconds,
        per_step: axis
            .counts_steps
            .then(|| PerStep { bytes: byte_gain / steps, tensors: tensor_gain / steps }),
        floor: (growth.start..=growth.end).map(|index| (x(index), kept_bytes[index])).collect(),
        floor_counts: match kept_tensors[growth.end] {
            0 => steady::kept(&block_floors(sites, parts, axis)[..=growth.end]),
            _ => kept_tensors,
        }[growth.start..]
            .to_vec(),
        rises: kept_bytes[growth.start..].windows(2).filter(|pair| pair[1] > pair[0]).count(),
        is_doubtful,
        estimated: is_doubtful
            || held
                .iter()
                .any(|(series, part)| is_sampled(series.pool) && part.bytes > amount.bytes / 100),
        since_ns: span.first()?.start_ns,
        until_ns,
        sampled_pools: held
            .iter()
            .map(|(series, _)| series.pool)
            .filter(|pool| is_sampled(*pool))
            .collect(),
        holder,
        others: Vec::new(),
        outlook: None,
        parts: held.into_iter().map(|(series, amount)| (series.pool, amount)).collect(),
    })
}
