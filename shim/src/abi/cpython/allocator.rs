//! Reads and replaces Python's allocators, through the API that CPython has for wrapping them.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::Gil;
use crate::sys::{heap_calls, symbols};

/// Python's usual allocator gives larger requests to malloc.
pub const MAX_SMALL_BYTES: usize = 512;

/// `PYMEM_DOMAIN_MEM` and `PYMEM_DOMAIN_OBJ`.
pub const DOMAINS: [c_int; 2] = [1, 2];

/// The size of the header that Python's debug hooks put in front of an object in its heap block.
static HEADER_BYTES: AtomicUsize = AtomicUsize::new(0);

/// `PyMemAllocatorEx`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Allocator {
    pub context: usize,
    pub malloc: unsafe extern "C" fn(usize, usize) -> *mut c_void,
    pub calloc: unsafe extern "C" fn(usize, usize, usize) -> *mut c_void,
    pub realloc: unsafe extern "C" fn(usize, *mut c_void, usize) -> *mut c_void,
    pub free: unsafe extern "C" fn(usize, *mut c_void),
}

/// `PyObjectArenaAllocator`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Arenas {
    pub context: usize,
    pub allocate: unsafe extern "C" fn(usize, usize) -> *mut c_void,
    pub free: usize,
}

impl Allocator {
    pub fn get(_: Gil<'_>, domain: c_int) -> Option<Self> {
        let (get, mut found) = (symbols::global(c"PyMem_GetAllocator")?, MaybeUninit::uninit());
        // SAFETY: this is the function's declaration, and it fills in the whole structure.
        unsafe {
            get.function::<unsafe extern "C" fn(c_int, *mut Self)>()(domain, found.as_mut_ptr());
            Some(found.assume_init())
        }
    }

    /// Makes this the allocator of `domain`.
    ///
    /// # Safety
    /// `self` passes every call on to the allocator that the domain has now.
    pub unsafe fn set(&self, _: Gil<'_>, domain: c_int) -> Option<()> {
        let set = symbols::global(c"PyMem_SetAllocator")?;
        // SAFETY: this is the function's declaration. Python allows a wrapper at any time.
        unsafe { set.function::<unsafe extern "C" fn(c_int, &Self)>()(domain, self) };
        Some(())
    }

    /// Returns whether a large trial block comes from malloc. It also notes the size of the header
    /// in front of that block.
    ///
    /// # Safety
    /// The allocator came from [`Self::get`].
    pub unsafe fn uses_malloc(&self, _: Gil<'_>) -> bool {
        let last_allocated = &heap_calls::state().last_allocated;
        last_allocated.set(0);
        // SAFETY: these are Python's own functions, and the block is not used.
        let block = unsafe { (self.malloc)(self.context, 8 * MAX_SMALL_BYTES) };
        let heap_block = last_allocated.get();
        // SAFETY: the block has just come from this allocator, and is not used again.
        unsafe { (self.free)(self.context, block) };
        if let Some(header_bytes @ ..=64) = block.addr().checked_sub(heap_block) {
            HEADER_BYTES.store(header_bytes, Relaxed);
        }
        heap_block != 0
    }
}

/// Returns the address of the heap block that holds Python's large block at `address`.
pub fn heap_block_of(address: usize) -> usize {
    address.wrapping_sub(HEADER_BYTES.load(Relaxed))
}

impl Arenas {
    pub fn get(_: Gil<'_>) -> Option<Self> {
        let (get, mut found) =
            (symbols::global(c"PyObject_GetArenaAllocator")?, MaybeUninit::uninit());
        // SAFETY: this is the function's declaration, and it fills in the whole structure.
        unsafe {
            get.function::<unsafe extern "C" fn(*mut Self)>()(found.as_mut_ptr());
            Some(found.assume_init())
        }
    }

    /// Makes this Python's arena allocator.
    ///
    /// # Safety
    /// `self` passes every call on to the arena allocator that Python has now.
    pub unsafe fn set(&self, _: Gil<'_>) -> Option<()> {
        let set = symbols::global(c"PyObject_SetArenaAllocator")?;
        // SAFETY: this is the function's declaration.
        unsafe { set.function::<unsafe extern "C" fn(&Self)>()(self) };
        Some(())
    }
}
