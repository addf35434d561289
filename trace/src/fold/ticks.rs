//! Counts the ticks of an interval, and decides which of them end it.
//!
//! A program's best step source is known only at its end. So the first few ticks of every source
//! end an interval, and after that only ticks of the best source so far do. An optimizer's tick
//! always ends one, and once it is the best source, no other does.

use crate::Map;
use crate::context::ContextId;
use crate::steps::{StepSource, Tally, add_ticks};

/// This many ticks of a new source each end an interval, in case it turns out to be the best.
const TRIAL_TICKS: u64 = 16;

/// After this many ticks, the steps of a fast loop share intervals rather than each ending one.
const EXACT_TICKS: u64 = 2048;

#[derive(Default)]
pub struct Ticks {
    tally: Tally,
    best: Option<StepSource>,
    /// For each caller of a frame, the one context that names all the loops in that frame.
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
