//! Counts the ticks of an interval, and decides which of them end it.
//!
//! Which step source gives a program its steps is known only at its end. So every step source ends intervals
//! at first, and later only the best so far.

use crate::Map;
use crate::context::ContextId;
use crate::steps::{StepSource, Tally, add_ticks};

const TRIAL_TICKS: u64 = 16;

/// After so many, a loop faster than the intervals shares them between its steps.
const EXACT_TICKS: u64 = 2048;

#[derive(Default)]
pub struct Ticks {
    tally: Tally,
    best: Option<StepSource>,
    /// By the context that called a frame: the one name of all the loops in it.
    loops: Map<ContextId, ContextId>,
    open: Vec<(StepSource, u64)>,
}

impl Ticks {
    pub fn resume(tally: &Tally, parent_of: impl Fn(ContextId) -> ContextId) -> Self {
        let loops = tally.sources().filter_map(|source| match source {
            StepSource::Loop(context) => Some((parent_of(context), context)),
            _ => None,
        });
        Self { tally: tally.clone(), best: tally.best(), loops: loops.collect(), open: Vec::new() }
    }

    pub fn tally(&self) -> &Tally {
        &self.tally
    }

    pub fn name_loop(&mut self, caller: ContextId, context: ContextId) -> StepSource {
        StepSource::Loop(*self.loops.entry(caller).or_insert(context))
    }

    /// Returns whether the tick ends the interval, or `None` if it is not counted.
    pub fn add(&mut self, source: StepSource, now_ns: u64, interval_is_ripe: bool) -> Option<bool> {
        let ticks = Some(self.tally.add(source, 1, now_ns)).filter(|ticks| *ticks > 0)?;
        add_ticks(&mut self.open, [(source, 1)]);
        let is_on_trial = ticks <= TRIAL_TICKS && self.best != Some(StepSource::Optimizer);
        let is_best = self.best == Some(source) && (ticks <= EXACT_TICKS || interval_is_ripe);
        Some(source == StepSource::Optimizer || is_on_trial || is_best)
    }

    pub fn close(&mut self) -> Vec<(StepSource, u64)> {
        if !self.open.is_empty() {
            self.best = self.tally.best();
        }
        std::mem::take(&mut self.open)
    }
}
