//! The hooks, grouped by the library whose functions they intercept.
//!
//! A *probe* is one library's hooks with the state that they need. Most hooks are exported symbols,
//! which the loader binds in place of the real ones. What has to be patched or registered instead
//! is done by the probe's `install`.
//!
//! Each hook is unsafe on the terms of the function that it replaces, and passes its caller's
//! arguments on unchanged. A hook that a C++ exception can cross is `extern "C-unwind"`.

#![allow(clippy::missing_safety_doc)]

pub mod cpython;
pub mod cuda;
pub mod libc;
mod torch;
