//! One pool of one program: its totals, and its contents at the peak and at the end.

use super::history::{Level, PoolPoint};
use crate::Map;
use crate::context::ContextId;
use crate::pool::Amount;
use crate::record::{Interval, IntervalEnd, PoolChange};
use crate::steps::{StepSource, Tally};

#[derive(Default)]
pub struct PoolState {
    pub allocated: Amount,
    pub missed_releases: u64,
    pub peak_bytes: u64,
    pub peak_ns: u64,
    /// The ticks before the peak's interval, and the step sources that ticked within it.
    peak_ticks: (Tally, Vec<StepSource>),
    /// Counts the peaks. As in the fold's `Ledger`, a context saves what it held at the latest peak
    /// only when it next changes.
    peak_number: u64,
    accounts: Map<ContextId, Account>,
    at_script_end: Vec<(ContextId, Amount)>,
}

#[derive(Default)]
struct Account {
    live: Amount,
    at_peak: Amount,
    peak_number: u64,
}

impl PoolState {
    pub(super) fn advance(&mut self, change: &PoolChange) -> PoolPoint {
        self.allocated += change.allocated;
        self.missed_releases = self.missed_releases.saturating_add(change.missed_releases);
        if let Some(peak_ns) = change.peak_ns {
            (self.peak_bytes, self.peak_ns) = (change.high_bytes, peak_ns);
            self.peak_number += 1;
        }
        let levels = change.contexts.iter().map(|context| {
            let account = self.accounts.entry(context.context).or_default();
            if account.peak_number != self.peak_number {
                account.peak_number = self.peak_number;
                account.at_peak = match change.peak_ns {
                    Some(_) => context.at_peak.unwrap_or(context.live),
                    None => account.live,
                };
            }
            Level::of(std::mem::replace(&mut account.live, context.live), context)
        });
        PoolPoint {
            pool: change.pool,
            allocations: change.allocated.blocks,
            low_bytes: change.low_bytes,
            high_bytes: change.high_bytes,
            live: change.live,
            levels: levels.collect(),
        }
    }

    pub(super) fn date_peak(&mut self, before: &Tally, interval: &Interval) {
        let within = interval.ticks.iter().filter(|(source, ticks)| {
            *ticks > u64::from(interval.mark == Some(IntervalEnd::Tick(*source)))
        });
        self.peak_ticks = (before.clone(), within.map(|(source, _)| *source).collect());
    }

    /// How often `source` ticked before the peak. Returns `None` if it also ticked inside the
    /// peak's interval, where the order is unknown.
    pub fn ticks_before_peak(&self, source: StepSource) -> Option<u64> {
        let (before, within) = &self.peak_ticks;
        (!within.contains(&source)).then(|| before.ticks(source))
    }

    pub(super) fn note_script_end(&mut self) {
        self.at_script_end = self.live(false);
    }

    pub(super) fn live(&self, at_script_end: bool) -> Vec<(ContextId, Amount)> {
        if at_script_end {
            self.at_script_end.clone()
        } else {
            self.contents(|account| account.live)
        }
    }

    /// What each context held at the peak, in order of context.
    pub fn peak(&self) -> Vec<(ContextId, Amount)> {
        self.contents(|account| {
            if account.peak_number == self.peak_number { account.at_peak } else { account.live }
        })
    }

    fn contents(&self, amount: impl Fn(&Account) -> Amount) -> Vec<(ContextId, Amount)> {
        let all = self.accounts.iter().map(|(context, account)| (*context, amount(account)));
        let mut contents: Vec<_> = all.filter(|(_, amount)| *amount != Amount::ZERO).collect();
        contents.sort_unstable();
        contents
    }
}
