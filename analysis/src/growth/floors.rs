//! Each site's floor through a program's history, and the axes to measure it against.
//!
//! A *floor* is the least that a site holds during a stretch of the run. Temporaries come and go
//! above the floor, so only memory that is kept raises it. A [`Series`] is the history of one site
//! in one pool. An [`Axis`] cuts the history into samples, and gives each its progress in steps, in
//! seconds of work or in allocations.
//!
//! The history has floors by context, and a site's floor is the sum over its contexts. They may
//! reach their lows at different moments, so that sum can be below the site's true minimum, but
//! never above it. Imports are left out, and so are blocks whose bytes another pool counts too.

use std::collections::BTreeMap;
use std::ops::Range;

use memshim_trace::context::ContextId;
use memshim_trace::model::{Level, Point};
use memshim_trace::pool::{Amount, Pool, PoolKind};
use memshim_trace::steps::StepSource;

use crate::sites::{SiteKey, Sites};

/// With fewer steps or less time than this, growth cannot be told from warm-up.
const MIN_STEPS: u64 = 6;
const MIN_SECONDS: f64 = 0.03;

/// A pause counts as at most this much work, so that a job that idles at its end does not seem to
/// have stopped growing.
const MAX_PAUSE_NS: u64 = 50_000_000;

/// What one site holds of one pool.
pub struct Series {
    pub pool: Pool,
    pub most: Amount,
    /// Whether the site is in the user's own code, or has no frame at all.
    pub is_users: bool,
    site: SiteKey,
    /// One entry for each point at which the site's level changed.
    changes: Vec<Change>,
}

struct Change {
    point: usize,
    floor: Amount,
    live: Amount,
}

/// A stretch of the history, cut into samples.
pub struct Axis {
    /// Whether progress is in steps, and not in seconds of work or in allocations.
    pub counts_steps: bool,
    /// The progress of the whole program, of which the axis may be a part.
    pub work: f64,
    pub samples: Vec<Sample>,
}

pub struct Sample {
    pub points: Range<usize>,
    /// `progress` and `seconds` are taken at the sample's start, where a rising floor has its
    /// minimum.
    pub progress: f64,
    pub seconds: f64,
}

impl Sample {
    fn of(index: usize, point: &Point, progress: f64) -> Self {
        Self { points: index..index + 1, progress, seconds: seconds(point.start_ns) }
    }
}

impl Axis {
    pub fn length(&self) -> f64 {
        self.samples
            .first()
            .zip(self.samples.last())
            .map_or(0.0, |(first, last)| last.progress - first.progress)
    }
}

/// The points from before the teardown that had ended by `until_ns`.
pub fn points<'a>(sites: &Sites<'a>, until_ns: u64) -> &'a [Point] {
    let points = sites.program.history.points();
    &points[..points.partition_point(|point| !point.teardown && point.end_ns <= until_ns)]
}

/// The series of each site.
pub fn of(sites: &Sites<'_>, points: &[Point]) -> Vec<Vec<Series>> {
    let mut all = BTreeMap::<_, BTreeMap<Pool, Series>>::new();
    for (index, point) in points.iter().enumerate() {
        for (pool, level, site) in own_levels(sites, point) {
            let of_site = all.entry(site.map(|(file, line)| (file.0, line))).or_default();
            let is_users = site.is_none() || sites.origin(level.context).is_users;
            let new = || Series { pool, most: Amount::ZERO, is_users, site, changes: Vec::new() };
            of_site.entry(pool).or_insert_with(new).add(index, level);
        }
    }
    all.into_values().map(|pools| pools.into_values().collect()).collect()
}

/// The levels of a point that could be a leak. Those of imports are left out, and so are those
/// whose bytes another pool counts too.
fn own_levels<'a>(
    sites: &'a Sites<'_>,
    point: &'a Point,
) -> impl Iterator<Item = (Pool, &'a Level, SiteKey)> {
    point.pools.iter().flat_map(move |change| {
        let has_inner =
            change.pool.inner().is_some_and(|inner| sites.program.pools.contains_key(&inner));
        let has_objects =
            change.pool == Pool::MMAP && sites.program.pools.contains_key(&Pool::PYTHON);
        let has_twin = has_inner || has_objects || change.pool.kind == PoolKind::Pinned;
        change.levels.iter().filter_map(move |level| {
            let origin = sites.origin(level.context);
            (!(origin.importing || origin.backing && has_twin)).then_some((
                change.pool,
                level,
                origin.key(),
            ))
        })
    })
}

/// Each point, with the number of ticks of `source` before it.
fn with_ticks(points: &[Point], source: StepSource) -> impl Iterator<Item = (u64, &Point)> {
    points.iter().scan(0u64, move |ticks, point| {
        Some((std::mem::replace(ticks, ticks.saturating_add(point.ticks(source))), point))
    })
}

/// The axis with a sample for each step, or `None` if there are too few steps.
///
/// Steps that are not an optimizer's count only if their loop lasted for at least half of the time
/// since it began. A shorter loop may only be gathering data that a longer computation then uses.
pub fn by_step(sites: &Sites<'_>, points: &[Point]) -> Option<Axis> {
    let ticks = &sites.program.ticks;
    let source = ticks
        .best()
        .filter(|source| *source == StepSource::Optimizer || ticks.lasted(*source, 2))?;
    let steps = with_ticks(points, source)
        .last()
        .map(|(before, last)| before.saturating_add(last.ticks(source)))?;
    let mut samples = Vec::<Sample>::new();
    // Step 1, and everything before it, is warm-up.
    let in_loop = with_ticks(points, source)
        .enumerate()
        .filter(|(_, (before, _))| (1..steps).contains(before));
    for (index, (before, point)) in in_loop {
        let progress = (before + 1) as f64;
        match samples.last_mut() {
            Some(sample) if sample.progress == progress => sample.points.end = index + 1,
            _ => samples.push(Sample::of(index, point, progress)),
        }
    }
    (steps >= MIN_STEPS).then_some(Axis { counts_steps: true, work: steps as f64, samples })
}

/// The axis that counts the allocations in `pool`. It serves for the short run-up to a failure,
/// where time is too uneven a measure of progress.
pub fn by_allocation(points: &[Point], pool: Pool) -> Option<Axis> {
    let (mut samples, mut work) = (Vec::new(), 0.0);
    for (index, point) in points.iter().enumerate() {
        if let Some(change) = point.pools.iter().find(|change| change.pool == pool) {
            samples.push(Sample::of(index, point, work));
            work += change.allocations as f64;
        }
    }
    (work > 0.0).then_some(Axis { counts_steps: false, work, samples })
}

/// Two axes for the work that follows the last tick of `after`: one in seconds, and one in
/// allocations, which a stall of the machine does not stretch. There are none if the work is too
/// short.
pub fn by_work(sites: &Sites<'_>, points: &[Point], after: Option<StepSource>) -> Vec<Axis> {
    let last_tick =
        after.and_then(|source| points.iter().rposition(|point| point.ticks(source) > 0));
    let working: Vec<_> =
        points.iter().enumerate().filter(|(_, point)| !is_importing(sites, point)).collect();
    let axis = |amount: &dyn Fn(usize, &Point) -> f64| {
        let (mut samples, mut work) = (Vec::new(), 0.0);
        for &(index, point) in &working {
            if Some(index) > last_tick {
                samples.push(Sample::of(index, point, work));
            }
            work += amount(index, point);
        }
        Axis { counts_steps: false, work, samples }
    };
    let by_time = axis(&|index, point| {
        let pause_ns =
            points.get(index + 1).map_or(0, |next| next.start_ns.saturating_sub(point.end_ns));
        seconds(point.end_ns.saturating_sub(point.start_ns)) + seconds(pause_ns.min(MAX_PAUSE_NS))
    });
    if by_time.length() < MIN_SECONDS {
        return Vec::new();
    }
    vec![by_time, axis(&|_, point| point.pools.iter().map(|pool| pool.allocations as f64).sum())]
}

/// Whether most of the contexts that changed in `point` belong to imports.
fn is_importing(sites: &Sites<'_>, point: &Point) -> bool {
    let levels = point.pools.iter().flat_map(|change| &change.levels);
    levels.map(|level| if sites.origin(level.context).importing { 1 } else { -1 }).sum::<i64>() > 0
}

fn seconds(ns: u64) -> f64 {
    ns as f64 / 1e9
}

impl Series {
    /// The site's temporaries: what it holds after `points` in contexts that were empty at some
    /// moment during them.
    pub fn passing(&self, sites: &Sites<'_>, points: Range<usize>) -> Amount {
        let mut stacks = BTreeMap::<ContextId, (bool, Amount)>::new();
        let levels = sites.program.history.points()[points]
            .iter()
            .flat_map(|point| own_levels(sites, point));
        for (_, level, _) in
            levels.filter(|(pool, _, site)| (*pool, *site) == (self.pool, self.site))
        {
            let (was_empty, live) = stacks.entry(level.context).or_default();
            (*was_empty, *live) = (*was_empty || level.floor == Amount::ZERO, level.live);
        }
        stacks.into_values().filter(|(was_empty, _)| *was_empty).map(|(_, live)| live).sum()
    }

    fn add(&mut self, point: usize, level: &Level) {
        if self.changes.last().is_none_or(|change| change.point != point) {
            let live = self.changes.last().map_or(Amount::ZERO, |change| change.live);
            self.changes.push(Change { point, floor: live, live });
        }
        if let Some(change) = self.changes.last_mut() {
            change.floor -= level.opening - level.floor;
            change.live = change.live + level.live - level.opening;
            self.most = Amount {
                bytes: self.most.bytes.max(change.live.bytes),
                blocks: self.most.blocks.max(change.live.blocks),
            };
        }
    }

    fn changes_before(&self, point: usize) -> usize {
        self.changes.partition_point(|change| change.point < point)
    }

    pub fn live_before(&self, point: usize) -> Amount {
        self.changes[..self.changes_before(point)].last().map_or(Amount::ZERO, |change| change.live)
    }

    pub fn live_after(&self, point: usize) -> Amount {
        self.live_before(point + 1)
    }

    /// The least that the site held in each sample.
    pub fn floors(&self, axis: &Axis) -> impl Iterator<Item = Amount> {
        axis.samples.iter().map(|Sample { points, .. }| {
            let within =
                &self.changes[self.changes_before(points.start)..self.changes_before(points.end)];
            within
                .iter()
                .fold(self.live_before(points.start), |floor, change| floor.floor(change.floor))
        })
    }

    /// The contexts of this series that grew during `points`, the largest gain first.
    pub fn grown(&self, sites: &Sites<'_>, points: Range<usize>) -> Vec<ContextId> {
        let levels = sites.program.history.points()[points]
            .iter()
            .flat_map(|point| own_levels(sites, point));
        let mut ends = BTreeMap::new();
        for (_, level, _) in
            levels.filter(|(pool, _, site)| (*pool, *site) == (self.pool, self.site))
        {
            ends.entry(level.context).or_insert((level.opening, level.live)).1 = level.live;
        }
        let mut gains: Vec<_> =
            ends.into_iter().map(|(context, (first, last))| (context, last - first)).collect();
        gains.retain(|(_, gain)| gain.bytes > 0);
        // Blocks are sampled by their bytes, so the stack with most samples has most of the bytes.
        gains.sort_by_key(|(context, gain)| {
            let samples = Some(gain.blocks)
                .filter(|samples| sites.origin(*context).is_sampled && *samples > 1);
            std::cmp::Reverse((samples, *gain))
        });
        gains.into_iter().map(|(context, _)| context).collect()
    }
}

/// For each sample, the floor of all `parts` in bytes, and in tensors.
pub fn sums(parts: &[&Series], axis: &Axis) -> (Vec<u64>, Vec<u64>) {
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
    (bytes, tensors)
}
