//! Merges a program's intervals into the longer ones that the fold could have written itself.
//!
//! Neighbours are joined for as long as their weight stays within the plan's limit. A merged
//! interval keeps the totals, the lows and highs, each context's floor and the contents of the
//! latest peak, so only resolution in time is lost.

use std::collections::BTreeMap;

use super::stats::Plan;
use crate::Map;
use crate::context::ContextId;
use crate::model::Level;
use crate::pool::{Amount, Pool};
use crate::record::{ContextChange, Interval, IntervalEnd, PoolChange, ProgramId, Record};
use crate::steps::StepSource;

/// As in the model's history, merging keeps step boundaries, so that rates per step stay exact.
#[derive(Default)]
pub struct Merger {
    live: Map<(Pool, ContextId), Amount>,
    /// `steps` holds the intervals up to the latest step boundary, and `rest` those after it.
    steps: Option<Merged>,
    rest: Option<Merged>,
}

struct Merged {
    /// The interval with an empty list of pools. They are kept in `pools` until it is closed.
    head: Interval,
    weight: u64,
    pools: BTreeMap<Pool, MergedPool>,
}

struct MergedPool {
    /// The change with an empty list of contexts. They are kept in `levels` until it is closed.
    head: PoolChange,
    levels: Map<ContextId, Level>,
    /// What each context held at the peak, for the contexts that may have changed since.
    at_peak: Map<ContextId, Amount>,
}

impl Merger {
    pub fn take(&mut self, id: ProgramId, interval: Interval, plan: &Plan, kept: &mut Vec<Record>) {
        let ends_a_step =
            plan.source.is_some_and(|source| interval.mark == Some(IntervalEnd::Tick(source)));
        let next = self.open(interval, plan.source);
        if self.rest.as_ref().is_some_and(|rest| !rest.has_room(&next, plan)) {
            self.flush(id, plan, kept);
        }
        let rest = join(self.rest.take(), next);
        if !ends_a_step {
            self.rest = Some(rest);
            return;
        }
        if self.steps.as_ref().is_some_and(|steps| !steps.has_room(&rest, plan)) {
            self.flush(id, plan, kept);
        }
        self.steps = Some(join(self.steps.take(), rest));
    }

    pub fn flush(&mut self, id: ProgramId, plan: &Plan, kept: &mut Vec<Record>) {
        let both = [self.steps.take(), self.rest.take()].into_iter().flatten();
        kept.extend(both.map(|merged| Record::Interval(id, merged.close(plan.is_reduced))));
    }

    fn open(&mut self, mut head: Interval, source: Option<StepSource>) -> Merged {
        let pools = std::mem::take(&mut head.pools).into_iter().map(|mut head| {
            let (mut levels, mut at_peak) = (Map::default(), Map::default());
            for change in std::mem::take(&mut head.contexts) {
                let opening = self.live.insert((head.pool, change.context), change.live);
                levels.insert(change.context, Level::of(opening.unwrap_or_default(), &change));
                at_peak.extend(change.at_peak.map(|amount| (change.context, amount)));
            }
            (head.pool, MergedPool { head, levels, at_peak })
        });
        Merged { pools: pools.collect(), weight: head.weight(source), head }
    }
}

fn join(earlier: Option<Merged>, later: Merged) -> Merged {
    let Some(mut all) = earlier else { return later };
    all.weight = all.weight.saturating_add(later.weight);
    (all.head.end_ns, all.head.mark) = (later.head.end_ns, later.head.mark);
    all.head.script_ran |= later.head.script_ran;
    crate::steps::add_ticks(&mut all.head.ticks, later.head.ticks);
    for (pool, later) in later.pools {
        match all.pools.get_mut(&pool) {
            Some(own) => own.absorb(later),
            None => _ = all.pools.insert(pool, later),
        }
    }
    all
}

impl Merged {
    fn has_room(&self, later: &Self, plan: &Plan) -> bool {
        self.weight.saturating_add(later.weight) <= plan.max_weight
    }

    fn close(mut self, is_reduced: bool) -> Interval {
        let pools = self.pools.into_values().map(MergedPool::close);
        self.head.pools = pools.map(|pool| if is_reduced { reduce(pool) } else { pool }).collect();
        if is_reduced {
            self.head.ticks.retain(|(source, _)| !matches!(source, StepSource::Loop(_)));
        }
        Interval { merged_weight: Some(self.weight), ..self.head }
    }
}

impl MergedPool {
    fn absorb(&mut self, later: Self) {
        let (own, has_peak) = (&mut self.head, later.head.peak_ns.is_some());
        own.allocated += later.head.allocated;
        own.missed_releases = own.missed_releases.saturating_add(later.head.missed_releases);
        own.low_bytes = own.low_bytes.min(later.head.low_bytes);
        own.high_bytes = own.high_bytes.max(later.head.high_bytes);
        own.live = later.head.live;
        if has_peak {
            (own.peak_ns, self.at_peak) = (later.head.peak_ns, later.at_peak);
        }
        for (context, level) in later.levels {
            if !has_peak && own.peak_ns.is_some() {
                self.at_peak.entry(context).or_insert(level.opening);
            }
            self.levels.entry(context).and_modify(|own| own.absorb(level)).or_insert(level);
        }
    }

    fn close(self) -> PoolChange {
        let changes = self.levels.into_values().filter_map(|level| {
            let Level { context, opening, floor, live } = level;
            let at_peak = self.at_peak.get(&context).copied().unwrap_or(live);
            ContextChange::between(context, (opening, floor, live), at_peak)
        });
        let mut contexts: Vec<_> = changes.collect();
        contexts.sort_unstable_by_key(|change| change.context);
        PoolChange { contexts, ..self.head }
    }
}

/// Attributes all that a pool holds to the root context.
fn reduce(change: PoolChange) -> PoolChange {
    let at_peak = change.contexts.iter().fold(change.live, |sum, context| {
        sum + context.at_peak.unwrap_or(context.live) - context.live
    });
    let at_peak = change.peak_ns.map(|_| at_peak);
    let all = ContextChange { context: ContextId::ROOT, live: change.live, dip: None, at_peak };
    PoolChange { contexts: vec![all], ..change }
}
