//! Lets a holder scan run whenever torch is about to give up the GIL.
//!
//! The main thread may be waiting for the one that trains, and then it makes no pending call.

use std::ffi::CStr;
use std::sync::OnceLock;

use crate::abi::cpython::Gil;
use crate::abi::torch::names::PYTHON_LIBRARY;
use crate::holders;
use crate::run::Process;
use crate::sys::image;
use crate::sys::symbols::{self, Symbol};

const NAME: &CStr = c"PyEval_SaveThread";

type SaveThread = unsafe extern "C" fn() -> usize;

/// The function that torch called to give up the GIL before we redirected that call.
static REAL: OnceLock<SaveThread> = OnceLock::new();

pub fn install(_: Gil<'_>) {
    if !Process::current().is_some_and(|process| process.recording.file.identity.scans_holders) {
        return;
    }
    let unbound = symbols::global(NAME);
    image::find_map(|library| {
        library.is_named(PYTHON_LIBRARY).then(|| {
            for slot in library.import_slots(NAME) {
                let Some(real) = slot.target().map(Symbol).or(unbound) else { continue };
                // SAFETY: both functions have the signature of `PyEval_SaveThread`, ours is never
                // unloaded, and the GIL keeps other threads from doing the same.
                unsafe {
                    REAL.get_or_init(|| real.function());
                    slot.redirect(save_thread as SaveThread as usize);
                }
            }
        })
    });
}

unsafe extern "C" fn save_thread() -> usize {
    if Process::current().is_some_and(|process| process.recording.file.has_scan_request()) {
        // SAFETY: whoever gives up the GIL has it, and a scan runs no Python code.
        unsafe { Gil::with(holders::scan_if_requested) };
    }
    // SAFETY: torch's own call, passed on to the function that it meant.
    REAL.get().map_or(0, |real| unsafe { real() })
}
