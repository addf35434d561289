//! Which lines keep more and more?
//!
//! A leak is growth that goes on. It is not what is alive at exit (most leaks are freed when
//! `main` returns), nor what is large, nor what is old. So each site's floor is followed through
//! the job's loop: by step where there are steps, and by time after the last of them.

mod floors;
mod steady;

use floors::{Axis, Series};
use memshim_trace::model::Point;
use memshim_trace::pool::{Amount, Pool, PoolKind};
use memshim_trace::record::How;
use memshim_trace::steps::Signal;

use super::pools::is_estimated;
use super::sites::{Place, Sites};

/// Growth below both of these is a trifle.
const LEAST_BYTES: u64 = 256 << 10;
const LEAST_TENSORS: u64 = 100;

/// Within one pass through a model, its activations pile up as steadily as a leak.
const LEAST_PASSES: u64 = 4;

/// What a program's loop was long enough to be judged by.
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
    /// What the site held at the end of the loop, in each pool and in all. No byte counts twice.
    pub parts: Vec<(Pool, Amount)>,
    pub amount: Amount,
    pub tensors: u64,
    pub bytes_per_second: f64,
    pub tensors_per_second: f64,
    /// `None` where the growth was not seen across steps.
    pub per_step: Option<PerStep>,
    /// The site's floor in bytes, against the step if `per_step` is known and else the second.
    pub floor: Vec<(f64, u64)>,
    /// The floor rose this many times between the first and the last entry of `floor`.
    pub rises: usize,
    /// Events were lost, and a lost release looks like growth.
    pub estimated: bool,
}

#[derive(Clone, Copy)]
pub struct PerStep {
    pub bytes: f64,
    pub tensors: f64,
}

/// `run_ns` is the length of the whole run.
pub fn find(sites: &Sites<'_>, run_ns: u64) -> (Judged, Vec<Leak>) {
    let (program, points) = (sites.program, floors::points(sites, u64::MAX));
    let ended_well = program.ending.is_some_and(|ending| ending.how == How::Exit(0));
    // A compiler or another tool that the job calls builds up its data and exits. That is no loop.
    let lived_ns = program.last_event_ns.saturating_sub(program.identity.started_ns);
    let has_tensors = program.pools.keys().any(|pool| pool.kind.holds_tensors());
    if ended_well && !has_tensors && lived_ns < run_ns / 2 {
        return (Judged::TooShort, Vec::new());
    }
    let by_step = floors::by_step(sites, points);
    let has_optimizer = program.ticks.ticks(Signal::Optimizer) > 0;
    let after = program.ticks.best().filter(|_| by_step.is_some() || has_optimizer);
    let axes: Vec<_> = by_step.into_iter().chain(floors::by_work(sites, points, after)).collect();
    let judged = match (axes.first(), program.steps()) {
        (Some(axis), Some((_, steps))) if axis.counts_steps => Judged::Steps(steps),
        // A few steps and a long aftermath: the steps themselves were not judged.
        (Some(axis), _) if !has_optimizer => Judged::Seconds(axis.length()),
        _ => Judged::TooShort,
    };
    (judged, search(sites, points, &axes, ended_well))
}

/// The leaks as they stood when a request for `pool` failed.
pub fn before_failure(sites: &Sites<'_>, pool: Pool, at_ns: u64) -> Vec<Leak> {
    let points = floors::points(sites, at_ns);
    let axes: Vec<_> = floors::by_step(sites, points)
        .into_iter()
        .chain(floors::by_allocation(points, pool))
        .collect();
    search(sites, points, &axes, false)
}

fn search(sites: &Sites<'_>, points: &[Point], axes: &[Axis], ended_well: bool) -> Vec<Leak> {
    let judge_site = |site: Vec<Series>| {
        // Mapped is not resident, so mappings speak only where nothing else of the site grows.
        let (mapped, resident): (Vec<_>, Vec<_>) =
            site.iter().partition(|series| series.pool.kind == PoolKind::Mmap);
        let mut tries = [&resident, &mapped]
            .into_iter()
            .flat_map(|parts| axes.iter().map(move |axis| (parts, axis)));
        tries.find_map(|(parts, axis)| judge(sites, parts, axis, ended_well))
    };
    floors::of(sites, points).into_iter().filter_map(judge_site).collect()
}

fn judge(sites: &Sites<'_>, parts: &[&Series], axis: &Axis, ended_well: bool) -> Option<Leak> {
    let most: Amount = parts.iter().map(|series| series.most).sum();
    if most.bytes < LEAST_BYTES && most.blocks < LEAST_TENSORS {
        return None;
    }
    let mut bytes = vec![0u64; axis.samples.len()];
    let mut tensors = bytes.clone();
    for series in parts {
        for (index, floor) in series.floors(axis).enumerate() {
            bytes[index] = bytes[index].saturating_add(floor.bytes);
            if series.pool.kind.holds_tensors() {
                tensors[index] = tensors[index].saturating_add(floor.blocks);
            }
        }
    }
    let progress: Vec<_> = axis.samples.iter().map(|sample| sample.progress).collect();
    let growth = steady::growth(&progress, &bytes, !axis.counts_steps)?;
    let (kept_bytes, kept_tensors) =
        (steady::kept(&bytes[..=growth.end]), steady::kept(&tensors[..=growth.end]));
    let gain = |kept: &[u64], from: usize, to: usize| kept[to] - kept[from];
    let is_trifle = gain(&kept_bytes, growth.from, growth.end) < LEAST_BYTES
        && gain(&kept_tensors, growth.from, growth.end) < LEAST_TENSORS;
    // A job that ended well gets more benefit of the doubt for what it collected near its end.
    let least_share = if ended_well { 0.25 } else { 0.02 };
    if is_trifle || progress[growth.end] - progress[growth.start] < least_share * axis.work {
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
    let context = held.first()?.0.most_grown_context(sites, first_point + 1..last_point + 1);
    let span =
        &sites.program.history.points()[axis.samples[growth.start].points.start..=last_point];
    let passes =
        span.iter().fold(0, |sum: u64, point| sum.saturating_add(point.ticks(Signal::Model)));
    // Only a job that was cut short can have ended in the middle of a pass.
    if !ended_well && !axis.counts_steps && sites.origin(context).in_model && passes < LEAST_PASSES
    {
        return None;
    }
    let x = |index: usize| {
        if axis.counts_steps { progress[index] } else { axis.samples[index].seconds }
    };
    Some(Leak {
        pid: sites.program.identity.pid,
        pool: held.first()?.0.pool,
        place: sites.place_of_sample(context),
        amount: held.iter().map(|(_, amount)| *amount).sum(),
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
        rises: kept_bytes[growth.start..].windows(2).filter(|pair| pair[1] > pair[0]).count(),
        estimated: held.iter().any(|(series, _)| is_estimated(sites.program, series.pool)),
        parts: held.into_iter().map(|(series, amount)| (series.pool, amount)).collect(),
    })
}
