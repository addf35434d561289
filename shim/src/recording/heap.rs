//! The heap's events, as `MEMSHIM_HEAP` wants them.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use memshim_trace::pool::{Pool, PoolKind, SAMPLE_BYTES};

use super::{PendingRelease, Process, quick, samples};
use crate::thread::Thread;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Exact = 1,
    Sampled,
    Off,
}

/// 0 until a run has begun.
static MODE: AtomicU8 = AtomicU8::new(0);

pub fn set_mode(mode: Mode) {
    MODE.store(mode as u8, Relaxed);
}

#[inline(always)]
fn is(mode: Mode) -> bool {
    MODE.load(Relaxed) == mode as u8
}

/// Call it after the real allocation.
#[inline(always)]
pub fn allocated(address: usize, size: usize) {
    let thread = Thread::current();
    if is(Mode::Exact) {
        exactly(address, size);
    } else if let Some(left) = thread
        .heap_bytes_to_sample
        .get()
        .checked_sub(size as u64)
        .filter(|_| size < SAMPLE_BYTES as usize / 2)
    {
        thread.heap_bytes_to_sample.set(left);
    } else {
        otherwise(address, size);
    }
    thread.last_allocated.set(address);
}

/// Not inlined: one copy serves every hook, and stays in the instruction cache. Each case is a
/// function of its own, so that the shortest saves no registers for the others.
#[inline(never)]
fn exactly(address: usize, size: usize) {
    #[inline(never)]
    fn outside(address: usize, size: usize) {
        if !quick::allocated_outside(address, size) {
            with_pen(address, size);
        }
    }

    #[inline(never)]
    fn with_pen(address: usize, size: usize) {
        super::allocate(Pool::HEAP, address, size);
    }

    if Thread::current().operators.is_empty() {
        outside(address, size);
    } else if !quick::allocated_in_operator(address, size) {
        with_pen(address, size);
    }
}

/// A large block counts as itself, and a small one as all the bytes since the last.
#[cold]
#[inline(never)]
fn otherwise(address: usize, size: usize) {
    let (thread, Some(_)) =
        (Thread::current(), Process::current().or_else(|| crate::run::begin(Some(PoolKind::Heap))))
    else {
        // Where there is no run to wait for, the next blocks need not come this way.
        return Thread::current().heap_bytes_to_sample.set(if crate::run::has_begun() {
            SAMPLE_BYTES
        } else {
            0
        });
    };
    let left = &thread.heap_bytes_to_sample;
    if is(Mode::Exact) {
        return exactly(address, size);
    } else if is(Mode::Off) {
        return left.set(u64::MAX);
    }
    let is_small = size < SAMPLE_BYTES as usize / 2;
    let gap = || samples::next_gap(thread.stamps.last.get() ^ address as u64);
    // A thread's first block would otherwise always be a sample.
    if is_small && !thread.samples_heap.replace(true) {
        left.set(gap() - SAMPLE_BYTES / 2);
        return allocated(address, size);
    } else if is_small {
        left.set(left.get() + gap() - size as u64);
    }
    let _by_chance = is_small.then(|| thread.by_chance.raise());
    super::sample(Pool::HEAP, address, if is_small { SAMPLE_BYTES as usize } else { size });
}

/// Call it before the real release.
#[inline(always)]
pub fn released(address: usize) {
    #[inline(never)]
    fn exactly(address: usize) {
        if Thread::current().operators.is_empty() {
            outside(address);
        } else if !quick::released(address, true) {
            with_pen(address);
        }
    }

    #[inline(never)]
    fn outside(address: usize) {
        if !quick::released(address, false) {
            with_pen(address);
        }
    }

    #[inline(never)]
    fn with_pen(address: usize) {
        super::release(PoolKind::Heap, address);
    }

    if is(Mode::Exact) {
        exactly(address);
    } else if samples::may_be_one(address) {
        super::release_sample(PoolKind::Heap, address);
    }
}

/// For a release that may fail. A sample is given up even then.
pub fn pending(address: usize) -> Option<PendingRelease> {
    if is(Mode::Exact) {
        return Some(PendingRelease::block(PoolKind::Heap, address));
    }
    released(address);
    None
}
