//! The heap's events, as `MEMSHIM_HEAP` wants them.

use std::cell::Cell;

use bytemuck::Zeroable;
use memshim_trace::pool::{Pool, PoolKind, SAMPLE_BYTES};

use super::blocks::{self, PendingRelease};
use super::{fast_path, samples};
use crate::contexts::{block_flags, operators};
use crate::run::{self, HeapMode, Process};
use crate::sys::heap_calls;
use crate::sys::thread_state::thread_state;

#[derive(Zeroable)]
struct Sampling {
    /// How many bytes may be allocated before the next block is a sample.
    bytes_left: Cell<u64>,
    has_begun: Cell<bool>,
}

thread_state!(fn sampling() -> &Sampling = "memshim_heap_sampling");

/// Call it after the real allocation.
#[inline(always)]
pub fn allocated(address: usize, size: usize) {
    if HeapMode::Exact.is_current() {
        exactly(address, size);
    } else if let Some(left) = sampling()
        .bytes_left
        .get()
        .checked_sub(size as u64)
        .filter(|_| size < SAMPLE_BYTES as usize / 2)
    {
        sampling().bytes_left.set(left);
    } else {
        sample(address, size);
    }
    heap_calls::state().last_allocated.set(address);
}

/// Not inlined: one copy serves every hook, and stays in the instruction cache. Each case is a
/// function of its own, so that the shortest saves no registers for the others.
#[inline(never)]
fn exactly(address: usize, size: usize) {
    #[inline(never)]
    fn outside(address: usize, size: usize) {
        if !fast_path::allocated_outside(address, size) {
            general_path(address, size);
        }
    }

    #[inline(never)]
    fn general_path(address: usize, size: usize) {
        blocks::allocate(Pool::HEAP, address, size);
    }

    if operators::state().is_empty() {
        outside(address, size);
    } else if !fast_path::allocated_in_operator(address, size) {
        general_path(address, size);
    }
}

/// A large block counts as itself, and a small one as all the bytes since the last.
#[cold]
#[inline(never)]
fn sample(address: usize, size: usize) {
    let left = &sampling().bytes_left;
    if Process::current().or_else(|| run::begin(Some(PoolKind::Heap))).is_none() {
        // Where there is no run to wait for, the next blocks need not come this way.
        return left.set(if run::has_begun() { SAMPLE_BYTES } else { 0 });
    }
    if HeapMode::Exact.is_current() {
        return exactly(address, size);
    } else if HeapMode::Off.is_current() {
        return left.set(u64::MAX);
    }
    let is_small = size < SAMPLE_BYTES as usize / 2;
    let gap = || samples::next_gap(run::thread_slot().stamps.last.get() ^ address as u64);
    // A thread's first block would sample always be a sample.
    if is_small && !sampling().has_begun.replace(true) {
        left.set(gap() - SAMPLE_BYTES / 2);
        return allocated(address, size);
    } else if is_small {
        left.set(left.get() + gap() - size as u64);
    }
    let _incidental = is_small.then(|| block_flags::state().incidental.raise());
    blocks::sample(Pool::HEAP, address, if is_small { SAMPLE_BYTES as usize } else { size });
}

/// Call it before the real release.
#[inline(always)]
pub fn released(address: usize) {
    #[inline(never)]
    fn exactly(address: usize) {
        if operators::state().is_empty() {
            outside(address);
        } else if !fast_path::released(address, true) {
            general_path(address);
        }
    }

    #[inline(never)]
    fn outside(address: usize) {
        if !fast_path::released(address, false) {
            general_path(address);
        }
    }

    #[inline(never)]
    fn general_path(address: usize) {
        blocks::release(PoolKind::Heap, address);
    }

    if HeapMode::Exact.is_current() {
        exactly(address);
    } else if samples::may_be_sample(address) {
        blocks::release_sample(PoolKind::Heap, address);
    }
}

/// For a release that may fail. A sample is given up even then.
pub fn pending(address: usize) -> Option<PendingRelease> {
    if HeapMode::Exact.is_current() {
        return Some(PendingRelease::block(PoolKind::Heap, address));
    }
    released(address);
    None
}
