//! State that each thread has a copy of. Every module declares its own with `thread_state!`.
//!
//! Rust's `thread_local!` in a shared library goes through `__tls_get_addr`, which can call
//! malloc. This storage lies at a fixed offset from the thread pointer instead. It comes out of
//! every thread's stack, so keep it small.

use std::cell::Cell;
use std::sync::atomic::{Ordering, compiler_fence};

/// Defines `fn $name()`, which gives the calling thread's `$type`. A new thread's is all zeros.
///
/// The type must be made of `Cell`s, so that it is not `Sync` and the reference cannot leave its
/// thread.
macro_rules! thread_state {
    ($(#[$attribute:meta])* $visibility:vis fn $name:ident() -> &$type:ty = $symbol:literal) => {
        $crate::arch::thread_local_block!(fn thread_state_address() -> *const $type = $symbol);

        $(#[$attribute])*
        #[inline(always)]
        $visibility fn $name() -> &'static $type {
            const _: fn() = <$type as $crate::sys::thread_state::NotSync<_>>::check;
            const _: fn() -> $type = bytemuck::Zeroable::zeroed;
            // SAFETY: the block has the size and the alignment of the type, and starts as zeros,
            // which the line above shows to be a value of it.
            unsafe { &*thread_state_address() }
        }
    };
}
pub(crate) use thread_state;

/// A type that is `Sync` has this trait twice, so naming `check` for it does not compile.
pub trait NotSync<Which> {
    fn check() {}
}
impl<T> NotSync<()> for T {}
impl<T: Sync> NotSync<bool> for T {}

/// A per-thread flag that is set for the length of a scope.
#[derive(bytemuck::Zeroable)]
pub struct Flag(Cell<bool>);

impl Flag {
    #[inline(always)]
    pub fn is_set(&self) -> bool {
        self.0.get()
    }

    /// Sets the flag until the guard is dropped, which a C++ exception does too.
    #[inline(always)]
    pub fn raise(&self) -> Raised<'_> {
        let before = self.0.replace(true);
        // A signal handler must see the flag before it can see what the flag guards.
        compiler_fence(Ordering::SeqCst);
        Raised { flag: self, before }
    }
}

pub struct Raised<'a> {
    flag: &'a Flag,
    before: bool,
}

impl Drop for Raised<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        compiler_fence(Ordering::SeqCst);
        self.flag.0.set(self.before);
    }
}
