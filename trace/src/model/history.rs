//! A program's memory over time, in a bounded number of points.
//!
//! When there are too many, neighbours are merged. A merged point keeps the lowest and highest
//! values of its parts, so thinning hides neither a spike nor a floor. A point in which a step
//! ends also ends with a step, so that rates per step stay exact.

use crate::context::ContextId;
use crate::pool::{Amount, Pool};
use crate::record::{Interval, Mark};

const MAX_POINTS: usize = 2048;

/// An interval weighs 1, and this if it ends a step: a long start-up is thinned before a short loop.
const STEP_WEIGHT: u64 = 32;

#[derive(Default)]
pub struct History {
    points: Vec<Point>,
    /// A merged point weighs less than 2 to the power of this.
    doublings: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Point {
    pub start_ns: u64,
    pub end_ns: u64,
    /// Steps that were finished at its start, and at its end.
    pub steps_before: u64,
    pub steps_after: u64,
    /// Calls of a module from outside any other.
    pub passes: u64,
    /// Whether it comes after the end of the script.
    pub teardown: bool,
    /// The pools that had events.
    pub pools: Vec<PoolPoint>,
    weight: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PoolPoint {
    pub pool: Pool,
    pub allocations: u64,
    pub low_bytes: u64,
    pub high_bytes: u64,
    pub live_bytes: u64,
    /// In order of context. A context that is not listed ended as it began and was never lower.
    pub levels: Vec<Level>,
}

/// What a context held at the start of a point, at the least, and at the end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Level {
    pub context: ContextId,
    pub opening: Amount,
    pub floor: Amount,
    pub live: Amount,
}

impl History {
    pub fn points(&self) -> &[Point] {
        &self.points
    }

    pub(super) fn push(&mut self, point: Point) {
        self.add(point);
        while self.points.len() > MAX_POINTS {
            self.doublings += 1;
            for point in std::mem::take(&mut self.points) {
                self.add(point);
            }
        }
    }

    fn add(&mut self, mut point: Point) {
        while let Some(mut last) =
            self.points.pop_if(|last| last.can_absorb(&point, self.doublings))
        {
            last.absorb(point);
            point = last;
        }
        self.points.push(point);
    }
}

impl Point {
    pub(super) fn new(interval: &Interval, steps: u64, teardown: bool) -> Self {
        Self {
            start_ns: interval.start_ns,
            end_ns: interval.end_ns,
            steps_before: steps,
            steps_after: steps + u64::from(interval.mark == Some(Mark::Step)),
            passes: interval.passes,
            teardown,
            pools: Vec::with_capacity(interval.pools.len()),
            weight: if interval.mark == Some(Mark::Step) { STEP_WEIGHT } else { 1 },
        }
    }

    fn ends_a_step(&self) -> bool {
        self.steps_after > self.steps_before
    }

    fn can_absorb(&self, later: &Self, doublings: u32) -> bool {
        (self.weight + later.weight) >> doublings == 0
            && self.teardown == later.teardown
            && (!self.ends_a_step() || later.ends_a_step())
    }

    fn absorb(&mut self, later: Self) {
        (self.end_ns, self.steps_after) = (later.end_ns, later.steps_after);
        self.weight += later.weight;
        self.passes = self.passes.saturating_add(later.passes);
        for pool in later.pools {
            match self.pools.iter_mut().find(|own| own.pool == pool.pool) {
                Some(own) => own.absorb(pool),
                None => self.pools.push(pool),
            }
        }
    }
}

impl PoolPoint {
    fn absorb(&mut self, later: Self) {
        self.allocations = self.allocations.saturating_add(later.allocations);
        self.low_bytes = self.low_bytes.min(later.low_bytes);
        self.high_bytes = self.high_bytes.max(later.high_bytes);
        self.live_bytes = later.live_bytes;
        self.levels.extend(later.levels);
        // Stable, so the earlier level of a context stays in front; and linear on two sorted runs.
        self.levels.sort_by_key(|level| level.context);
        self.levels.dedup_by(|later, earlier| {
            let same = later.context == earlier.context;
            if same {
                (earlier.floor, earlier.live) = (earlier.floor.floor(later.floor), later.live);
            }
            same
        });
        self.levels.retain(|level| level.floor != level.opening || level.live != level.opening);
    }
}
