//! Hands out writer slots. A *slot* is a lane of the ring and a cache, and only one thread uses it
//! at a time.
//!
//! A thread that has many events gets a slot to itself, and then writes with no lock and no atomic
//! exchange. It gives the slot back when it exits. All other threads (new ones, exiting ones, and
//! those that found no slot free) take turns on one shared slot, under a lock.

use std::cell::{Cell, UnsafeCell};
use std::ffi::c_void;
use std::marker::PhantomData;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytemuck::Zeroable;
use memshim_trace::ring::{Geometry, Lane};

use super::{EventWriter, Recording, Stamps};
use crate::sys::errno;
use crate::sys::thread_state::{Flag, Raised};

/// Each slot holds on to a chunk while its thread is idle, so most chunks must be left over.
const SLOTS: usize = Geometry::STANDARD.chunks / 4;

/// A thread looks for a free slot once in this many events. The frees that libc makes for a dying
/// thread are fewer, so they never take a slot that nobody would give back.
const EVENTS_BETWEEN_TRIES: u32 = 64;

/// What a slot holds. The cache `C` is made when it is first needed, and stays with the slot.
pub struct SlotState<C> {
    pub lane: Lane<'static>,
    pub cache: Option<Box<C>>,
}

#[repr(align(128))]
struct Slot<C> {
    is_taken: AtomicBool,
    /// The slot's thread is reading Python's frames.
    is_walking: AtomicBool,
    state: UnsafeCell<SlotState<C>>,
}

// SAFETY: `state` is reached only through a `SlotGuard`, which one thread has at a time.
unsafe impl<C: Send> Sync for Slot<C> {}

impl<C> Slot<C> {
    fn new() -> Self {
        let state = UnsafeCell::new(SlotState { lane: Lane::default(), cache: None });
        Self { is_taken: AtomicBool::new(false), is_walking: AtomicBool::new(false), state }
    }
}

pub struct Slots<C: 'static> {
    /// The slots that a thread can have to itself. They are boxed, so that they are not built on
    /// the stack of a thread that may have little.
    own: Box<[Slot<C>]>,
    shared: Slot<C>,
    shared_lock: Mutex<()>,
    exit_key: Option<ExitKey<C>>,
}

/// One thread's state for using the slots. It must be in thread-local storage.
#[derive(Zeroable)]
#[zeroable(bound = "")]
pub struct ThreadSlot<C>
where
    C: 'static,
{
    /// The thread is writing an event. A signal handler that allocates now must not write too.
    pub busy: Flag,
    pub stamps: Stamps,
    /// The set that `slot` belongs to. Right after a fork, it is still the parent's.
    slots: Cell<Option<&'static Slots<C>>>,
    slot: Cell<Option<&'static Slot<C>>>,
    shared_events: Cell<u32>,
    is_exiting: Cell<bool>,
}

/// The right to use a slot. Its thread is busy until this is dropped.
pub struct SlotGuard<C: 'static> {
    slot: &'static Slot<C>,
    stamps: &'static Stamps,
    shared_lock: Option<MutexGuard<'static, ()>>,
    _busy: Raised<'static>,
}

impl<C> SlotGuard<C> {
    /// The slot's state, and the flag that says its thread is reading Python's frames.
    #[inline(always)]
    pub fn parts(&mut self) -> (&mut SlotState<C>, &AtomicBool) {
        // SAFETY: the thread has taken this slot or holds its lock, and being busy keeps it from
        // getting a second guard.
        (unsafe { &mut *self.slot.state.get() }, &self.slot.is_walking)
    }

    /// Returns the same as [`Self::parts`], but with the lane wrapped in a writer.
    #[inline(always)]
    pub fn writer(
        &mut self,
        recording: &'static Recording,
    ) -> (EventWriter<'_>, &mut Option<Box<C>>, &AtomicBool) {
        let (stamps, has_own_slot) = (self.stamps, self.shared_lock.is_none());
        let (SlotState { lane, cache }, is_walking) = self.parts();
        (EventWriter { recording, stamps, lane, has_own_slot }, cache, is_walking)
    }
}

impl<C> Slots<C> {
    /// Without an `exit_key`, no slot could be given back, and so all threads share one.
    pub fn new(exit_key: Option<ExitKey<C>>) -> Self {
        let own = (0..SLOTS).map(|_| Slot::new()).collect();
        Self { own, shared: Slot::new(), shared_lock: Mutex::new(()), exit_key }
    }

    /// Gives the thread a slot to write to, or `None` if it is busy already. `on_first_use` runs
    /// when a thread first uses this set of slots, and so again after a fork.
    #[inline(always)]
    pub fn enter(
        &'static self,
        thread: &'static ThreadSlot<C>,
        on_first_use: fn(),
    ) -> Option<SlotGuard<C>> {
        if thread.busy.is_set() {
            return None;
        }
        let _busy = thread.busy.raise();
        let (slot, shared_lock) = match self.own_slot(thread) {
            Some(slot) => (slot, None),
            None => self.find_slot(thread, on_first_use),
        };
        Some(SlotGuard { slot, stamps: &thread.stamps, shared_lock, _busy })
    }

    /// Works like [`Self::enter`], but returns `None` unless the thread has a slot to itself.
    #[inline(always)]
    pub fn enter_own(&'static self, thread: &'static ThreadSlot<C>) -> Option<SlotGuard<C>> {
        if thread.busy.is_set() {
            return None;
        }
        let _busy = thread.busy.raise();
        Some(SlotGuard {
            slot: self.own_slot(thread)?,
            stamps: &thread.stamps,
            shared_lock: None,
            _busy,
        })
    }

    #[inline(always)]
    fn own_slot(&self, thread: &ThreadSlot<C>) -> Option<&'static Slot<C>> {
        thread.slot.get().filter(|_| self.are_known_to(thread))
    }

    #[inline(always)]
    fn are_known_to(&self, thread: &ThreadSlot<C>) -> bool {
        thread.slots.get().is_some_and(|slots| std::ptr::eq(slots, self))
    }

    #[cold]
    #[inline(never)]
    fn find_slot(
        &'static self,
        thread: &'static ThreadSlot<C>,
        on_first_use: fn(),
    ) -> (&'static Slot<C>, Option<MutexGuard<'static, ()>>) {
        let _errno = errno::Keep::new();
        if !self.are_known_to(thread) {
            thread.slots.set(Some(self));
            thread.slot.set(None);
            on_first_use();
        }
        thread.shared_events.set(thread.shared_events.get().wrapping_add(1));
        let is_due = thread.shared_events.get().is_multiple_of(EVENTS_BETWEEN_TRIES)
            && !thread.is_exiting.get();
        let take =
            |slot: &&Slot<C>| !slot.is_taken.load(Relaxed) && !slot.is_taken.swap(true, Acquire);
        if let Some(ExitKey(key, _)) = self.exit_key.filter(|_| is_due)
            && let Some(slot) = self.own.iter().find(take)
        {
            thread.slot.set(Some(slot));
            // SAFETY: the key is valid, and its destructor takes a `ThreadSlot<C>`.
            unsafe { libc::pthread_setspecific(key, std::ptr::from_ref(thread).cast()) };
            return (slot, None);
        }
        (&self.shared, Some(self.shared_lock.lock().unwrap_or_else(PoisonError::into_inner)))
    }

    /// Whether any thread is reading Python's frames.
    pub fn is_anyone_walking(&self) -> bool {
        self.own.iter().chain([&self.shared]).any(|slot| slot.is_walking.load(Acquire))
    }
}

/// A thread-specific key whose destructor gives a thread's slot back.
pub struct ExitKey<C>(libc::pthread_key_t, PhantomData<fn(C)>);

impl<C> Clone for ExitKey<C> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<C> Copy for ExitKey<C> {}

impl<C: 'static> ExitKey<C> {
    /// Creates the key. Call it early, while there are few keys: storing a value under a high key
    /// allocates.
    pub fn new() -> Option<Self> {
        /// Frees the slot of an exiting thread. The next thread to take it goes on in the same
        /// chunk.
        unsafe extern "C" fn give_back<C: 'static>(thread: *mut c_void) {
            // SAFETY: this is the value that `find_slot` stored, and its thread is still running.
            let thread = unsafe { &*thread.cast::<ThreadSlot<C>>() };
            thread.is_exiting.set(true);
            if let Some(slot) = thread.slot.take() {
                slot.is_taken.store(false, Release);
            }
        }

        let mut key = 0;
        // SAFETY: `key` is valid to write, and the destructor stays loaded for good.
        let error = unsafe { libc::pthread_key_create(&mut key, Some(give_back::<C>)) };
        (error == 0).then_some(Self(key, PhantomData))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU32;

    use super::*;

    fn slots() -> &'static Slots<u32> {
        Box::leak(Box::new(Slots::new(ExitKey::new())))
    }

    /// Returns the state of a new thread that has written `events` events.
    fn thread_after(slots: &'static Slots<u32>, events: u32) -> &'static ThreadSlot<u32> {
        let thread = Box::leak(bytemuck::zeroed_box());
        (0..events).for_each(|_| drop(slots.enter(thread, || ())));
        thread
    }

    #[test]
    fn only_a_thread_with_many_events_gets_a_slot_to_itself() {
        let slots = slots();
        assert!(slots.enter_own(thread_after(slots, EVENTS_BETWEEN_TRIES - 1)).is_none());
        assert!(slots.enter_own(thread_after(slots, EVENTS_BETWEEN_TRIES)).is_some());
    }

    #[test]
    fn a_signal_handler_cannot_enter_while_its_thread_writes() {
        let slots = slots();
        for thread in [0, EVENTS_BETWEEN_TRIES].map(|events| thread_after(slots, events)) {
            let guard = slots.enter(thread, || ());
            assert!(slots.enter(thread, || ()).is_none() && slots.enter_own(thread).is_none());
            drop(guard);
            assert!(slots.enter(thread, || ()).is_some());
        }
    }

    #[test]
    fn threads_past_the_last_slot_share_one() {
        let slots = slots();
        let threads = (0..SLOTS + 2).map(|_| thread_after(slots, EVENTS_BETWEEN_TRIES));
        assert_eq!(threads.filter(|thread| slots.enter_own(thread).is_some()).count(), SLOTS);
    }

    #[test]
    fn an_exiting_thread_leaves_its_slot_and_its_cache_to_the_next() {
        let slots = slots();
        let swap_cache = move || {
            let mut guard = slots.enter_own(thread_after(slots, EVENTS_BETWEEN_TRIES)).unwrap();
            guard.parts().0.cache.replace(Box::new(7))
        };
        let found = [(); 2].map(|()| std::thread::spawn(swap_cache).join().unwrap());
        assert_eq!(found, [None, Some(Box::new(7))]);
    }

    #[test]
    fn after_a_fork_a_thread_starts_afresh() {
        static FIRST_USES: AtomicU32 = AtomicU32::new(0);
        let (thread, child) = (thread_after(slots(), EVENTS_BETWEEN_TRIES), slots());
        assert!(child.enter_own(thread).is_none());
        (0..3).for_each(|_| drop(child.enter(thread, || _ = FIRST_USES.fetch_add(1, Relaxed))));
        assert_eq!(FIRST_USES.load(Relaxed), 1);
    }
}
