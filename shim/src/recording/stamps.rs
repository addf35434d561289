//! Gives each event its place in time.
//!
//! The clock is what orders the threads' events, and reading it in order is most of what an event
//! costs. But while one thread alone has events, any rising stamps order them just as well. It then
//! reads the clock without a fence, and for the heap's small change counts on from its last stamp.

use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use memshim_trace::ring::clock::Clock;

/// After a claim, a thread still reads the clock in order so often. Another thread may have looked
/// just before the claim and read its clock just after, and those readings carry this one past it.
const SETTLING_EVENTS: u32 = 32;
const MAX_REST: u32 = 255;

/// How many events in a row may be [`Timing::Close`].
const MAX_CLOSE: u32 = 7;

/// How well an event's time has to be known.
#[derive(Clone, Copy, PartialEq)]
pub enum Timing {
    Exact,
    /// It may be that of one of the few events before.
    Close,
    /// Inside an operator, it may be that of the operator's start or of its latest large block.
    Any,
}

/// Who is alone, or 0. Any other thread clears it at its next event, before that can have effects.
#[derive(Default)]
#[repr(align(128))]
pub struct Alone(AtomicUsize);

/// A thread's own. All zeros is its start.
pub struct Stamps {
    /// They rise strictly, so that the thread's events keep their order from chunk to chunk.
    pub last: Cell<u64>,
    close: Cell<u32>,
    settling: Cell<u32>,
    /// The chances to claim that it will let pass now, and after its next claim.
    rest: Cell<(u32, u32)>,
}

impl Stamps {
    #[inline(always)]
    fn token(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    #[inline(always)]
    pub fn next(&self, clock: &Clock, alone: &Alone, timing: Timing) -> u64 {
        if self.may_count_on(alone, timing) {
            return self.count_on();
        }
        self.quick(clock, alone).unwrap_or_else(|| self.in_order(clock, alone))
    }

    /// Whether the next event can do with the time of the last.
    #[inline(always)]
    pub fn may_count_on(&self, Alone(alone): &Alone, timing: Timing) -> bool {
        timing != Timing::Exact
            && alone.load(Relaxed) == self.token()
            && (timing == Timing::Any || self.close.replace(self.close.get() + 1) < MAX_CLOSE)
    }

    #[inline(always)]
    pub fn count_on(&self) -> u64 {
        self.last.set(self.last.get() + 1);
        self.last.get()
    }

    /// Reads the clock. `None` if that would take a call.
    #[inline(always)]
    pub fn quick(&self, clock: &Clock, Alone(alone): &Alone) -> Option<u64> {
        let is_alone = alone.load(Relaxed) == self.token();
        let stamp = clock.quick_stamp(!is_alone)?.max(self.last.get() + 1);
        (is_alone || alone.load(Relaxed) == 0).then_some(())?;
        self.last.set(stamp);
        self.close.set(0);
        Some(stamp)
    }

    #[cold]
    #[inline(never)]
    fn in_order(&self, clock: &Clock, Alone(alone): &Alone) -> u64 {
        self.last.set((self.last.get() + 1).max(clock.stamp()));
        self.close.set(0);
        match alone.load(Relaxed) {
            token if token == 0 || token == self.token() => {}
            // A claim is the token plus one, until it has settled.
            claim if claim == self.token() + 1 => {
                if self.settling.replace(self.settling.get().saturating_sub(1)) == 0 {
                    _ = alone.compare_exchange(claim, self.token(), SeqCst, Relaxed);
                }
            }
            _ => alone.store(0, SeqCst),
        }
        self.last.get()
    }

    /// Call it now and then. A claim costs every other thread a miss in its cache, so one whose
    /// claims do not last makes them ever more rarely.
    pub fn claim(&self, Alone(alone): &Alone) {
        let (rest, longest) = self.rest.get();
        if alone.load(Relaxed) & !1 == self.token() {
            self.rest.take();
        } else if rest > 0 {
            self.rest.set((rest - 1, longest));
        } else {
            self.rest.set((longest, (2 * longest + 1).min(MAX_REST)));
            self.settling.set(SETTLING_EVENTS);
            alone.store(self.token() + 1, SeqCst);
        }
    }
}
