//! The constructor of `c10::Error`, which every exception of torch passes.
//!
//! Some ways to run out of GPU memory reach no other hook: no room for a context, a failure inside
//! cuBLAS or NCCL, and `throw_on_cudamalloc_oom`. Only the exception's message tells of them.

use std::ffi::{CStr, c_char};

use super::cuda;
use crate::symbols::{self, Lazy, c_name};

/// `c10::SourceLocation`.
#[repr(C)]
pub struct SourceLocation {
    function: usize,
    file: usize,
    line: u32,
}

macro_rules! constructors {
    ($($hook:ident = $name:literal,)*) => {$(
        /// `message` is a `std::string`, which in both ABIs begins with a pointer to its text.
        #[unsafe(export_name = $name)]
        pub unsafe extern "C-unwind" fn $hook(
            error: usize,
            location: SourceLocation,
            message: *const *const c_char,
        ) {
            type Real = unsafe extern "C-unwind" fn(usize, SourceLocation, *const *const c_char);
            static REAL: Lazy = Lazy::new();
            let Some(real) = REAL.get(|| symbols::other(c_name!($name))) else { return };
            // SAFETY: the mangled name fixes the signature, and the arguments are the caller's. A
            // string's text ends with a zero.
            unsafe {
                cuda::torch_throws(CStr::from_ptr(*message).to_bytes());
                real.function::<Real>()(error, location, message)
            }
        }
    )*};
}

// A constructor has one name for whole objects and one for base classes, in each ABI.
constructors! {
    whole = "_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE",
    base = "_ZN3c105ErrorC2ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE",
    old_whole = "_ZN3c105ErrorC1ENS_14SourceLocationESs",
    old_base = "_ZN3c105ErrorC2ENS_14SourceLocationESs",
}
