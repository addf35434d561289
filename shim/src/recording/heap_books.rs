//! Asks glibc now and then how much of its heap is free. Only it knows.
//!
//! `mallinfo2` (glibc 2.33) goes through every free chunk, so it gets a five-hundredth of the time.

use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use memshim_trace::resident::Heap;

use crate::symbols;
use crate::thread::Thread;

const MIN_PERIOD: Duration = Duration::from_millis(5);

/// A reading that takes no longer costs a hundredth at the shortest period.
const FREE_OF_CHARGE: Duration = Duration::from_micros(50);

static ASK: OnceLock<unsafe extern "C" fn() -> libc::mallinfo2> = OnceLock::new();

pub fn look_up() {
    if let Some(ask) = symbols::global(c"mallinfo2") {
        // SAFETY: this is its declaration in malloc.h.
        _ = ASK.set(unsafe { ask.function() });
    }
}

/// When it was first asked, and when it is due again.
#[derive(Default)]
pub struct HeapBooks(Mutex<Option<(Instant, Instant)>>);

impl HeapBooks {
    pub fn read_if_due(&self) -> Option<Heap> {
        // Inside the allocator, its locks may be held.
        let ask = ASK.get().filter(|_| !Thread::current().in_allocator.is_set())?;
        let (mut times, now) = (self.0.try_lock().ok()?, Instant::now());
        let (first, due) = times.get_or_insert((now, now));
        (now >= *due).then_some(())?;
        // By the clock on the wall, a thread that lost its core would seem to have worked for long.
        let began = cpu_time();
        // SAFETY: it has no preconditions.
        let books = unsafe { ask() };
        let took = cpu_time().saturating_sub(began).saturating_sub(FREE_OF_CHARGE);
        *due = now + MIN_PERIOD.max((now - *first) / 500).max(took * 500);
        let heap = Heap {
            used_bytes: (books.uordblks + books.hblkhd) as u64,
            free_bytes: books.fordblks as u64,
        };
        // Where another allocator does the work, these books are empty.
        (heap.used_bytes > 0).then_some(heap)
    }
}

fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the result may be written.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
