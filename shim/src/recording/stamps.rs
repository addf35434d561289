//! Gives each event its place in time.
//!
//! The clock is what orders the threads' events, and reading it is most of what an event costs.
//! But while one thread alone has events, counting on from its last stamp orders them just as well.
//! That is done for the heap's small change inside an operator, which then has the time of the
//! operator's start or of its latest tensor.

use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use memshim_trace::ring::clock::Clock;

/// A thread tries to be alone at every this many operators.
const CLAIM_PERIOD: u32 = 64;

/// After that it still reads the clock so often. Another thread may have looked just before the
/// claim and read its clock just after, and those readings carry this one well past it.
const SETTLING_EVENTS: u32 = 32;

/// Who is alone, or 0. Any other thread clears it at its next event, before that can have effects.
#[derive(Default)]
#[repr(align(128))]
pub struct Alone(AtomicUsize);

/// A thread's own. All zeros is its start.
pub struct Stamps {
    /// They rise strictly, so that the thread's events keep their order from chunk to chunk.
    pub last: Cell<u64>,
    operators: Cell<u32>,
    settling: Cell<u32>,
}

impl Stamps {
    #[inline(always)]
    fn token(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    #[inline(always)]
    pub fn next(&self, clock: &Clock, Alone(alone): &Alone, may_count_on: bool) -> u64 {
        let mut stamp = self.last.get() + 1;
        if !(may_count_on && self.settling.get() == 0 && alone.load(Relaxed) == self.token()) {
            stamp = stamp.max(clock.stamp());
            match alone.load(Relaxed) {
                0 => {}
                token if token == self.token() => {
                    self.settling.set(self.settling.get().saturating_sub(1))
                }
                _ => alone.store(0, SeqCst),
            }
        }
        self.last.set(stamp);
        stamp
    }

    /// Call it as an operator begins.
    #[inline]
    pub fn claim(&self, Alone(alone): &Alone) {
        if self.operators.replace(self.operators.get().wrapping_add(1)).is_multiple_of(CLAIM_PERIOD)
            && alone.load(Relaxed) != self.token()
        {
            self.settling.set(SETTLING_EVENTS);
            alone.store(self.token(), SeqCst);
        }
    }
}
