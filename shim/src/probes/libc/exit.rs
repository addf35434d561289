//! Hooks the two ways out of a process that libc lets us see: `exit`, and `_exit`, which runs no
//! handlers.
//!
//! Our handler for `exit` may end the process by itself, so it has to run after all others.
//! Handlers run in reverse order of registration, and a library's constructor can register one
//! before ours has run. That is why the functions that register them are hooked too.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering};

use crate::run::exit::{self, Exit};
use crate::sys::next::{self, ExitHandler};

pub fn register_exit_handler() {
    extern "C" fn handler(code: c_int, _: *mut c_void) {
        exit::record(code, Exit::AfterHandlers);
    }

    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    if let Some(next) = next::functions().filter(|_| !IS_REGISTERED.load(Ordering::Relaxed))
        && !IS_REGISTERED.swap(true, Ordering::Relaxed)
    {
        // SAFETY: the handler stays loaded for good, and does not use its argument.
        unsafe { (next.on_exit)(handler, std::ptr::null_mut()) };
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn on_exit(handler: ExitHandler, argument: *mut c_void) -> c_int {
    register_exit_handler();
    // SAFETY: the caller's arguments, passed on unchanged.
    next::functions().map_or(-1, |next| unsafe { (next.on_exit)(handler, argument) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn __cxa_atexit(
    handler: *mut c_void,
    argument: *mut c_void,
    library: *mut c_void,
) -> c_int {
    register_exit_handler();
    // SAFETY: the caller's arguments, passed on unchanged.
    next::functions().map_or(-1, |next| unsafe { (next.__cxa_atexit)(handler, argument, library) })
}

/// Forked DataLoader workers end this way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn _exit(code: c_int) -> ! {
    exit::record(code, Exit::Immediate);
    match next::functions_if_known() {
        // SAFETY: ending the process has no preconditions.
        Some(next) => unsafe { (next._exit)(code) },
        None => crate::sys::threads::exit_now(code),
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn _Exit(code: c_int) -> ! {
    // SAFETY: `_Exit` is another name for `_exit`.
    unsafe { _exit(code) }
}
