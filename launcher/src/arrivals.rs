//! Pairs the signals that reach the launcher with those that reach the witness.
//!
//! The kernel signals a whole group at once. A scheduler may instead go through the processes one
//! by one, so a signal waits a moment for its *twin*, the same signal at the other process, before
//! it counts as sent to one process alone.

use std::time::{Duration, Instant};

use crate::signals::Received;

const TWIN_TIMEOUT: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq)]
pub enum Receiver {
    Launcher,
    Witness,
}

/// To whom a signal was sent.
#[derive(Debug, PartialEq)]
pub enum Delivery {
    /// To every process of the job's group, or of its cgroup.
    ToAll(Received),
    /// To only the launcher or only the witness. The sender mistook that process for the job.
    ToOne(Received),
}

struct Arrival {
    receiver: Receiver,
    signal: Received,
    due: Instant,
}

/// The signals that have no twin yet, oldest first.
#[derive(Default)]
pub struct Arrivals(Vec<Arrival>);

impl Arrivals {
    pub fn add(&mut self, receiver: Receiver, signal: Received, now: Instant) {
        self.0.push(Arrival { receiver, signal, due: now + TWIN_TIMEOUT });
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.0.first().map(|arrival| arrival.due)
    }

    /// Takes out the signals that have a twin, and those that have waited long enough for one.
    pub fn settle(&mut self, now: Instant) -> Vec<Delivery> {
        let mut deliveries = Vec::new();
        while let Some((own, witnessed)) = self.find_twins() {
            let signal = self.0[own].signal;
            if signal.is_queued() {
                self.0.remove(own.max(witnessed));
                self.0.remove(own.min(witnessed));
            } else {
                // The kernel merges such signals while they are pending, and may have done so in
                // only one of the two processes.
                self.drop_cancelled(own, witnessed);
                self.0.retain(|arrival| arrival.signal.number != signal.number);
            }
            deliveries.push(Delivery::ToAll(signal));
        }
        let overdue = self.0.extract_if(.., |arrival| arrival.due <= now);
        deliveries.extend(overdue.map(|arrival| Delivery::ToOne(arrival.signal)));
        deliveries
    }

    /// A stop signal discards a pending SIGCONT, and the other way round. So an earlier signal of
    /// the opposite kind may have lost its twin to this pair, and must not be passed on after it.
    fn drop_cancelled(&mut self, own: usize, witnessed: usize) {
        let is_stop = |number| matches!(number, libc::SIGTSTP | libc::SIGTTIN | libc::SIGTTOU);
        let (later, mut index) = (self.0[own].signal.number, 0);
        self.0.retain(|Arrival { receiver, signal, .. }| {
            let is_earlier = index < if *receiver == Receiver::Launcher { own } else { witnessed };
            let is_opposite = is_stop(later) && signal.number == libc::SIGCONT
                || later == libc::SIGCONT && is_stop(signal.number);
            index += 1;
            !(is_earlier && is_opposite)
        });
    }

    fn find_twins(&self) -> Option<(usize, usize)> {
        let at = |receiver| {
            self.0.iter().enumerate().filter(move |(_, arrival)| arrival.receiver == receiver)
        };
        at(Receiver::Launcher).find_map(|(own, first)| {
            let is_twin = |(_, second): &(_, &Arrival)| second.signal.number == first.signal.number;
            at(Receiver::Witness).find(is_twin).map(|(witnessed, _)| (own, witnessed))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Receiver::{Launcher, Witness};
    use super::*;

    fn signal(number: i32) -> Received {
        Received { number, code: libc::SI_USER, sender: 7, value: 0 }
    }

    /// Returns the deliveries that are settled at once, and those that are settled after the
    /// timeout.
    fn settled(arrivals: &[(Receiver, i32)]) -> [Vec<Delivery>; 2] {
        let (mut all, now) = (Arrivals::default(), Instant::now());
        arrivals.iter().for_each(|(receiver, number)| all.add(*receiver, signal(*number), now));
        [all.settle(now), all.settle(now + TWIN_TIMEOUT)]
    }

    #[test]
    fn only_a_signal_without_a_twin_is_passed_on() {
        let [term, user] = [libc::SIGTERM, libc::SIGUSR1];
        assert_eq!(
            settled(&[(Launcher, user), (Witness, term), (Launcher, term), (Launcher, term)]),
            [vec![Delivery::ToAll(signal(term))], vec![Delivery::ToOne(signal(user))]]
        );
    }

    #[test]
    fn a_signal_whose_twin_the_kernel_has_discarded_is_not_passed_on() {
        for [first, second] in [[libc::SIGCONT, libc::SIGTSTP], [libc::SIGTSTP, libc::SIGCONT]] {
            let to_all = || vec![Delivery::ToAll(signal(second))];
            assert_eq!(
                settled(&[(Launcher, first), (Witness, second), (Launcher, second)]),
                [to_all(), vec![]]
            );
            assert_eq!(
                settled(&[(Launcher, second), (Launcher, first), (Witness, second)]),
                [to_all(), vec![Delivery::ToOne(signal(first))]]
            );
        }
    }

    #[test]
    fn real_time_signals_are_counted_one_by_one() {
        let timer = libc::SIGRTMIN() + 1;
        assert_eq!(
            settled(&[(Launcher, timer), (Launcher, timer), (Witness, timer)]),
            [vec![Delivery::ToAll(signal(timer))], vec![Delivery::ToOne(signal(timer))]]
        );
    }
}
