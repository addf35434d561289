//! Finds out what keeps blocks alive, by a search of Python's objects.
//!
//! The recorder asks for a look when something grows, and says how long it may take. The look
//! happens where Python could switch threads anyway. It runs no Python code and keeps no reference.

mod cycles;
mod graphs;
mod paths;
mod search;

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use memshim_trace::event::{Event, Note};
use memshim_trace::holder::Reach;

use crate::context::python::objects::Objects;
use crate::context::python::{Python, collector};
use crate::recording::{self, Process};

/// Call it where the thread has a Python stack. Python then calls back on its main thread.
#[inline(always)]
pub fn notice_wish(process: &Process) {
    if process.file.has_wish() && process.run.looks_for_holders {
        ask_python(process);
    }
}

#[cold]
fn ask_python(process: &Process) {
    extern "C" fn pending(_: usize) -> c_int {
        if let Some(process) = Process::current() {
            // SAFETY: Python makes pending calls with the GIL.
            if let Some(objects) = unsafe { Objects::get() } {
                look(process, objects);
            }
            process.look_is_pending.store(false, Relaxed);
        }
        0
    }

    if let Some(python) = Python::get().filter(|_| !process.look_is_pending.swap(true, Relaxed)) {
        let _errno = crate::errno::Keep::new();
        // SAFETY: any thread may call it, with or without the GIL.
        let is_queued = unsafe { (python.api.Py_AddPendingCall)(pending, 0) } == 0;
        process.look_is_pending.store(is_queued, Relaxed);
    }
}

/// Call it as Python calls an operator. The main thread may be waiting for this one, and then it
/// makes no pending call.
#[inline(always)]
pub fn look_from_operator() {
    #[cold]
    fn with_gil(process: &'static Process, python: &Python) {
        if rustix::thread::gettid() != rustix::process::getpid() {
            // SAFETY: the thread has a Python state, and torch holds no lock yet. Taking the GIL
            // ends a daemon thread during the teardown, as it would a moment later anyway.
            unsafe {
                let before = (python.api.PyGILState_Ensure)();
                if let Some(objects) = Objects::get() {
                    look(process, objects);
                }
                (python.api.PyGILState_Release)(before);
            }
        }
    }

    let wishing = Process::current()
        .filter(|process| process.file.has_wish() && process.run.looks_for_holders);
    if let Some((process, python)) = wishing.zip(Python::get()) {
        with_gil(process, python);
    }
}

fn look(process: &'static Process, objects: Objects) -> Option<()> {
    // A finalizer can get us here in the middle of a collection.
    (!collector::is_running()).then_some(())?;
    let ((reach, limit_ns), began) = (process.file.take_wish()?, Instant::now());
    let _errno = crate::errno::Keep::new();
    // A quarter of the time is kept for telling what was found.
    let deadline = began + Duration::from_nanos(limit_ns / 4 * 3);
    objects.without_gc(|| search::run(process, objects, reach, deadline));
    let took_ns = began.elapsed().as_nanos() as u64;
    recording::record(None, Event::Note(Note::LookEnds { is_far: reach == Reach::Far, took_ns }));
    process.run.control.wake_recorder();
    Some(())
}
