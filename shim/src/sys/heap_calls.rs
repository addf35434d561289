//! What the calling thread is doing in the job's allocator.

use std::cell::Cell;
use std::ffi::c_void;

use bytemuck::Zeroable;

use super::symbols;
use super::thread_state::{Flag, thread_state};

#[derive(Zeroable)]
pub struct HeapCalls {
    /// The real allocator is running, and may hold its locks. Its own mappings are not recorded,
    /// since the blocks in them are.
    pub in_allocator: Flag,
    /// The latest block that passed our hooks. With it, a wrapper around another allocator can tell
    /// whether that one called malloc.
    pub last_allocated: Cell<usize>,
    /// The block that `delete` has recorded, and that `free` must therefore not record again.
    pub deleting: Cell<usize>,
}

thread_state!(pub fn state() -> &HeapCalls = "memshim_heap_calls");

/// Whether the program's calls go to another malloc and never reach ours.
pub fn malloc_is_bypassed() -> bool {
    // Only a trial call can show this. An executable that takes malloc's address has a stub of that
    // name, and a wrapper in front of us may well pass its calls on.
    let thread = state();
    let Some((malloc, free)) = symbols::global(c"malloc").zip(symbols::global(c"free")) else {
        return false;
    };
    thread.last_allocated.set(0);
    // SAFETY: these are the signatures of malloc and free, and the block is not used.
    unsafe {
        let block = malloc.function::<unsafe extern "C" fn(usize) -> *mut c_void>()(1);
        free.function::<unsafe extern "C" fn(*mut c_void)>()(block);
    }
    thread.last_allocated.get() == 0
}
