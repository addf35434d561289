//! Prints the shim's messages, each as one `memshim:` line on stderr.

use std::fmt;
use std::io::{Cursor, Write};
use std::mem::MaybeUninit;
use std::ptr::null_mut;

macro_rules! say {
    ($($text:tt)*) => { $crate::sys::say::line(format_args!($($text)*)) };
}
pub(crate) use say;

/// Prints one line. It takes no lock and allocates nothing, so a hook may call it.
pub fn line(text: fmt::Arguments<'_>) {
    let _errno = crate::sys::errno::Keep::new();
    let mut line = Cursor::new([0; 1024]);
    _ = writeln!(line, "memshim: {text}");
    let Some(line) = line.get_ref().get(..line.position() as usize) else { return };

    let blocked = BlockedSignals::all();
    // SAFETY: `line` is valid for its length. A closed descriptor only makes the call fail.
    let written = unsafe { libc::syscall(libc::SYS_write, 2, line.as_ptr(), line.len()) };
    if written < 0 {
        // A closed pipe or a file at its size limit must not kill the job on our account.
        match std::io::Error::last_os_error().raw_os_error() {
            Some(libc::EPIPE) => blocked.discard(libc::SIGPIPE),
            Some(libc::EFBIG) => blocked.discard(libc::SIGXFSZ),
            _ => {}
        }
    }
}

/// A guard that blocks this thread's signals until it is dropped.
pub struct BlockedSignals(libc::sigset_t);

impl BlockedSignals {
    pub fn all() -> Self {
        let (mut all, mut before) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
        // SAFETY: both pointers are valid, and all zeros is a valid signal set.
        unsafe {
            libc::sigfillset(all.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), before.as_mut_ptr());
            Self(before.assume_init())
        }
    }

    fn discard(&self, signal: libc::c_int) {
        let (set, now) = (1u64 << (signal - 1), libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: the kernel reads an 8-byte signal set and a timespec, and both are valid.
        unsafe { libc::syscall(libc::SYS_rt_sigtimedwait, &set, 0usize, &now, 8usize) };
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        // SAFETY: the set is the one that `all` got from libc.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, null_mut()) };
    }
}
