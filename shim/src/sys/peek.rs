//! Reads memory that belongs to Python, torch or the loader.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::arch::UNMAPPABLE;

/// Reads a `T` at `address + offset`.
///
/// # Safety
/// A valid, aligned `T` lies at that address.
#[inline(always)]
pub unsafe fn read<T>(address: usize, offset: usize) -> T {
    // SAFETY: the caller has promised that a valid `T` lies there.
    unsafe { ((address + offset) as *const T).read() }
}

/// Whether the word at `address` can be read. The kernel does the reading, so no signal is raised.
/// Under an emulator that skips that read, nothing counts as readable.
pub fn is_readable(address: usize) -> bool {
    static PROBING_WORKS: AtomicBool = AtomicBool::new(false);
    let error_for = |address: usize| {
        // SAFETY: the kernel copies the set in before it refuses the invalid action.
        unsafe { libc::syscall(libc::SYS_rt_sigprocmask, !0, address, 0usize, 8usize) };
        std::io::Error::last_os_error().raw_os_error()
    };
    let _errno = crate::sys::errno::Keep::new();
    if !PROBING_WORKS.load(Relaxed) {
        PROBING_WORKS.store(error_for(UNMAPPABLE) == Some(libc::EFAULT), Relaxed);
    }
    PROBING_WORKS.load(Relaxed) && address != 0 && error_for(address) == Some(libc::EINVAL)
}

/// Returns the word at `address + offset`, or `None` if that is misaligned or not mapped.
pub fn try_word(address: usize, offset: usize) -> Option<usize> {
    let address = address.checked_add(offset).filter(|address| address.is_multiple_of(8))?;
    // SAFETY: the word is mapped and aligned, and any bits are a valid number.
    is_readable(address).then(|| unsafe { read(address, 0) })
}
