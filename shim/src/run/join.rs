//! Begins the recording of a program, and again in each of its fork children.
//!
//! Recording begins at its first allocation, not in our constructor: other libraries' constructors
//! run earlier, and no second thread can exist before the first allocation.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use memshim_spool::{Identity, RingFile};
use memshim_trace::coverage::BlindSpot;
use memshim_trace::pool::PoolKind;

use super::heap_mode::HeapMode;
use super::membership::Run;
use super::process::Process;
use super::start;
use crate::contexts::native;
use crate::sys::say::say;
use crate::sys::{environment, fork_gate, heap_calls};
use crate::writer::mallinfo;

/// A bit for each blind spot that a fork child has too.
static INHERITED_BLIND_SPOTS: AtomicU32 = AtomicU32::new(0);

static BEGUN: AtomicBool = AtomicBool::new(false);
static RUN: OnceLock<Run> = OnceLock::new();

/// Begins the recording if that is due, and returns the process if it is now recorded. Call it for
/// an event in a process that is not being recorded.
#[cold]
#[inline(never)]
pub fn begin(cause: Option<PoolKind>) -> Option<&'static Process> {
    // Inside an allocator, its locks may be held.
    if heap_calls::state().in_allocator.is_set() {
        return None;
    }
    let _errno = crate::sys::errno::Keep::new();
    if let Some(run) = RUN.get() {
        return Process::may_try().then(|| run.join())?;
    }
    let ready = cause == Some(PoolKind::Heap) && environment::exists();
    if !ready || BEGUN.load(Ordering::Relaxed) || BEGUN.swap(true, Ordering::Relaxed) {
        return None;
    }
    let (run, file) = start::start()?;
    if run.native_everywhere {
        native::want_everywhere();
    }
    native::look_up();
    mallinfo::look_up();
    Process::may_try();
    let run = RUN.get_or_init(|| run);
    match file {
        Some(file) => Some(run.enter(file)),
        None => run.join(),
    }
}

/// Whether this program has tried to start or join a run.
pub fn has_begun() -> bool {
    BEGUN.load(Ordering::Relaxed)
}

/// Begins the recording if no allocation has done so, and registers the fork handlers. Call it from
/// the library's constructor. It returns whether the program is part of a run.
pub fn on_load() -> bool {
    extern "C" fn in_fork_child() {
        fork_gate::after_fork_in_child();
        Process::forget_parent();
        crate::contexts::forget_parents_ids();
        // The child joins at once, so that the recorder knows of it even if its parent exits first.
        begin(None);
    }

    crate::sys::next::functions();
    if Process::current().is_none() {
        begin(Some(PoolKind::Heap));
    }
    // Filling a large table takes long enough for the recorder to sample the process meanwhile.
    crate::sys::allocator::on_growth(|| {
        Process::current().inspect(|process| process.recording.publish_table_bytes());
    });
    start::export(RUN.get());
    let (before, in_parent) = (fork_gate::before_fork, fork_gate::after_fork_in_parent);
    // SAFETY: the handlers stay loaded for good.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_fork_child)) };
    RUN.get().is_some()
}

/// Adds `spot` to the blind spots of every recording that begins from now on.
pub fn inherit_blind_spot(spot: BlindSpot) {
    INHERITED_BLIND_SPOTS.fetch_or(1 << spot as u32, Ordering::Relaxed);
}

impl Run {
    /// Makes this process's ring.
    fn join(&'static self) -> Option<&'static Process> {
        if self.control.failure().is_some() {
            self.control.count_untraced();
            return None;
        }
        let identity = start::identify(&self.control, self.identity.clone());
        let identity = identity
            .map(|identity| Identity { is_fork: identity.key != self.identity.key, ..identity });
        match identity.and_then(|identity| RingFile::create(&self.spool, &self.control, identity)) {
            Ok(file) => Some(self.enter(file)),
            Err(error) => {
                if self.control.count_untraced() == 0 {
                    let (pid, spool) = (std::process::id(), self.spool.path());
                    say!("process {pid} runs untraced: cannot make its ring in {spool:?}: {error}");
                }
                None
            }
        }
    }

    fn enter(&'static self, file: RingFile) -> &'static Process {
        self.heap.make_current();
        let process = Process::start(self, file);
        let blind = [
            (self.native_everywhere && !native::is_possible(), BlindSpot::NoUnwinding),
            (self.heap_is_bypassed, BlindSpot::ForeignMalloc),
            (self.heap == HeapMode::Sampled, BlindSpot::HeapSampled),
            (self.heap == HeapMode::Off, BlindSpot::HeapOff),
        ];
        blind
            .into_iter()
            .filter(|(is_blind, _)| *is_blind)
            .for_each(|(_, spot)| process.blind(spot));
        let inherited = INHERITED_BLIND_SPOTS.load(Ordering::Relaxed);
        let inherited =
            BlindSpot::ALL.into_iter().filter(|spot| inherited >> *spot as u32 & 1 == 1);
        inherited.for_each(|spot| process.blind(spot));
        process
    }
}
