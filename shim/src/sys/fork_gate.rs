//! Keeps a fork from happening while the shim holds the lock on the loader's list of libraries.
//!
//! glibc does not reset that lock in a fork child, which would then hang at its first `dlopen`.
//! Each side waits for the other only for a limited time, so the gate itself cannot deadlock.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::time::wait_until;

const TIMEOUT: Duration = Duration::from_millis(200);

/// These count the threads that hold the gate, and the threads that are forking.
static HOLDERS: AtomicU32 = AtomicU32::new(0);
static FORKS: AtomicU32 = AtomicU32::new(0);

/// The thread that is forking. It may pass the gate, because it runs other libraries' fork
/// handlers, which may call a hook.
static FORKING_THREAD: AtomicU32 = AtomicU32::new(0);

/// A guard that makes forks wait until it is dropped.
pub struct Held(());

pub fn hold() -> Held {
    let mut held = None;
    wait_until(TIMEOUT, || {
        HOLDERS.fetch_add(1, SeqCst);
        let entered = Held(());
        let is_open = FORKS.load(SeqCst) == 0 || FORKING_THREAD.load(SeqCst) == thread_id();
        held = is_open.then_some(entered);
        is_open
    });
    held.unwrap_or_else(|| {
        HOLDERS.fetch_add(1, SeqCst);
        Held(())
    })
}

impl Drop for Held {
    fn drop(&mut self) {
        // A fork child starts again from zero, even if the thread that forked held the gate.
        _ = HOLDERS.fetch_update(SeqCst, SeqCst, |holders| holders.checked_sub(1));
    }
}

pub extern "C" fn before_fork() {
    FORKING_THREAD.store(thread_id(), SeqCst);
    FORKS.fetch_add(1, SeqCst);
    wait_until(TIMEOUT, || HOLDERS.load(SeqCst) == 0);
}

pub extern "C" fn after_fork_in_parent() {
    FORKS.fetch_sub(1, SeqCst);
}

pub fn after_fork_in_child() {
    FORKS.store(0, SeqCst);
    HOLDERS.store(0, SeqCst);
}

fn thread_id() -> u32 {
    rustix::thread::gettid().as_raw_pid() as u32
}
