//! Steps: the rounds of a job's loop, counted by the best signal that it gives.

use serde::{Deserialize, Serialize};

use crate::context::ContextId;
use crate::record::Interval;

/// A signal with fewer ticks may belong to the job's set-up.
const LEAST_TICKS: u64 = 5;
const MOST_SIGNALS: usize = 256;

/// Something that ticks at the end of a step, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Signal {
    Optimizer,
    /// The job is done with a batch of a DataLoader.
    Loader,
    /// A model has returned.
    Model,
    /// A frame has gone back, to this context or to another of that frame.
    Loop(ContextId),
    /// A signal that a newer memshim added. Its ticks are not counted.
    Unknown,
}

pub fn add_ticks(counts: &mut Vec<(Signal, u64)>, more: impl IntoIterator<Item = (Signal, u64)>) {
    for (signal, ticks) in more {
        match counts.iter_mut().find(|(own, _)| *own == signal) {
            Some((_, own)) => *own = own.saturating_add(ticks),
            None => counts.push((signal, ticks)),
        }
    }
}

/// The ticks of each signal so far.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    counts: Vec<Count>,
    now_ns: u64,
}

#[derive(Clone, Copy, Debug)]
struct Count {
    signal: Signal,
    ticks: u64,
    first_ns: u64,
    last_ns: u64,
    longest_wait_ns: u64,
}

impl Count {
    fn span_ns(&self) -> u64 {
        self.last_ns.saturating_sub(self.first_ns)
    }
}

impl Tally {
    /// Returns the signal's ticks in all, or 0 if there are too many signals to count this one.
    pub fn add(&mut self, signal: Signal, ticks: u64, at_ns: u64) -> u64 {
        self.pass_time(at_ns);
        if let Some(count) = self.counts.iter_mut().find(|count| count.signal == signal) {
            count.longest_wait_ns = count.longest_wait_ns.max(at_ns.saturating_sub(count.last_ns));
            (count.ticks, count.last_ns) = (count.ticks.saturating_add(ticks), at_ns);
            return count.ticks;
        }
        let is_full = self.counts.len() >= MOST_SIGNALS && matches!(signal, Signal::Loop(_));
        if is_full || signal == Signal::Unknown {
            return 0;
        }
        self.counts.push(Count {
            signal,
            ticks,
            first_ns: at_ns,
            last_ns: at_ns,
            longest_wait_ns: 0,
        });
        ticks
    }

    pub fn pass_interval(&mut self, interval: &Interval) {
        self.pass_time(if interval.script_ran { interval.end_ns } else { 0 });
        for &(signal, ticks) in &interval.ticks {
            self.add(signal, ticks, interval.end_ns);
        }
    }

    fn pass_time(&mut self, now_ns: u64) {
        self.now_ns = self.now_ns.max(now_ns);
    }

    pub fn ticks(&self, signal: Signal) -> u64 {
        self.count(signal).map_or(0, |count| count.ticks)
    }

    /// A loop does not go back after its last round.
    pub fn steps(&self, signal: Signal) -> u64 {
        self.ticks(signal).saturating_add(u64::from(matches!(signal, Signal::Loop(_))))
    }

    pub fn signals(&self) -> impl Iterator<Item = Signal> + '_ {
        self.counts.iter().map(|count| count.signal)
    }

    /// Whether the signal went on for a `part`th, at least, of the time since it began.
    pub fn lasted(&self, signal: Signal, part: u64) -> bool {
        self.count(signal).is_some_and(|count| {
            count.span_ns().saturating_mul(part) >= self.now_ns.saturating_sub(count.first_ns)
        })
    }

    /// The optimizer if there is one. Else the best signal that is not dwarfed by another, so that
    /// a short pass over the data does not stand for the main loop. Of loops, the outermost.
    pub fn best(&self) -> Option<Signal> {
        if self.ticks(Signal::Optimizer) > 0 {
            return Some(Signal::Optimizer);
        }
        let is_loop = |count: &Count| matches!(count.signal, Signal::Loop(_));
        let regular = self.counts.iter().filter(|count| {
            // A frame that allocates only when a table doubles seems to go round ever more slowly.
            let is_even = count.ticks > 64 || count.longest_wait_ns <= count.span_ns() / 5 * 2;
            count.ticks >= LEAST_TICKS
                && (!is_loop(count) || is_even && self.lasted(count.signal, 4))
        });
        let longest_ns = regular.clone().map(Count::span_ns).max().unwrap_or(0);
        let lasting = regular.filter(|count| count.span_ns() >= longest_ns / 4);
        let few = self.counts.iter().filter(|count| !is_loop(count) && count.ticks >= 2);
        lasting.map(|count| count.signal).min().or(few.map(|count| count.signal).min())
    }

    fn count(&self, signal: Signal) -> Option<&Count> {
        self.counts.iter().find(|count| count.signal == signal)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each signal ticks `ticks` times, evenly from `from` to `to`.
    fn best(signals: &[(Signal, u64, u64, u64)], end: u64) -> Option<Signal> {
        let mut tally = Tally::default();
        for &(signal, ticks, from, to) in signals {
            (1..=ticks)
                .for_each(|tick| _ = tally.add(signal, 1, from + (to - from) * tick / ticks));
        }
        tally.pass_time(end);
        tally.best()
    }

    #[test]
    fn the_best_signal_is_the_one_that_stands_for_the_main_loop() {
        use Signal::*;
        let (outer, inner) = (Loop(ContextId(1)), Loop(ContextId(2)));
        assert_eq!(best(&[(Loader, 99, 0, 990), (Optimizer, 1, 0, 5)], 1000), Some(Optimizer));
        assert_eq!(best(&[(Loader, 9, 0, 990), (Model, 99, 0, 990)], 1000), Some(Loader));
        assert_eq!(best(&[(Loader, 9, 0, 90), (Model, 99, 90, 990)], 1000), Some(Model));
        assert_eq!(best(&[(inner, 99, 0, 990), (outer, 9, 0, 990)], 1000), Some(outer));
        assert_eq!(best(&[(outer, 9, 0, 90)], 1000), None, "a loop of the set-up");
        assert_eq!(best(&[(Model, 2, 0, 90)], 1000), Some(Model));
    }
}
