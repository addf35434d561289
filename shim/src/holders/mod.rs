//! Finds out what keeps blocks alive, by a search of Python's objects.
//!
//! The recorder asks for a search when something grows, and says how long it may take.
//!
//! # Where a search may run
//! Only on a thread that has the GIL already, at a point where Python lets other threads run:
//!
//! - in a pending call, which the interpreter makes between two instructions of the main thread;
//! - just before torch gives up the GIL to run an operator, on any thread.
//!
//! At either point another thread could call `gc.collect()`, so every object is in a state that
//! the collector can read. The search never takes the GIL or any other lock of the job's, so it
//! does not matter which locks the thread holds.
//!
//! # Why nothing is freed under it
//! - Python's objects and frames change only under the GIL. The search keeps the GIL throughout:
//!   it runs no Python code, gives up no reference, and has the collector turned off.
//! - torch's objects are *not* guarded by the GIL. `backward()` or an operator on another thread
//!   can free a node, a saved tensor or a storage at any moment. The search therefore never loads
//!   from one, and passes none to torch. It has the kernel copy their bytes, which cannot fault.

mod cycles;
mod graphs;
mod paths;
mod search;

use std::ffi::{CStr, c_int};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use memshim_trace::event::{Event, Note};
use memshim_trace::holder::ScanScope;

use crate::context::python::objects::Objects;
use crate::context::python::{Python, collector};
use crate::image;
use crate::recording::{self, Process};
use crate::symbols::{self, Symbol};

/// Whether the recorder wants a search that Python has not been asked for yet.
#[inline(always)]
pub fn needs_pending_call(process: &Process) -> bool {
    process.file.has_scan_request() && !process.look_is_pending.load(Relaxed)
}

/// Call it where the thread has a Python stack. Python then calls back on its main thread.
#[inline(always)]
pub fn notice_wish(process: &Process) {
    if needs_pending_call(process) {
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

/// What `libtorch_python` called to give up the GIL before we stood in front of it.
static SAVE_THREAD: OnceLock<SaveThread> = OnceLock::new();

type SaveThread = unsafe extern "C" fn() -> usize;

/// Lets a search run whenever torch is about to give up the GIL. The main thread may be waiting for
/// the one that trains, and then it makes no pending call. Call it once, with the GIL.
pub fn scan_before_operators() {
    const NAME: &CStr = c"PyEval_SaveThread";

    unsafe extern "C" fn save_thread() -> usize {
        if let Some(process) = Process::current().filter(|process| process.file.has_scan_request())
            // SAFETY: whoever gives up the GIL has it.
            && let Some(objects) = unsafe { Objects::get() }
        {
            look(process, objects);
        }
        // SAFETY: torch's own call, passed on to the function that it meant.
        SAVE_THREAD.get().map_or(0, |real| unsafe { real() })
    }

    if !Process::current().is_some_and(|process| process.file.identity.scans_holders) {
        return;
    }
    let unbound = symbols::global(NAME);
    image::find_map(|library| {
        library.is_named("libtorch_python").then(|| {
            for slot in library.import_slots(NAME) {
                let Some(real) = slot.target().map(Symbol).or(unbound) else { continue };
                // SAFETY: both functions have the signature of `PyEval_SaveThread`, ours is never
                // unloaded, and the GIL keeps other threads from doing the same.
                unsafe {
                    SAVE_THREAD.get_or_init(|| real.function());
                    slot.redirect(save_thread as SaveThread as usize);
                }
            }
        })
    });
}

#[cold]
fn look(process: &'static Process, objects: Objects) -> Option<()> {
    // A finalizer can get us here in the middle of a collection.
    (!collector::is_running()).then_some(())?;
    let ((reach, limit_ns), began) = (process.file.take_scan_request()?, Instant::now());
    let _errno = crate::errno::Keep::new();
    // A quarter of the time is kept for telling what was found.
    let deadline = began + Duration::from_nanos(limit_ns / 4 * 3);
    objects.without_gc(|| search::run(process, objects, reach, deadline));
    let took_ns = began.elapsed().as_nanos() as u64;
    recording::record(
        None,
        Event::Note(Note::HolderScanEnds { is_far: reach == ScanScope::Far, took_ns }),
    );
    process.publish_table_bytes();
    process.run.control.wake_recorder();
    Some(())
}
