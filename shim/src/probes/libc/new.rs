//! Hooks C++'s `operator new` and `operator delete`.
//!
//! Those of the C++ library call malloc, but those of jemalloc and tcmalloc do not. Where the
//! program has a global definition we pass the call on, and record the block unless our malloc has.
//! Where it has none (Python loads the C++ library later, and locally), we implement the standard
//! `new` on top of malloc, and call the library's only after a failure, so that it throws.

use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicU8, Ordering};

use super::malloc;
use crate::record::heap;
use crate::sys::symbols::{self, Lazy, Symbol, c_name};
use crate::sys::{heap_calls, image};

const UNDECIDED: u8 = 0;
const PASS_ON: u8 = 1;
const OVER_MALLOC: u8 = 2;

/// Who provides `new`. It is decided once, so that a block is always deleted by whoever made it.
static PROVIDER: AtomicU8 = AtomicU8::new(UNDECIDED);

/// Decides who provides `new`. Call it early: a library that the job loads later does not change
/// who provides `new`.
#[cold]
pub fn choose_provider() -> u8 {
    let elsewhere = symbols::other(c"_Znwm").is_some();
    let choice = if elsewhere { PASS_ON } else { OVER_MALLOC };
    PROVIDER
        .compare_exchange(UNDECIDED, choice, Ordering::Relaxed, Ordering::Relaxed)
        .err()
        .unwrap_or(choice)
}

#[inline(always)]
fn is_over_malloc() -> bool {
    PROVIDER.load(Ordering::Relaxed) == OVER_MALLOC
}

#[inline(always)]
fn passes_on() -> bool {
    match PROVIDER.load(Ordering::Relaxed) {
        OVER_MALLOC => false,
        PASS_ON => true,
        _ => choose_provider() == PASS_ON,
    }
}

#[inline(always)]
fn real(cache: &Lazy, name: &CStr) -> Option<Symbol> {
    // When we provide `new`, only the C++ library's own version may stand in for it, because our
    // `delete` calls `free`.
    let in_standard_library = || {
        let found =
            image::find_map(|library| library.definition(name).filter(|_| library.is_named("c++")));
        found.map(|addresses| Symbol(addresses.start)).filter(|_| is_over_malloc())
    };
    cache.get(|| in_standard_library().or_else(|| symbols::other(name)))
}

#[inline(always)]
fn over_malloc(size: usize, align: Option<usize>) -> *mut c_void {
    // SAFETY: both functions take any size, and C++ gives only powers of two as alignments.
    malloc::allocate(size, align.unwrap_or(1), |next| unsafe {
        match align {
            Some(align) => (next.memalign)(align, size.max(1)),
            None => (next.malloc)(size.max(1)),
        }
    })
}

fn pass_on_new(size: usize, real: impl FnOnce() -> *mut c_void) -> *mut c_void {
    let thread = heap_calls::state();
    thread.last_allocated.set(0);
    let block = {
        let _inside = thread.in_allocator.raise();
        real()
    };
    if !block.is_null() && thread.last_allocated.get() != block.addr() {
        heap::allocated(block.addr(), size);
    }
    block
}

fn pass_on_delete(block: *mut c_void, real: impl FnOnce()) {
    let deleting = &heap_calls::state().deleting;
    // One form of `delete` often calls another, and that one `free`.
    let outer = deleting.replace(block.addr());
    if !block.is_null() && outer != block.addr() {
        heap::released(block.addr());
    }
    real();
    deleting.set(outer);
}

/// Defines the hooks on `new`. Every argument after the size is one word: an alignment, a size or a
/// reference to `std::nothrow`.
macro_rules! new {
    ($($name:ident($size:ident $(, $more:ident)*) aligned to $align:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name($size: usize $(, $more: usize)*) -> *mut c_void {
            #[inline(never)]
            fn otherwise($size: usize $(, $more: usize)*) -> *mut c_void {
                static REAL: Lazy = Lazy::new();
                if !passes_on() {
                    let block = over_malloc($size, $align);
                    if !block.is_null() {
                        return block;
                    }
                }
                let Some(real) = real(&REAL, c_name!($name)) else { return over_malloc($size, $align) };
                // SAFETY: the mangled name fixes the signature, and the arguments are the caller's.
                pass_on_new($size, || unsafe {
                    real.function::<unsafe extern "C-unwind" fn(usize $(, $more: usize)*) -> *mut c_void>()($size $(, $more)*)
                })
            }

            let block = if is_over_malloc() { over_malloc($size, $align) } else { std::ptr::null_mut() };
            if block.is_null() { otherwise($size $(, $more)*) } else { block }
        }
    )*};
}

macro_rules! delete {
    ($($name:ident($($more:ident),*);)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(block: *mut c_void $(, $more: usize)*) {
            #[inline(never)]
            unsafe extern "C" fn otherwise(block: *mut c_void $(, $more: usize)*) {
                static REAL: Lazy = Lazy::new();
                let real = if passes_on() { real(&REAL, c_name!($name)) } else { None };
                // SAFETY: the mangled name fixes the signature, and the arguments are the caller's.
                // With no other provider, the block came from malloc.
                unsafe {
                    match real {
                        Some(real) => pass_on_delete(block, || {
                            real.function::<unsafe extern "C" fn(*mut c_void $(, $more: usize)*)>()(block $(, $more)*)
                        }),
                        None => malloc::release(block),
                    }
                }
            }

            // SAFETY: the arguments are the caller's, and the block came from malloc if we provide
            // `new`.
            unsafe { if is_over_malloc() { malloc::release(block) } else { otherwise(block $(, $more)*) } }
        }
    )*};
}

new! {
    _Znwm(size) aligned to None;
    _Znam(size) aligned to None;
    _ZnwmRKSt9nothrow_t(size, nothrow) aligned to None;
    _ZnamRKSt9nothrow_t(size, nothrow) aligned to None;
    _ZnwmSt11align_val_t(size, align) aligned to Some(align);
    _ZnamSt11align_val_t(size, align) aligned to Some(align);
    _ZnwmSt11align_val_tRKSt9nothrow_t(size, align, nothrow) aligned to Some(align);
    _ZnamSt11align_val_tRKSt9nothrow_t(size, align, nothrow) aligned to Some(align);
}

delete! {
    _ZdlPv();
    _ZdaPv();
    _ZdlPvm(size);
    _ZdaPvm(size);
    _ZdlPvRKSt9nothrow_t(nothrow);
    _ZdaPvRKSt9nothrow_t(nothrow);
    _ZdlPvSt11align_val_t(align);
    _ZdaPvSt11align_val_t(align);
    _ZdlPvmSt11align_val_t(size, align);
    _ZdaPvmSt11align_val_t(size, align);
    _ZdlPvSt11align_val_tRKSt9nothrow_t(align, nothrow);
    _ZdaPvSt11align_val_tRKSt9nothrow_t(align, nothrow);
}
