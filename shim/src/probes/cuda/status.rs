//! The codes that CUDA's functions return.

use std::ffi::c_uint;

use cudarc::driver::sys::CUresult;
use cudarc::runtime::sys::cudaError;

/// A `cudaError_t` or a `CUresult`. It is not one of cudarc's enums, which lack the newer codes.
pub type Status = c_uint;

pub const SUCCESS: Status = cudaError::cudaSuccess as Status;
pub const OUT_OF_MEMORY: Status = cudaError::cudaErrorMemoryAllocation as Status;
const _: () = assert!(SUCCESS == CUresult::CUDA_SUCCESS as Status);
const _: () = assert!(OUT_OF_MEMORY == CUresult::CUDA_ERROR_OUT_OF_MEMORY as Status);
