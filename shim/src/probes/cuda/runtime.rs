//! Hooks the CUDA runtime's functions that allocate or free memory, look up the driver's functions,
//! or show what memory is for.

use std::ffi::{c_char, c_int, c_uint, c_void};

use cudarc::runtime::sys::{cudaError, cudaExtent, cudaPitchedPtr};
use memshim_trace::pool::PoolKind::{CudaReserved, Pinned};

use super::accounting::{Call, Memory};
use super::caller::Caller;
use super::driver::FUNCTIONS;
use super::private_pools;
use super::status::Status;
use super::wrappers::hand_out;
use crate::arch::with_caller;
use crate::sys::symbols::c_name;

/// The status for a program that has found our hook by name, when no runtime is loaded.
const NO_RUNTIME: Status = cudaError::cudaErrorInsufficientDriver as Status;

/// Defines a hook under each of the names. In `$body`, `$real` makes the real call. At most five
/// arguments may be passed in registers, since the sixth register takes the caller's address.
///
/// A body runs in an `unsafe` block. It may use a result pointer only after a success, when the
/// runtime has written through it.
macro_rules! hooks {
    ($($names:tt $arguments:tt, |$call:ident, $real:ident| $body:expr;)*) => {
        $(hooks!(@names $names $arguments $call $real $body);)*
    };
    (@names [$($name:ident),*] $arguments:tt $call:ident $real:ident $body:expr) => {
        $(hooks!(@one $name $arguments $call $real $body);)*
    };
    (@one $name:ident ($($argument:ident: $type:ty),*) $call:ident $real:ident $body:expr) => {
        const _: () = {
            with_caller!(#[unsafe(no_mangle)] fn $name($($type),*) to hook);

            unsafe extern "C" fn hook($($argument: $type,)* called_from: usize) -> Status {
                let $call = Call::to_runtime(Caller::at(called_from));
                let Some(real) = $call.caller().runtime(c_name!($name)) else { return NO_RUNTIME };
                // SAFETY: the signature is the one in CUDA's headers, the arguments are the
                // caller's, and the body keeps to the rule above.
                unsafe {
                    let $real = || real.function::<unsafe extern "C" fn($($type),*) -> Status>()($($argument),*);
                    $body
                }
            }
        };
    };
}

hooks! {
    [cudaMalloc](result: *mut usize, size: usize),
        |call, real| call.allocate((Memory::Device, size), real, || (*result, size));
    [cudaMallocManaged](result: *mut usize, size: usize, flags: c_uint),
        |call, real| call.allocate((Memory::Managed, size), real, || (*result, size));
    [cudaMallocPitch](result: *mut usize, pitch: *mut usize, width: usize, rows: usize),
        |call, real| call.allocate((Memory::Device, width.saturating_mul(rows)), real, || (*result, *pitch * rows));
    // The extent is passed on the stack.
    [cudaMalloc3D](result: *mut cudaPitchedPtr, extent: cudaExtent),
        |call, real| {
            let rows = extent.height.saturating_mul(extent.depth);
            let wanted = (Memory::Device, extent.width.saturating_mul(rows));
            call.allocate(wanted, real, || ((*result).ptr.addr(), (*result).pitch * rows))
        };
    [cudaFree](block: usize),
        |call, real| call.free(CudaReserved, block, real);

    [cudaMallocAsync, cudaMallocAsync_ptsz](result: *mut usize, size: usize, stream: usize),
        |call, real| call.allocate((Memory::Pooled, size), real, || (*result, size));
    [cudaMallocFromPoolAsync, cudaMallocFromPoolAsync_ptsz]
        (result: *mut usize, size: usize, pool: usize, stream: usize),
        |call, real| call.allocate((Memory::Pooled, size), real, || (*result, size));
    [cudaFreeAsync, cudaFreeAsync_ptsz](block: usize, stream: usize),
        |call, real| call.free(CudaReserved, block, real);

    [cudaMallocHost](result: *mut usize, size: usize),
        |call, real| call.allocate((Memory::Pinned, size), real, || (*result, size));
    [cudaHostAlloc](result: *mut usize, size: usize, flags: c_uint),
        |call, real| call.allocate((Memory::Pinned, size), real, || (*result, size));
    [cudaHostRegister](block: usize, size: usize, flags: c_uint),
        |call, real| call.allocate((Memory::Registered, size), real, || (block, size));
    [cudaFreeHost, cudaHostUnregister](block: usize),
        |call, real| call.free(Pinned, block, real);

    [cudaSetDevice](device: c_int),
        |call, real| call.set_device(device, real());
    [cudaStreamBeginCapture, cudaStreamBeginCapture_ptsz](stream: usize, mode: c_uint),
        |_call, real| private_pools::capture_begins(real());
    [cudaStreamEndCapture, cudaStreamEndCapture_ptsz](stream: usize, graph: usize),
        |_call, real| private_pools::capture_ends(real());

    // CUDA 11 has no `found`. Its register then holds garbage, which is passed on unread.
    [cudaGetDriverEntryPoint, cudaGetDriverEntryPoint_ptsz]
        (name: *const c_char, result: *mut *mut c_void, flags: u64, found: usize),
        |call, real| hand_out(FUNCTIONS, call, real(), name, result, None);
    [cudaGetDriverEntryPointByVersion, cudaGetDriverEntryPointByVersion_ptsz]
        (name: *const c_char, result: *mut *mut c_void, version: c_uint, flags: u64, found: usize),
        |call, real| hand_out(FUNCTIONS, call, real(), name, result, Some(version));
}
