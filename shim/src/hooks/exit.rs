//! `_exit`, which runs no handlers. Forked DataLoader workers end this way.

use std::ffi::c_int;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn _exit(code: c_int) -> ! {
    crate::run::on_exit(code);
    loop {
        // SAFETY: ending the process has no preconditions.
        unsafe {
            match crate::next::functions_if_known() {
                Some(next) => (next._exit)(code),
                None => libc::syscall(libc::SYS_exit_group, code),
            }
        };
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn _Exit(code: c_int) -> ! {
    // SAFETY: the two are one function.
    unsafe { _exit(code) }
}
