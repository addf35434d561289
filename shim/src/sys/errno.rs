//! Keeps the job's `errno` across our own calls into libc.

/// Puts `errno` back as it was when dropped.
pub struct Keep(libc::c_int);

impl Keep {
    pub fn new() -> Self {
        // SAFETY: libc returns the address of this thread's `errno`, valid while the thread lives.
        Self(unsafe { *libc::__errno_location() })
    }
}

impl Drop for Keep {
    fn drop(&mut self) {
        set(self.0);
    }
}

pub fn set(value: libc::c_int) {
    // SAFETY: libc returns the address of this thread's `errno`, valid while the thread lives.
    unsafe { *libc::__errno_location() = value }
}
