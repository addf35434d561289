//! What can be recorded on this machine?

use std::path::PathBuf;

/// Each error says why the thing was not found.
pub struct Checkup {
    pub shim: PathBuf,
    pub python: Result<Python, String>,
    pub driver: Result<memshim_gpu::Driver, String>,
    pub nvml: Result<String, String>,
    pub records_driver_calls: bool,
}

/// A Python, and what the trace of a trial job on it held.
pub struct Python {
    pub path: String,
    pub version: String,
    pub torch: Result<String, String>,
    /// The CUDA that torch was built for.
    pub torch_cuda: Option<String>,
    /// The last line on stderr, if the job left no trace.
    pub complaint: Option<String>,
    pub saw_heap: bool,
    pub saw_stacks: bool,
    pub saw_tensors: bool,
    pub saw_operators: bool,
}
