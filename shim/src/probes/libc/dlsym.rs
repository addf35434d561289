//! Hooks `dlsym`, by which libraries reach the CUDA driver without being linked to it.
//!
//! glibc takes the scope of `RTLD_NEXT` and `RTLD_DEFAULT` from the return address. Called from a
//! function of ours, it would search as if we had asked. So every look-up that is not for one of
//! the driver's functions *jumps* to the real one.

use std::ffi::{CStr, c_char, c_void};

use crate::arch::jump_to_chosen;
use crate::probes::cpython;
use crate::probes::cuda::{self, Caller, DRIVER_FUNCTIONS};
use crate::sys::loader;

jump_to_chosen!(#[unsafe(no_mangle)] pub fn dlsym by choose);

/// Returns the address of the function that `dlsym` is to jump to.
unsafe extern "C" fn choose(handle: *mut c_void, name: *const c_char, called_from: usize) -> usize {
    // Whoever loads Python by `dlopen` then looks up a function, in it or in what needs it.
    cpython::install_if_loaded();
    let is_library = handle != libc::RTLD_NEXT && handle != libc::RTLD_DEFAULT && !name.is_null();
    // SAFETY: the caller of `dlsym` gives a C string.
    let is_ours = is_library
        && cuda::wants_to_wrap(DRIVER_FUNCTIONS, unsafe { CStr::from_ptr(name) }, || {
            Caller::at(called_from)
        });
    if is_ours { look_up_and_wrap as *const () as usize } else { loader::real_dlsym() as usize }
}

unsafe extern "C" fn look_up_and_wrap(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the caller's arguments, of which the name is a C string. With a library's handle,
    // it does not matter who asks.
    unsafe {
        cuda::wrap(DRIVER_FUNCTIONS, CStr::from_ptr(name), None, loader::real_dlsym()(handle, name))
    }
}
