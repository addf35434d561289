//! What the CUDA hooks know about the current thread.

use std::cell::Cell;

use super::failures::Failures;
use crate::thread::Flag;

/// All zeros is a thread that has not used CUDA.
pub struct CudaThread {
    /// A CUDA call is being recorded, so the driver's calls within it must not be.
    pub(super) in_call: Flag,
    /// A segment of torch's is being recorded.
    pub(super) is_taking_segment: Flag,
    pub(super) failures: Failures,
    /// The address and size of the latest block of a device that was taken by another library than
    /// torch's allocator. It may have been taken on torch's behalf.
    pub(super) last_foreign_block: Cell<(usize, usize)>,
    /// How many scopes are open that send this thread's tensors to a private pool.
    pub(super) private_scopes: Cell<u32>,
}

impl CudaThread {
    /// Call it as each operator returns or throws.
    #[inline]
    pub fn operator_ends(&self) {
        self.failures.operator_ends();
    }

    /// Whether a segment that the thread takes now belongs to a private pool.
    pub fn is_for_private_pool(&self) -> bool {
        self.is_taking_segment.is_set() && super::private_pools::is_scope_open(self)
    }
}
