//! `cudaMalloc` and `cudaFree`.
//!
//! A process can hold several CUDA runtimes, and our one definition gets the calls meant for all
//! of them. So each hook looks at who called it, and passes the call to that library's runtime.

use std::arch::naked_asm;
use std::ffi::{CStr, c_int, c_uint, c_void};
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

use cudarc::runtime::sys::cudaError;
use memshim_trace::pool::{Pool, PoolKind};

use crate::recording::{self, Lifted};
use crate::symbols::{self, Lazy, Library, Symbol};
use crate::thread::Thread;

/// A `cudaError_t`. Not cudarc's enum, which a newer runtime's codes would fall outside of.
type Status = c_uint;

const SUCCESS: Status = cudaError::cudaSuccess as Status;
/// For a program that has probed for the name and found ours, with no runtime behind it.
const NO_RUNTIME: Status = cudaError::cudaErrorInsufficientDriver as Status;

/// A library that calls the runtime.
struct Caller {
    addresses: Range<usize>,
    is_torch_allocator: bool,
    malloc: Lazy,
    free: Lazy,
    get_device: Lazy,
    older: *mut Caller,
}

/// A list that only grows, so it needs no lock.
static CALLERS: AtomicPtr<Caller> = AtomicPtr::new(null_mut());

impl Caller {
    fn at(address: usize) -> &'static Self {
        // SAFETY: every pointer in the list is null or a leaked box.
        let follow = |caller: *mut Self| unsafe { caller.as_ref() };
        let mut known =
            std::iter::successors(follow(CALLERS.load(Ordering::Acquire)), |c| follow(c.older));
        known
            .find(|caller| caller.addresses.contains(&address))
            .unwrap_or_else(|| Self::add(address))
    }

    #[cold]
    fn add(address: usize) -> &'static Self {
        let library = Library::containing(address);
        let caller = Box::leak(Box::new(Self {
            is_torch_allocator: library
                .as_ref()
                .is_some_and(|library| library.is_named("libc10_cuda")),
            // Generated code belongs to no library.
            addresses: library.map_or(address..address + 1, |library| library.addresses),
            malloc: Lazy::new(),
            free: Lazy::new(),
            get_device: Lazy::new(),
            older: CALLERS.load(Ordering::Acquire),
        }));
        while let Err(newest) =
            CALLERS.compare_exchange(caller.older, caller, Ordering::AcqRel, Ordering::Acquire)
        {
            caller.older = newest;
        }
        caller
    }

    /// The definition that the loader would have given this caller: the global one, unless that
    /// is in a runtime of another major version than the one the caller was linked with.
    fn find(&self, name: &CStr) -> Option<Symbol> {
        let major = |symbol: Symbol| {
            let library =
                Library::containing(symbol.0).filter(|library| library.is_named("libcudart"))?;
            let version = str::from_utf8(library.file_name()).ok()?.split_once(".so.")?.1;
            version.split('.').next()?.parse::<u32>().ok()
        };
        let own = Library::containing(self.addresses.start).and_then(|library| library.find(name));
        match (symbols::next(name), own) {
            (Some(global), Some(own))
                if major(global).zip(major(own)).is_some_and(|(a, b)| a != b) =>
            {
                Some(own)
            }
            (global, own) => global.or(own).or_else(|| symbols::anywhere(name, "libcudart")),
        }
    }

    /// Only for after an allocation, when the thread has a context and asking makes none.
    fn current_device(&self) -> Option<u8> {
        let get_device = self.get_device.get(|| self.find(c"cudaGetDevice"))?;
        let mut device = -1;
        // SAFETY: this is the signature of `cudaGetDevice`, and `device` is valid to write.
        unsafe { get_device.function::<unsafe extern "C" fn(*mut c_int) -> Status>()(&mut device) };
        u8::try_from(device).ok()
    }
}

// SAFETY: it adds the return address as a further argument and jumps, leaving the stack as it is.
#[unsafe(naked)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cudaMalloc(result: *mut *mut c_void, size: usize) -> Status {
    naked_asm!("mov rdx, [rsp]", "jmp {}", sym allocate)
}

unsafe extern "C" fn allocate(result: *mut *mut c_void, size: usize, called_from: usize) -> Status {
    let (thread, caller) = (Thread::current(), Caller::at(called_from));
    let Some(real) = caller.malloc.get(|| caller.find(c"cudaMalloc")) else { return NO_RUNTIME };
    // SAFETY: this is the signature of `cudaMalloc`, the arguments are the caller's, and after a
    // success `result` has been written.
    let block = unsafe {
        match real.function::<unsafe extern "C" fn(*mut *mut c_void, usize) -> Status>()(
            result, size,
        ) {
            SUCCESS => result.read(),
            failure => return failure,
        }
    };
    if !block.is_null() {
        let pool = Pool { kind: PoolKind::CudaReserved, device: caller.current_device() };
        let _backing = caller.is_torch_allocator.then(|| thread.backing.raise());
        recording::allocate(pool, block.addr(), size);
    }
    SUCCESS
}

// SAFETY: it adds the return address as a further argument and jumps, leaving the stack as it is.
#[unsafe(naked)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cudaFree(block: *mut c_void) -> Status {
    naked_asm!("mov rsi, [rsp]", "jmp {}", sym free)
}

unsafe extern "C" fn free(block: *mut c_void, called_from: usize) -> Status {
    let caller = Caller::at(called_from);
    let Some(real) = caller.free.get(|| caller.find(c"cudaFree")) else { return NO_RUNTIME };
    // By its address alone: torch frees one device's segments while another is current.
    let lifted = Lifted::block(PoolKind::CudaReserved, block.addr());
    // SAFETY: this is the signature of `cudaFree`, and the argument is the caller's.
    let status = unsafe { real.function::<unsafe extern "C" fn(*mut c_void) -> Status>()(block) };
    lifted.restore_if(status != SUCCESS);
    status
}
