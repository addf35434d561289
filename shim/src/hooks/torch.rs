//! Tensors, at the functions of libc10 that torch's allocators call.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use memshim_trace::pool::{Pool, PoolKind};

use super::cuda::{self, Caller};
use crate::context::torch;
use crate::recording;
use crate::symbols::{self, Lazy, Symbol};
use crate::thread::Thread;

#[inline(always)]
fn real(cache: &Lazy, name: &CStr) -> Option<Symbol> {
    cache.get(|| symbols::other(name))
}

/// `c10::alloc_cpu`. It throws when memory runs out.
#[unsafe(export_name = "_ZN3c109alloc_cpuEm")]
pub unsafe extern "C-unwind" fn alloc_cpu(size: usize) -> *mut c_void {
    static REAL: Lazy = Lazy::new();
    let Some(real) = real(&REAL, c"_ZN3c109alloc_cpuEm") else { return null_mut() };
    torch::follow();
    let block = {
        let _backing = Thread::current().backing.raise();
        // SAFETY: the mangled name fixes the signature, and the argument is the caller's.
        unsafe { real.function::<unsafe extern "C-unwind" fn(usize) -> *mut c_void>()(size) }
    };
    if !block.is_null() {
        recording::tensor(Pool::CPU_TENSORS, block.addr(), size);
        Thread::current().last_tensor.set(block.addr());
    }
    block
}

/// `c10::free_cpu`.
#[unsafe(export_name = "_ZN3c108free_cpuEPv")]
pub unsafe extern "C-unwind" fn free_cpu(block: *mut c_void) {
    static REAL: Lazy = Lazy::new();
    let Some(real) = real(&REAL, c"_ZN3c108free_cpuEPv") else { return };
    if !block.is_null() {
        recording::release_tensor(PoolKind::CpuTensors, block.addr());
        Thread::current().last_tensor.set(0);
    }
    // SAFETY: the mangled name fixes the signature, and the argument is the caller's.
    unsafe { real.function::<unsafe extern "C-unwind" fn(*mut c_void)>()(block) }
}

/// `c10::Device`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Device {
    kind: i8,
    index: i8,
}

const CPU: i8 = 0;
const CUDA: i8 = 1;

/// `c10::reportMemoryUsageToProfiler`. The CUDA caching allocator calls it for every block, with
/// no profiler on, and under the device's lock: so the order is right, and the GIL is off limits.
/// So does the allocator of shared memory and mapped files.
#[unsafe(export_name = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE")]
pub unsafe extern "C-unwind" fn report_usage(
    block: *mut c_void,
    size: i64,
    allocated: usize,
    reserved: usize,
    device: Device,
) {
    static REAL: Lazy = Lazy::new();
    let pool = match device.kind {
        CUDA => Some(Pool { kind: PoolKind::CudaTensors, device: u8::try_from(device.index).ok() }),
        // While torch's profiler runs, it also reports the block that `alloc_cpu` has just counted.
        CPU if Thread::current().last_tensor.take() == block.addr() => None,
        CPU => Some(Pool::host(PoolKind::MappedTensors)),
        _ => None,
    };
    if let Some(pool) = pool.filter(|_| !block.is_null()) {
        torch::follow();
        match usize::try_from(size) {
            Ok(size) => {
                cuda::torch_succeeded(pool.device, block.addr(), size);
                recording::tensor(pool, block.addr(), size);
            }
            Err(_) => recording::release_tensor(pool.kind, block.addr()),
        }
    }
    type Report = unsafe extern "C-unwind" fn(*mut c_void, i64, usize, usize, Device);
    if let Some(real) = real(&REAL, c"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE") {
        // SAFETY: the mangled name fixes the signature, and the arguments are the caller's.
        unsafe { real.function::<Report>()(block, size, allocated, reserved, device) }
    }
}

cuda::with_caller! {
    /// `c10::reportOutOfMemoryToProfiler`, which the caching allocator calls just before it throws.
    #[unsafe(export_name = "_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE")]
    pub fn report_out_of_memory in "r8" to on_out_of_memory
}

unsafe extern "C-unwind" fn on_out_of_memory(
    size: i64,
    allocated: usize,
    reserved: usize,
    device: Device,
    called_from: usize,
) {
    static REAL: Lazy = Lazy::new();
    if let (CUDA, Ok(device), Ok(size)) =
        (device.kind, u8::try_from(device.index), usize::try_from(size))
    {
        cuda::torch_gave_up(Caller::at(called_from), device, size);
    }
    type Report = unsafe extern "C-unwind" fn(i64, usize, usize, Device);
    if let Some(real) = real(&REAL, c"_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE") {
        // SAFETY: the mangled name fixes the signature, and the arguments are the caller's.
        unsafe { real.function::<Report>()(size, allocated, reserved, device) }
    }
}
