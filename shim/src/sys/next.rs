//! The libc functions that the job would have called without us.
//!
//! They are looked up behind this library and not in glibc by name, so that an allocator that is
//! preloaded after us (jemalloc, tcmalloc) still does the work.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use libc::pid_t;

use crate::sys::symbols;

pub type ExitHandler = extern "C" fn(c_int, *mut c_void);

macro_rules! functions {
    ($($name:ident: $type:ty,)*) => {
        pub struct Functions {
            $(pub $name: $type,)*
        }

        fn look_up() -> Option<Functions> {
            Some(Functions {
                // SAFETY: each type is the function's declaration in libc's headers.
                $($name: unsafe { symbols::other(symbols::c_name!($name))?.function() },)*
            })
        }
    };
}

functions! {
    malloc: unsafe extern "C" fn(usize) -> *mut c_void,
    calloc: unsafe extern "C" fn(usize, usize) -> *mut c_void,
    realloc: unsafe extern "C" fn(*mut c_void, usize) -> *mut c_void,
    free: unsafe extern "C" fn(*mut c_void),
    posix_memalign: unsafe extern "C" fn(*mut *mut c_void, usize, usize) -> c_int,
    aligned_alloc: unsafe extern "C" fn(usize, usize) -> *mut c_void,
    memalign: unsafe extern "C" fn(usize, usize) -> *mut c_void,
    valloc: unsafe extern "C" fn(usize) -> *mut c_void,
    pvalloc: unsafe extern "C" fn(usize) -> *mut c_void,
    mmap: unsafe extern "C" fn(*mut c_void, usize, c_int, c_int, c_int, libc::off_t) -> *mut c_void,
    munmap: unsafe extern "C" fn(*mut c_void, usize) -> c_int,
    mremap: unsafe extern "C" fn(*mut c_void, usize, usize, c_int, ...) -> *mut c_void,
    _exit: unsafe extern "C" fn(c_int) -> !,
    on_exit: unsafe extern "C" fn(ExitHandler, *mut c_void) -> c_int,
    __cxa_atexit: unsafe extern "C" fn(*mut c_void, *mut c_void, *mut c_void) -> c_int,
    waitpid: unsafe extern "C-unwind" fn(pid_t, *mut c_int, c_int) -> pid_t,
    wait4: unsafe extern "C-unwind" fn(pid_t, *mut c_int, c_int, *mut libc::rusage) -> pid_t,
    waitid: unsafe extern "C-unwind" fn(libc::idtype_t, libc::id_t, *mut libc::siginfo_t, c_int) -> c_int,
}

static FUNCTIONS: OnceLock<Functions> = OnceLock::new();

/// Returns the real functions, or `None` while they are being looked up. Another preload's
/// `dl_iterate_phdr` may allocate during the look-up, and the arena then serves that request.
#[inline(always)]
pub fn functions() -> Option<&'static Functions> {
    FUNCTIONS.get().or_else(first_call)
}

/// Returns the real functions only if they have been looked up already. It is for callers that may
/// be inside another allocator, which the look-up might re-enter.
#[inline]
pub fn functions_if_known() -> Option<&'static Functions> {
    FUNCTIONS.get()
}

#[cold]
fn first_call() -> Option<&'static Functions> {
    static BEGUN: AtomicBool = AtomicBool::new(false);
    if !BEGUN.swap(true, Ordering::Relaxed) {
        _ = FUNCTIONS.set(look_up()?);
    }
    FUNCTIONS.get()
}
