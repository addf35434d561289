//! Hooks the CUDA driver's functions that allocate or free memory, or that look up other functions.

use std::ffi::{c_char, c_int, c_uint, c_void};

use cudarc::driver::sys::{CUmemLocationType, CUresult};
use memshim_trace::pool::Pool;
use memshim_trace::pool::PoolKind::{CudaReserved, Pinned};

use super::accounting::{Call, Memory};
use super::caller::Caller;
use super::devices::current_device;
use super::status::Status;
use super::wrappers::{Function, hand_out};
use crate::arch::with_caller;
use crate::sys::symbols::c_name;

/// The status for a program that has found our hook by name, when no driver is loaded.
const NO_DRIVER: Status = CUresult::CUDA_ERROR_STUB_LIBRARY as Status;

/// The start of a `CUmemAllocationProp`. We do not use cudarc's, whose enums lack the newer values.
#[repr(C)]
struct Properties {
    kind: c_uint,
    handle_kinds: c_uint,
    location_kind: c_uint,
    location: c_int,
}

impl Properties {
    fn pool(&self) -> Pool {
        const DEVICE: c_uint = CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as c_uint;
        /// The host, one of its NUMA nodes, or the nearest of those.
        const HOST: std::ops::RangeInclusive<c_uint> = 2..=4;
        match self.location_kind {
            DEVICE => Pool { kind: CudaReserved, device: u8::try_from(self.location).ok() },
            kind if HOST.contains(&kind) => Pool::host(Pinned),
            // Newer kinds name a part of a device, such as a locality domain.
            _ => Pool { kind: CudaReserved, device: current_device() },
        }
    }
}

/// Defines each function's export, its wrappers and its entry in `FUNCTIONS`. An entry reads:
/// the exported name, the name that `cuGetProcAddress` takes, and the versions that then mean this
/// signature. Bodies follow the same rule as the runtime's.
macro_rules! hooks {
    ($($name:ident is $base:literal $versions:expr, ($($argument:ident: $type:ty),*),
        |$call:ident, $real:ident| $body:expr;)*) => {
        pub static FUNCTIONS: &[&Function] = &[$({
            static FUNCTION: Function = Function::new(c_name!($name), $base, $versions, [
                $name, wrapper::<1>, wrapper::<2>, wrapper::<3>, wrapper::<4>,
            ]);
            with_caller!(#[unsafe(no_mangle)] fn $name($($type),*) to hook::<0>);
            with_caller!(fn wrapper<SLOT>($($type),*) to hook::<SLOT>);

            unsafe extern "C" fn hook<const SLOT: usize>($($argument: $type,)* called_from: usize) -> Status {
                let $call = Call::to_driver(Caller::at(called_from));
                let Some(real) = FUNCTION.real(SLOT) else { return NO_DRIVER };
                // SAFETY: the signature is the one in CUDA's headers, the arguments are the
                // caller's, and the body uses a result pointer only after a success.
                unsafe {
                    let $real = || real.function::<unsafe extern "C" fn($($type),*) -> Status>()($($argument),*);
                    $body
                }
            }
            &FUNCTION
        }),*];
    };
}

/// The CUDA versions whose signatures we know. Sizes have had 64 bits since 3.2, and a version
/// after 13 may change any signature.
const ALL: std::ops::Range<c_uint> = 3020..14_000;

hooks! {
    cuMemAlloc_v2 is c"cuMemAlloc" ALL, (result: *mut usize, size: usize),
        |call, real| call.allocate((Memory::Device, size), real, || (*result, size));
    cuMemAllocManaged is c"cuMemAllocManaged" ALL, (result: *mut usize, size: usize, flags: c_uint),
        |call, real| call.allocate((Memory::Managed, size), real, || (*result, size));
    cuMemAllocPitch_v2 is c"cuMemAllocPitch" ALL,
        (result: *mut usize, pitch: *mut usize, width: usize, rows: usize, element: c_uint),
        |call, real| call.allocate((Memory::Device, width.saturating_mul(rows)), real, || (*result, *pitch * rows));
    cuMemFree_v2 is c"cuMemFree" ALL, (block: usize),
        |call, real| call.free(CudaReserved, block, real);

    // `cuGetProcAddress` also gives the per-thread-stream variants under the plain names, so the
    // `_ptsz` entries need no base name.
    cuMemAllocAsync is c"cuMemAllocAsync" ALL, (result: *mut usize, size: usize, stream: usize),
        |call, real| call.allocate((Memory::Pooled, size), real, || (*result, size));
    cuMemAllocAsync_ptsz is c"" ALL, (result: *mut usize, size: usize, stream: usize),
        |call, real| call.allocate((Memory::Pooled, size), real, || (*result, size));
    cuMemAllocFromPoolAsync is c"cuMemAllocFromPoolAsync" ALL,
        (result: *mut usize, size: usize, pool: usize, stream: usize),
        |call, real| call.allocate((Memory::Pooled, size), real, || (*result, size));
    cuMemAllocFromPoolAsync_ptsz is c"" ALL, (result: *mut usize, size: usize, pool: usize, stream: usize),
        |call, real| call.allocate((Memory::Pooled, size), real, || (*result, size));
    cuMemFreeAsync is c"cuMemFreeAsync" ALL, (block: usize, stream: usize),
        |call, real| call.free(CudaReserved, block, real);
    cuMemFreeAsync_ptsz is c"" ALL, (block: usize, stream: usize),
        |call, real| call.free(CudaReserved, block, real);

    cuMemAllocHost_v2 is c"cuMemAllocHost" ALL, (result: *mut usize, size: usize),
        |call, real| call.allocate((Memory::Pinned, size), real, || (*result, size));
    cuMemHostAlloc is c"cuMemHostAlloc" 0..ALL.end, (result: *mut usize, size: usize, flags: c_uint),
        |call, real| call.allocate((Memory::Pinned, size), real, || (*result, size));
    cuMemHostRegister_v2 is c"cuMemHostRegister" ALL, (block: usize, size: usize, flags: c_uint),
        |call, real| call.allocate((Memory::Registered, size), real, || (block, size));
    cuMemFreeHost is c"cuMemFreeHost" 0..ALL.end, (block: usize),
        |call, real| call.free(Pinned, block, real);
    cuMemHostUnregister is c"cuMemHostUnregister" ALL, (block: usize),
        |call, real| call.free(Pinned, block, real);

    cuMemCreate is c"cuMemCreate" ALL, (result: *mut u64, size: usize, properties: *const Properties, flags: u64),
        |call, real| match properties.as_ref() {
            Some(properties) => call.create((properties.pool(), size), real, || *result),
            None => real(),
        };
    cuMemRelease is c"cuMemRelease" ALL, (handle: u64),
        |call, real| call.release(handle, real);
    cuMemMap is c"cuMemMap" ALL, (address: usize, size: usize, offset: usize, handle: u64, flags: u64),
        |call, real| call.map(handle, (address, size), real);
    cuMemUnmap is c"cuMemUnmap" ALL, (address: usize, size: usize),
        |call, real| call.unmap((address, size), real);

    cuGetProcAddress is c"cuGetProcAddress" 0..12_000,
        (name: *const c_char, result: *mut *mut c_void, version: c_uint, flags: u64),
        |call, real| hand_out(FUNCTIONS, call, real(), name, result, Some(version));
    cuGetProcAddress_v2 is c"cuGetProcAddress" 12_000..ALL.end,
        (name: *const c_char, result: *mut *mut c_void, version: c_uint, flags: u64, found: usize),
        |call, real| hand_out(FUNCTIONS, call, real(), name, result, Some(version));
}
