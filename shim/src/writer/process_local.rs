//! State that a fork child does not inherit. Every module declares its own as a static.
//!
//! A value belongs to one [`Recording`], and a fork child has a new one. So the child never uses
//! its parent's tables, nor a lock that another thread held at the fork.

use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use super::Recording;
use crate::sys::errno;

pub struct ProcessLocal<T>(AtomicPtr<Entry<T>>);

struct Entry<T> {
    owner: &'static Recording,
    value: T,
}

impl<T: Default + Sync + 'static> ProcessLocal<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(null_mut()))
    }

    /// Returns the value that belongs to `recording`. The first call creates it.
    #[inline(always)]
    pub fn get(&self, recording: &'static Recording) -> &'static T {
        let seen = self.0.load(Acquire);
        // SAFETY: the pointer is null, or an entry that `replace` has leaked.
        match unsafe { seen.as_ref() } {
            Some(entry) if std::ptr::eq(entry.owner, recording) => &entry.value,
            _ => self.replace(seen, recording),
        }
    }

    #[cold]
    #[inline(never)]
    fn replace(&self, seen: *mut Entry<T>, owner: &'static Recording) -> &'static T {
        let _errno = errno::Keep::new();
        let entry = Box::leak(Box::new(Entry { owner, value: T::default() }));
        match self.0.compare_exchange(seen, entry, AcqRel, Acquire) {
            Ok(_) => &entry.value,
            // Another thread came first.
            Err(_) => self.get(owner),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU32;
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    #[test]
    fn threads_share_one_value_and_a_new_recording_starts_afresh() {
        let (count, parent) = (ProcessLocal::<AtomicU32>::new(), Recording::for_test());
        std::thread::scope(|scope| {
            (0..8).for_each(|_| _ = scope.spawn(|| count.get(parent).fetch_add(1, Relaxed)));
        });
        let of_parent = count.get(parent);
        assert_eq!(count.get(Recording::for_test()).load(Relaxed), 0);
        assert_eq!(of_parent.load(Relaxed), 8);
    }
}
