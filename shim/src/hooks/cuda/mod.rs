//! CUDA: the hooks on the `runtime` and on the `driver`, and the `books` that they share.
//!
//! The shim never initialises CUDA, creates a context or takes device memory. It asks CUDA things
//! only after the job's own call has shown that the thread has a context.

mod books;
mod caller;
mod driver;
mod failures;
mod private_pools;
mod runtime;
mod thread;
mod wrappers;

use std::ffi::c_uint;
use std::sync::atomic::{AtomicBool, Ordering};

pub use books::{State, torch_succeeded};
pub use caller::Caller;
use cudarc::driver::sys::CUresult;
use cudarc::runtime::sys::cudaError;
pub use failures::{torch_gave_up, torch_throws};
pub use private_pools::follow_private_pools;
pub use thread::CudaThread;
pub use wrappers::{wants_to_wrap, wrap};

/// A `cudaError_t` or a `CUresult`. Not cudarc's enums, which newer codes would fall outside of.
type Status = c_uint;

const SUCCESS: Status = cudaError::cudaSuccess as Status;
const OUT_OF_MEMORY: Status = cudaError::cudaErrorMemoryAllocation as Status;
const _: () = assert!(SUCCESS == CUresult::CUDA_SUCCESS as Status);
const _: () = assert!(OUT_OF_MEMORY == CUresult::CUDA_ERROR_OUT_OF_MEMORY as Status);

static DRIVER_CALLS: AtomicBool = AtomicBool::new(false);

/// From now on, record what any library asks of the driver, and not only torch's allocator.
pub fn record_driver_calls() {
    DRIVER_CALLS.store(true, Ordering::Relaxed);
}

fn records_driver_calls() -> bool {
    DRIVER_CALLS.load(Ordering::Relaxed)
}

/// Defines a function that jumps to `$target` with the return address as one more argument.
/// `$register` is the first argument register that the function's own arguments leave free.
macro_rules! with_caller {
    ($(#[$attribute:meta])* $visibility:vis fn $name:ident $(<$slot:ident>)? in $register:literal to $target:path) => {
        // SAFETY: the stack and the arguments stay as they are, so the target returns straight
        // to the caller.
        #[unsafe(naked)]
        $(#[$attribute])*
        $visibility unsafe extern "C" fn $name $(<const $slot: usize>)? () {
            std::arch::naked_asm!(concat!("mov ", $register, ", [rsp]"), "jmp {}", sym $target)
        }
    };
}
pub(super) use with_caller;
