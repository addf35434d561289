//! What grows in a program: leaks, cycles, holes in the heap, and growth that is released again.

mod cycles;
mod floors;
mod fragmentation;
mod holder;
pub(crate) mod leaks;
mod outlook;
mod role;
mod sawtooth;
pub(crate) mod steady;

pub use cycles::Cycle;
pub use fragmentation::Fragmentation;
pub use holder::{Holder, Kind as HolderKind};
pub use leaks::{Judged, Leak};
pub(crate) use outlook::outlook;
pub use role::Role;
pub(crate) use role::WholeRun;
pub use sawtooth::Recurring;

use crate::sites::Sites;

/// All the growth that was found. Each fault appears in only one of these lists.
#[derive(Default)]
pub struct Growth {
    pub leaks: Vec<Leak>,
    pub cycles: Vec<Cycle>,
    pub fragmentation: Vec<Fragmentation>,
    pub recurring: Vec<Recurring>,
}

impl Growth {
    /// The growth of one program, and how much of its run could be judged.
    pub(crate) fn of(sites: &Sites<'_>, role: Role) -> (Self, Judged) {
        let (judged, mut leaks, mut recurring) = leaks::find(sites, role);
        let cycles = cycles::of(sites);
        for cycle in &cycles {
            // Each collection promotes a few objects to an older generation. That looks like a
            // small leak, but is the same fault as the cycle.
            leaks.retain(|leak| {
                leak.place.line() != cycle.place.line() || leak.amount.bytes > 2 * cycle.most.bytes
            });
            recurring.retain(|found| found.place.line() != cycle.place.line());
        }
        let waits_for_gc = |found: &Recurring| {
            found.holder.as_ref().is_some_and(|holder| holder.kind == HolderKind::Cycle)
        };
        recurring.retain(|found| cycles.is_empty() || !waits_for_gc(found));
        let fragmentation = fragmentation::of(sites.program, &mut leaks).into_iter().collect();
        (Self { leaks, cycles, fragmentation, recurring }, judged)
    }

    pub(crate) fn extend(&mut self, more: Self) {
        self.leaks.extend(more.leaks);
        self.cycles.extend(more.cycles);
        self.fragmentation.extend(more.fragmentation);
        self.recurring.extend(more.recurring);
    }
}
