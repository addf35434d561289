//! Seats: a lane of the ring and a cache of contexts, for one thread at a time.
//!
//! A thread that allocates much has a seat to itself, and so writes with no lock and no atomic
//! exchange. It gives the seat back when it exits. All other threads (new ones, exiting ones, and
//! those that found no seat free) take turns on one more seat, under a lock.

use std::cell::{Cell, UnsafeCell};
use std::ffi::c_void;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use memshim_trace::ring::{Geometry, Lane};

use super::Process;
use crate::context::Cache;
use crate::thread::Thread;

/// Each seat holds on to a chunk while its thread is idle, so most chunks must be left over.
const SEATS: usize = Geometry::STANDARD.chunks / 4;

/// A thread looks for a seat at every this many events. The frees that libc makes for a dying
/// thread are fewer, so they never take a seat that nobody would give back.
const EVENTS_BETWEEN_TRIES: u32 = 64;

#[derive(Default)]
pub struct Desk {
    pub lane: Lane<'static>,
    pub cache: Option<Box<Cache>>,
}

#[derive(Default)]
#[repr(align(128))]
struct Seat {
    taken: AtomicBool,
    walking: AtomicBool,
    desk: UnsafeCell<Desk>,
}

// SAFETY: `desk` is reached only through `Occupied`, which one thread has at a time.
unsafe impl Sync for Seat {}

pub struct Seats {
    /// Boxed, so that they are not built on the stack of a thread that may have little.
    own: Box<[Seat]>,
    shared: Seat,
    turn: Mutex<()>,
}

/// Where a thread sits. All zeros is nowhere.
pub struct Place {
    /// Whose seats `seat` is among. After a fork they are the parent's.
    seats: Cell<Option<&'static Seats>>,
    seat: Cell<Option<&'static Seat>>,
    shared_events: Cell<u32>,
    exiting: Cell<bool>,
}

impl Place {
    pub fn has_seat(&self) -> bool {
        self.seat.get().is_some()
    }
}

pub struct Occupied {
    seat: &'static Seat,
    _turn: Option<MutexGuard<'static, ()>>,
}

impl Occupied {
    #[inline(always)]
    pub fn parts(&mut self) -> (&mut Desk, &AtomicBool) {
        // SAFETY: the thread has taken this seat or holds the turn, and `Thread::busy` keeps it
        // from entering twice.
        (unsafe { &mut *self.seat.desk.get() }, &self.seat.walking)
    }
}

impl Seats {
    pub fn new() -> Self {
        // Made now, while keys are few: storing under a high key allocates.
        exit_key();
        Self {
            own: (0..SEATS).map(|_| Seat::default()).collect(),
            shared: Seat::default(),
            turn: Mutex::new(()),
        }
    }

    /// `thread` must be busy until the result is dropped.
    #[inline(always)]
    pub(super) fn enter(&'static self, thread: &Thread) -> Occupied {
        self.enter_own(thread).unwrap_or_else(|| self.enter_unseated(thread))
    }

    /// As [`Self::enter`], if the thread has a seat to itself.
    #[inline(always)]
    pub(super) fn enter_own(&'static self, thread: &Thread) -> Option<Occupied> {
        thread
            .place
            .seat
            .get()
            .filter(|_| self.has(thread))
            .map(|seat| Occupied { seat, _turn: None })
    }

    #[inline(always)]
    fn has(&self, thread: &Thread) -> bool {
        thread.place.seats.get().is_some_and(|seats| std::ptr::eq(seats, self))
    }

    #[cold]
    #[inline(never)]
    fn enter_unseated(&'static self, thread: &Thread) -> Occupied {
        let _errno = crate::errno::Keep::new();
        let place = &thread.place;
        if !self.has(thread) {
            place.seats.set(Some(self));
            place.seat.set(None);
            thread.forget_contexts();
        }
        place.shared_events.set(place.shared_events.get().wrapping_add(1));
        let due =
            place.shared_events.get().is_multiple_of(EVENTS_BETWEEN_TRIES) && !place.exiting.get();
        let is_free = |seat: &&Seat| !seat.taken.load(Relaxed) && !seat.taken.swap(true, Acquire);
        if let Some(key) = exit_key().filter(|_| due)
            && let Some(seat) = self.own.iter().find(is_free)
        {
            place.seat.set(Some(seat));
            // SAFETY: the key is valid. The value only has to be other than null.
            unsafe { libc::pthread_setspecific(key, std::ptr::dangling()) };
            return Occupied { seat, _turn: None };
        }
        Occupied {
            seat: &self.shared,
            _turn: Some(self.turn.lock().unwrap_or_else(PoisonError::into_inner)),
        }
    }

    /// Whether any thread is reading Python's frames.
    pub fn anyone_walking(&self) -> bool {
        self.own.iter().chain([&self.shared]).any(|seat| seat.walking.load(Acquire))
    }
}

fn exit_key() -> Option<libc::pthread_key_t> {
    static KEY: OnceLock<Option<libc::pthread_key_t>> = OnceLock::new();
    *KEY.get_or_init(|| {
        let mut key = 0;
        // SAFETY: `key` is valid to write, and `leave` stays loaded for good.
        (unsafe { libc::pthread_key_create(&mut key, Some(leave)) } == 0).then_some(key)
    })
}

/// Runs as a seated thread exits. The next thread to sit there goes on in the same chunk.
extern "C" fn leave(_: *mut c_void) {
    let thread = Thread::current();
    thread.place.exiting.set(true);
    if let Some(seat) = thread.place.seat.take()
        && Process::current().is_some_and(|process| process.seats.has(thread))
    {
        seat.taken.store(false, Release);
    }
}
