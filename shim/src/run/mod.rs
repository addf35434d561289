//! This process's part in a run: starting or joining it, forking, and leaving it.
//!
//! A program begins at its first allocation, not in our constructor: other libraries' constructors
//! run earlier, and no second thread can exist before the first allocation.

mod environment;
pub mod exit;
mod settings;
mod spawn;
mod start;
mod threads;

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

pub use environment::get as variable;
use exit::LastInLine;
use memshim_spool::{Control, Failure, Identity, RingFile, Spool};
use memshim_trace::coverage::BlindSpot;
use memshim_trace::pool::PoolKind;

use crate::context::native;
use crate::context::python::Python;
use crate::fork_gate;
use crate::recording::{self, Process, heap};
use crate::say::say;
use crate::thread::Thread;

/// The run that this program belongs to. A fork child inherits it.
pub struct Run {
    pub control: Control,
    spool: Spool,
    /// The program that was loaded into this process, or into the one it was forked from.
    identity: Identity,
    heap: heap::Mode,
    pub heap_is_bypassed: bool,
    /// `MEMSHIM_NATIVE`.
    pub native_everywhere: bool,
    last_in_line: LastInLine,
}

static BEGUN: AtomicBool = AtomicBool::new(false);
static RUN: OnceLock<Run> = OnceLock::new();

/// Called for an event in a process that is not being recorded. Returns the process if it now is.
#[cold]
#[inline(never)]
pub fn begin(cause: Option<PoolKind>) -> Option<&'static Process> {
    // Inside an allocator, its locks may be held.
    if Thread::current().in_allocator.is_set() {
        return None;
    }
    let _errno = crate::errno::Keep::new();
    if let Some(run) = RUN.get() {
        return Process::may_try().then(|| run.join())?;
    }
    let ready = cause == Some(PoolKind::Heap) && environment::exists();
    if !ready || BEGUN.load(Ordering::Relaxed) || BEGUN.swap(true, Ordering::Relaxed) {
        return None;
    }
    crate::hooks::choose_new_provider();
    let (run, file) = start::start()?;
    Python::attach();
    native::look_up();
    recording::look_up_heap_books();
    Process::may_try();
    let run = RUN.get_or_init(|| run);
    match file {
        Some(file) => Some(run.enter(file)),
        None => run.join(),
    }
}

/// Whether this program has had its try at starting or joining a run.
pub fn has_begun() -> bool {
    BEGUN.load(Ordering::Relaxed)
}

pub fn on_load() {
    extern "C" fn in_fork_child() {
        fork_gate::after_fork_in_child();
        Process::forget_parent();
        // At once, so that the recorder knows of this process even if its parent exits first.
        begin(None);
    }

    crate::next::functions();
    if Process::current().is_none() {
        begin(Some(PoolKind::Heap));
    }
    start::export(RUN.get());
    crate::hooks::register_exit_handler();
    let (before, in_parent) = (fork_gate::before_fork, fork_gate::after_fork_in_parent);
    // SAFETY: the handlers stay loaded for good.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_fork_child)) };
}

fn wait_until(limit: Duration, done: impl Fn() -> bool) {
    let began = Instant::now();
    while !done() && began.elapsed() < limit {
        _ = rustix::thread::nanosleep(&rustix::thread::Timespec { tv_sec: 0, tv_nsec: 100_000 });
    }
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
        heap::set_mode(self.heap);
        let process = Process::start(self, file);
        let blind = [
            (self.native_everywhere && !native::is_possible(), BlindSpot::NoUnwinding),
            (self.heap_is_bypassed, BlindSpot::ForeignMalloc),
            (self.heap == heap::Mode::Sampled, BlindSpot::HeapSampled),
            (self.heap == heap::Mode::Off, BlindSpot::HeapOff),
        ];
        for (_, spot) in blind.into_iter().filter(|(is_blind, _)| *is_blind) {
            recording::blind(spot);
        }
        recording::record_inherited_blind_spots();
        process
    }

    /// Says, once, why the recorder gave up.
    pub fn report_failure(&self, failure: Failure) {
        if !self.control.is_first_to_report() {
            return;
        }
        let stopped = "the recorder stopped, and the job is unharmed";
        match failure {
            Failure::Io(code) => say!(
                "{stopped}: {} (os error {code}). The trace says what it lacks. Set MEMSHIM_OUT \
                 to a place with more room",
                std::io::Error::from_raw_os_error(code).kind()
            ),
            Failure::Deleted => say!("{stopped}: its trace was deleted"),
            Failure::Changed => say!("{stopped}: something else has cut or changed its trace"),
            Failure::Limit => say!(
                "{stopped}: even thinned, the trace does not fit {} bytes. It says what it lacks. \
                 Raise MEMSHIM_MAX_SIZE",
                self.control.manifest.limit_bytes
            ),
            Failure::OutOfMemory => say!(
                "{stopped}: it ran out of memory, and the trace says what it lacks. It shares the \
                 job's limits: raise `ulimit -v`, or set MEMSHIM_HEAP=sampled"
            ),
            Failure::Panic => {
                let message = self.control.panic_message();
                let length = message.iter().position(|byte| *byte == 0).unwrap_or(message.len());
                let message = message.get(..length).unwrap_or_default().escape_ascii();
                say!("{stopped}: it met a bug in memshim, so please report this line: {message}")
            }
        }
    }
}
