//! The functions that stand in front of the real ones: a file for each API.
//!
//! Each is unsafe on the terms of the function that it replaces, and passes its caller's
//! arguments on unchanged. A hook that a C++ exception can cross is `extern "C-unwind"`.

#![allow(clippy::missing_safety_doc)]

mod cuda;
mod dlsym;
mod errors;
mod exit;
mod malloc;
mod mmap;
mod new;
pub mod pymalloc;
mod scopes;
mod shapes;
mod torch;
mod wait;

pub use cuda::{CudaThread, State as CudaState, follow_private_pools, record_driver_calls};
pub use exit::register_exit_handler;
pub use malloc::is_bypassed as heap_is_bypassed;
pub use new::choose_provider as choose_new_provider;
pub use scopes::{check_layout as check_scopes, note_version as note_torch_version};
pub use shapes::NextShape;
