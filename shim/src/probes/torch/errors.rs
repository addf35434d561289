//! Hooks the constructor of `c10::Error`, through which torch's exceptions pass.
//!
//! Some ways to run out of GPU memory reach no other hook: no room for a context, a failure inside
//! cuBLAS or NCCL, and `throw_on_cudamalloc_oom`. Only the exception's message reveals them.

use crate::abi::torch::names::{mangled, real};
use crate::abi::torch::types::{CxxString, SourceLocation};
use crate::probes::cuda;

macro_rules! constructors {
    ($($hook:ident),*) => {$(
        #[unsafe(export_name = mangled!($hook))]
        pub unsafe extern "C-unwind" fn $hook(error: usize, location: SourceLocation, message: *const CxxString) {
            type Real = unsafe extern "C-unwind" fn(usize, SourceLocation, *const CxxString);
            let Some(real) = real!($hook) else { return };
            // SAFETY: the mangled name fixes the signature, and the arguments are the caller's.
            unsafe {
                cuda::torch_throws(CxxString::text(message));
                real.function::<Real>()(error, location, message)
            }
        }
    )*};
}

constructors!(error_whole, error_base, error_old_whole, error_old_base);
