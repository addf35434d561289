//! This process's part in a run: starting or joining it, forking, and leaving it.
//!
//! A program begins at its first allocation, not in our constructor: other libraries' constructors
//! run earlier, and no second thread can exist before the first allocation.

mod environment;
mod spawn;
mod start;

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::time::{Duration, Instant};

use memshim_recorder::process::{full_sample, own_peak_rss_bytes};
use memshim_recorder::spool::{Control, Exit, Failure, Identity, RingFile, Spool};
use memshim_trace::event::BlindSpot;
use memshim_trace::pool::PoolKind;
use rustix::process::{WaitId, WaitIdOptions};

use crate::context::python::Python;
use crate::context::{native, torch};
use crate::recording::{self, Process, heap};
use crate::say::say;
use crate::thread::Thread;

/// How long the root waits at its exit for the trace to be complete. A reader does not need that,
/// but a copy of the file does.
const EXIT_WAIT: Duration = Duration::from_millis(500);

/// The run that this program belongs to. A fork child inherits it.
pub struct Run {
    pub control: Control,
    spool: Spool,
    /// The program that was loaded into this process, or into the one it was forked from.
    identity: Identity,
    heap: heap::Mode,
    heap_is_bypassed: bool,
    /// `MEMSHIM_NATIVE`.
    pub native_everywhere: bool,
    /// `MEMSHIM_HOLDERS`.
    pub looks_for_holders: bool,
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
        Process::forget_parent();
        // At once, so that the recorder knows of this process even if its parent exits first.
        begin(None);
    }

    extern "C" fn at_exit(code: c_int, _: *mut c_void) {
        on_exit(code);
    }

    unsafe extern "C" {
        #[link_name = "on_exit"]
        fn register_exit(
            handler: extern "C" fn(c_int, *mut c_void),
            argument: *mut c_void,
        ) -> c_int;
    }

    crate::next::functions();
    if Process::current().is_none() {
        begin(Some(PoolKind::Heap));
    }
    start::export(RUN.get());
    // SAFETY: both handlers stay loaded for good. The one for `exit` is registered before the
    // program's own and before the loader's, so it runs after them.
    unsafe {
        libc::pthread_atfork(None, None, Some(in_fork_child));
        register_exit(at_exit, std::ptr::null_mut());
    }
}

/// Takes no lock and allocates nothing, since a signal handler may call `_exit`.
pub fn on_exit(code: c_int) {
    let Some(process) = Process::current().filter(|process| process.is_this_process()) else {
        return;
    };
    park_threads_that_crash();
    Process::stop();
    let control = &process.run.control;
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    process.file.set_exit(Exit {
        code: code as u8,
        stamp: process.clock.stamp(),
        peak_rss_bytes: own_peak_rss_bytes(),
        sample: process.file.identity.is_fork.then(|| full_sample("self")).flatten(),
        leaves_children: rustix::process::waitid(WaitId::All, peek).is_ok(),
    });
    control.wake_recorder();
    if process.file.identity.key == control.manifest.root {
        // The recorder is a fork of this program, whose file cannot be written until it is gone.
        let is_gone = || control.recorder().is_none_or(|recorder| !recorder.is_alive());
        wait_until(EXIT_WAIT, || {
            process.file.is_retired() && !control.is_over()
                || control.failure().is_some()
                || is_gone()
        });
        match control.failure() {
            Some(failure) => process.run.report_failure(failure),
            None if !control.is_over() && is_gone() && control.is_first_to_report() => {
                say!(
                    "the recorder was killed; the job is unharmed, and the trace says what it lacks"
                )
            }
            None => {}
        }
    }
}

/// Without us the process would be gone by now. Its other threads still run while we work and wait, among
/// the ruins of the teardown, and their crash must not become the job's exit status.
fn park_threads_that_crash() {
    static EXITING: AtomicI32 = AtomicI32::new(0);

    extern "C" fn park(signal: c_int) {
        while rustix::thread::gettid().as_raw_nonzero().get() != EXITING.load(Ordering::Relaxed) {
            _ = rustix::thread::nanosleep(&rustix::thread::Timespec { tv_sec: 1, tv_nsec: 0 });
        }
        // SAFETY: both take any valid signal, and may be called in a handler.
        unsafe { (libc::signal(signal, libc::SIG_DFL), libc::raise(signal)) };
    }

    EXITING.store(rustix::thread::gettid().as_raw_nonzero().get(), Ordering::Relaxed);
    for signal in [libc::SIGSEGV, libc::SIGBUS, libc::SIGABRT, libc::SIGILL, libc::SIGFPE] {
        // SAFETY: the handler stays loaded, and makes only system calls.
        unsafe { libc::signal(signal, park as *const () as usize) };
    }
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
            (Python::is_unknown(), BlindSpot::UnknownPython),
            (torch::is_unknown(), BlindSpot::UnknownTorch),
            (torch::tensor::is_unknown(), BlindSpot::UnknownTensors),
            (self.native_everywhere && !native::is_possible(), BlindSpot::NoUnwinding),
            (self.heap_is_bypassed, BlindSpot::ForeignMalloc),
            (self.heap == heap::Mode::Sampled, BlindSpot::HeapSampled),
            (self.heap == heap::Mode::Off, BlindSpot::HeapOff),
        ];
        for (_, spot) in blind.into_iter().filter(|(is_blind, _)| *is_blind) {
            recording::blind(spot);
        }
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
        }
    }
}
