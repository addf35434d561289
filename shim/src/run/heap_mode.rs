//! How much of the heap is recorded, as `MEMSHIM_HEAP` says.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Clone, Copy, PartialEq)]
pub enum HeapMode {
    Exact = 1,
    Sampled,
    Off,
}

/// The current mode. Every malloc reads it, so it is a plain static. It is 0 until a run has begun.
static CURRENT: AtomicU8 = AtomicU8::new(0);

impl HeapMode {
    pub(super) fn make_current(self) {
        CURRENT.store(self as u8, Relaxed);
    }

    #[inline(always)]
    pub fn is_current(self) -> bool {
        CURRENT.load(Relaxed) == self as u8
    }
}
