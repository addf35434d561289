//! Finds which library made a CUDA call, and which runtime that call was meant for.
//!
//! A process can hold several CUDA runtimes, and our one definition of a function gets the calls
//! meant for all of them. So a call goes to the runtime of the library that made it.

use std::ffi::{CStr, c_int};
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};

use super::status::{SUCCESS, Status};
use crate::abi::torch::names::CUDA_ALLOCATOR_LIBRARY;
use crate::sys::loader::{self, Library};
use crate::sys::symbols::{Lazy, Symbol};

/// A library that calls CUDA.
pub struct Caller {
    addresses: Range<usize>,
    pub role: Role,
    /// The runtime's functions, each under the address of its name. The array has more entries than
    /// there are names.
    functions: [(AtomicUsize, Lazy); 32],
    older: *mut Caller,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// torch's allocator, which splits its segments into tensors and reports them.
    CachingAllocator,
    /// torch's allocator with its cache switched off: each block is a tensor, and none is reported.
    PlainAllocator,
    Other,
}

/// The known callers, in a linked list that only grows, so it needs no lock.
static CALLERS: AtomicPtr<Caller> = AtomicPtr::new(null_mut());

impl Caller {
    pub fn at(address: usize) -> &'static Self {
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
        let is_torch = Symbol(address).is_in(|library| library.is_named(CUDA_ALLOCATOR_LIBRARY));
        let caller = Box::leak(Box::new(Self {
            role: match is_torch {
                true if caching_is_off() => Role::PlainAllocator,
                true => Role::CachingAllocator,
                false => Role::Other,
            },
            // Generated code belongs to no library.
            addresses: library.map_or(address..address + 1, |library| library.addresses),
            functions: Default::default(),
            older: CALLERS.load(Ordering::Acquire),
        }));
        while let Err(newest) =
            CALLERS.compare_exchange(caller.older, caller, Ordering::AcqRel, Ordering::Acquire)
        {
            caller.older = newest;
        }
        caller
    }

    pub fn is_torch(&self) -> bool {
        self.role != Role::Other
    }

    /// This caller's definition of one of the runtime's functions.
    pub fn runtime(&self, name: &'static CStr) -> Option<Symbol> {
        let key = name.as_ptr().addr();
        let claim = |place: &AtomicUsize| {
            place.compare_exchange(0, key, Ordering::Relaxed, Ordering::Relaxed)
        };
        let is_for_name = |place: &AtomicUsize| match place.load(Ordering::Relaxed) {
            0 => claim(place).err().is_none_or(|other| other == key),
            taken => taken == key,
        };
        match self.functions.iter().find(|(place, _)| is_for_name(place)) {
            Some((_, function)) => function.get(|| self.find(name)),
            None => self.find(name),
        }
    }

    /// The definition that the loader would have given this caller: the global one, unless that
    /// is in a runtime of another major version than the one the caller was linked with.
    fn find(&self, name: &CStr) -> Option<Symbol> {
        let major = |symbol: Symbol| {
            let library = Library::containing(symbol.0)
                .filter(|library| library.file_name().starts_with(b"libcudart"))?;
            let version = str::from_utf8(library.file_name()).ok()?.split_once(".so.")?.1;
            version.split('.').next()?.parse::<u32>().ok()
        };
        let own = Library::containing(self.addresses.start).and_then(|library| library.find(name));
        match (loader::next(name), own) {
            (Some(global), Some(own))
                if major(global).zip(major(own)).is_some_and(|(a, b)| a != b) =>
            {
                Some(own)
            }
            (global, own) => global.or(own).or_else(|| loader::hinted(name, "libcudart")),
        }
    }

    /// The calling thread's device. Asking creates no context.
    pub fn current_device(&self) -> Option<u8> {
        let (get_device, mut device) = (self.runtime(c"cudaGetDevice")?, -1);
        // SAFETY: this is the signature of `cudaGetDevice`, and `device` is valid to write.
        unsafe { get_device.function::<unsafe extern "C" fn(*mut c_int) -> Status>()(&mut device) };
        u8::try_from(device).ok()
    }

    /// The free and total bytes of the current device, which must have a context already.
    pub fn free_and_total(&self) -> Option<(u64, u64)> {
        type MemGetInfo = unsafe extern "C" fn(*mut u64, *mut u64) -> Status;
        let (ask, mut free, mut total) = (self.runtime(c"cudaMemGetInfo")?, 0, 0);
        // SAFETY: this is the signature of `cudaMemGetInfo`, and both results are valid to write.
        let status = unsafe { ask.function::<MemGetInfo>()(&mut free, &mut total) };
        (status == SUCCESS && free <= total).then_some((free, total))
    }
}

/// Whether `PYTORCH_NO_CUDA_MEMORY_CACHING` is "1", the only value that every torch reads alike.
fn caching_is_off() -> bool {
    // SAFETY: the name is a C string, and the value is read at once, as torch itself reads it.
    unsafe {
        let value = libc::getenv(c"PYTORCH_NO_CUDA_MEMORY_CACHING".as_ptr());
        !value.is_null() && CStr::from_ptr(value) == c"1"
    }
}
