//! Records that this process exits, and lets the root wait until the trace is complete.
//!
//! Without us the process would be gone by now, so nothing of the job may happen while we take our
//! time: no thread may run on, and no timer may fire. We therefore do what libc had left to do,
//! stop the other threads, and end the process ourselves. Where that cannot be done, nothing slow
//! is done either, and whoever reads the trace waits for the recorder instead.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use memshim_spool as spool;
use memshim_spool::process::{full_sample, own_peak_rss_bytes};
use rustix::process::{WaitId, WaitIdOptions};

use super::process::Process;
use crate::sys::say::say;
use crate::sys::{threads, time};
use crate::writer::report_failure;

/// How long the root waits for the trace to be complete, which a copy of the file needs.
const EXIT_TIMEOUT: Duration = Duration::from_millis(500);

/// The recorder dies with a root that is pid 1, and cannot finish afterwards.
const INIT_EXIT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
pub enum Exit {
    /// `exit` has run all other handlers, and has only the streams left to flush.
    AfterHandlers,
    /// The program has called `_exit`, which runs no handlers.
    Immediate,
}

/// Records the exit, and may end the process instead of returning. For `_exit` it takes no lock and
/// allocates nothing, since a signal handler may be the caller.
pub fn record(code: c_int, exit: Exit) {
    let Some(process) = Process::current().filter(|process| process.is_this_process()) else {
        return;
    };
    let (identity, last_in_line) = (&process.recording.file.identity, process.run.last_in_line);
    let is_root = identity.key == process.run.control.manifest.root;
    let may_finish = match exit {
        Exit::AfterHandlers => last_in_line.after_handlers,
        Exit::Immediate => last_in_line.immediate,
    };
    if !may_finish || !(is_root || identity.is_fork) {
        return write_exit(process, code, false);
    }
    if exit == Exit::AfterHandlers {
        unsafe extern "C" {
            fn fcloseall() -> c_int;
        }
        // SAFETY: in glibc this is the very function with which `exit` would go on. It flushes
        // every stream, and leaves each one usable by the threads that are still running.
        unsafe { fcloseall() };
    }
    threads::block_all_signals();
    wait_if_another_thread_exits(identity.pid);
    let others_have_stopped = threads::stop_others();
    write_exit(process, code, others_have_stopped && identity.is_fork);
    if others_have_stopped && is_root {
        wait_for_recorder(process);
    }
    threads::exit_now(code);
}

/// The first thread to come here decides the exit code, as it would have without us.
fn wait_if_another_thread_exits(pid: u32) {
    static EXITING_PID: AtomicU32 = AtomicU32::new(0);
    if EXITING_PID.swap(pid, Ordering::Relaxed) == pid {
        threads::stop_this_one();
    }
}

/// Stops recording, and publishes the exit to the recorder. With `takes_sample`, it also samples
/// the process's resident memory: a fork child may have copied the most pages just before it ends.
fn write_exit(process: &Process, code: c_int, takes_sample: bool) {
    Process::stop();
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    process.recording.file.set_exit(spool::Exit {
        code: code as u8,
        stamp: process.recording.clock.stamp(),
        peak_rss_bytes: own_peak_rss_bytes(),
        sample: takes_sample.then(|| full_sample("self")).flatten(),
        leaves_children: rustix::process::waitid(WaitId::All, peek).is_ok(),
    });
    process.run.control.wake_recorder();
}

fn wait_for_recorder(process: &Process) {
    let control = &process.run.control;
    let timeout =
        if process.recording.file.identity.pid == 1 { INIT_EXIT_TIMEOUT } else { EXIT_TIMEOUT };
    // The recorder is a fork of this program, so the program's executable cannot be overwritten
    // until the recorder is gone.
    let is_gone = || control.recorder().is_none_or(|recorder| !recorder.is_alive());
    time::wait_until(timeout, || {
        let goes_on_for_others = process.recording.file.is_retired() && !control.is_over();
        goes_on_for_others || control.failure().is_some() || is_gone()
    });
    match control.failure() {
        Some(failure) => report_failure(control, failure),
        None if !control.is_over() && is_gone() && control.is_first_to_report() => {
            say!("the recorder was killed; the job is unharmed, and the trace says what it lacks")
        }
        None => {}
    }
}
