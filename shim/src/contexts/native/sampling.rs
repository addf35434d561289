//! Decides which blocks get a native stack.

use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use memshim_trace::context::ContextId;

use crate::sys::thread_state::thread_state;
use crate::writer::EventWriter;

/// A block of this size or more always gets its stack, if it has no other context.
const LARGE_BYTES: usize = 32 << 10;

/// Smaller blocks get a stack about once in this many bytes.
const SAMPLE_BYTES: u64 = 256 << 10;

static EVERYWHERE: AtomicBool = AtomicBool::new(false);

thread_state!(fn bytes_to_sample() -> &Cell<u64> = "memshim_native_sampling");

#[derive(Clone, Copy, PartialEq)]
pub enum Reason {
    Always,
    /// The block stands for the small ones since the last sample.
    Sample,
}

/// From now on every block gets its stack, as `MEMSHIM_NATIVE` asks.
pub fn want_everywhere() {
    EVERYWHERE.store(true, Relaxed);
}

/// Whether a block of this size is to have native frames added to its `context`, and why.
#[inline(always)]
pub fn is_wanted(writer: &EventWriter<'_>, context: ContextId, size: usize) -> Option<Reason> {
    if EVERYWHERE.load(Relaxed) || context == ContextId::ROOT && size >= LARGE_BYTES {
        return Some(Reason::Always);
    }
    if context != ContextId::ROOT || passes_over(size) {
        return None;
    }
    // The stamp's low bits keep the gaps from falling in step with a loop.
    let jitter = writer.stamps.last.get().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    bytes_to_sample().set(SAMPLE_BYTES / 2 + jitter % SAMPLE_BYTES);
    Some(Reason::Sample)
}

/// Whether a block with no context goes without native frames. If so, its size is counted towards
/// the next sample.
#[inline(always)]
pub fn passes_over(size: usize) -> bool {
    let left = bytes_to_sample().get().checked_sub(size as u64).filter(|_| size < LARGE_BYTES);
    left.inspect(|left| bytes_to_sample().set(*left)).is_some()
}
