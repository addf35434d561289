//! What a probe knows about the blocks that its thread is about to allocate.

use bytemuck::Zeroable;

use crate::sys::thread_state::{Flag, thread_state};

#[derive(Zeroable)]
pub struct BlockFlags {
    /// The block holds tensors or Python objects, which are counted in a pool of their own.
    pub backing: Flag,
    /// The backing block is a segment of one of torch's private pools.
    pub private_pool: Flag,
    /// The block comes in only some iterations of a loop, as when a list grows. Its stack must
    /// therefore not count as progress through the loop.
    pub incidental: Flag,
}

thread_state!(pub fn state() -> &BlockFlags = "memshim_block_flags");
