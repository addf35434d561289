//! Takes one block for every so many bytes of a pool, and knows those blocks again when they go.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use memshim_trace::Map;
use memshim_trace::pool::{PoolKind, SAMPLE_BYTES};

use super::filter::Filter;

const WORDS: usize = 2048;

/// It spares nearly every release the map. A fork child inherits it, which only costs it some looks
/// at its own map.
static FILTER: Filter<WORDS> = Filter::new();

/// By place in the filter, how many samples are alive.
static COUNTS: [AtomicU8; 64 * WORDS] = [const { AtomicU8::new(0) }; _];

/// The addresses of the samples that are alive, in any pool.
#[derive(Default)]
pub struct Samples(Mutex<Map<usize, PoolKind>>);

/// The bytes until the next sample. Uneven gaps keep samples from falling in step with a loop.
pub fn next_gap(chance: u64) -> u64 {
    let mixed = (chance ^ chance >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    SAMPLE_BYTES / 2 + (mixed >> 32) % SAMPLE_BYTES
}

#[inline(always)]
pub fn may_be_one(address: usize) -> bool {
    FILTER.may_have(address)
}

/// Under the lock. A count that has reached its top stays there.
fn count(address: usize, change: i8) {
    if let Some(count) =
        COUNTS.get(FILTER.place(address)).filter(|count| count.load(Relaxed) < u8::MAX)
    {
        count.store(count.load(Relaxed).saturating_add_signed(change), Relaxed);
        FILTER.set(address, count.load(Relaxed) > 0);
    }
}

impl Samples {
    fn lock(&self) -> MutexGuard<'_, Map<usize, PoolKind>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub fn has(&self, address: usize) -> bool {
        may_be_one(address) && {
            // A signal handler that allocates must not ask for the lock again.
            let _busy = crate::thread::Thread::current().busy.raise();
            self.lock().contains_key(&address)
        }
    }

    /// False if there is no room.
    pub fn add(&self, kind: PoolKind, address: usize) -> bool {
        let _errno = crate::errno::Keep::new();
        let mut all = self.lock();
        let has_room = crate::allocator::reserve(&mut all, usize::MAX).is_some();
        if has_room && all.insert(address, kind).is_none() {
            count(address, 1);
        }
        has_room
    }

    /// Whether it was one of this pool. Python passes the heap's blocks through its allocator too.
    pub fn remove(&self, kind: PoolKind, address: usize) -> bool {
        let _errno = crate::errno::Keep::new();
        let mut all = self.lock();
        let was_one = all.get(&address) == Some(&kind);
        if was_one {
            all.remove(&address);
            count(address, -1);
        }
        was_one
    }
}
