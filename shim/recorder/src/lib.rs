//! The recorder: one process per run that drains every ring into the trace.
//!
//! The shim forks it and calls [`serve`]. The analyzer calls [`open`], which finishes the same
//! work on whatever the recorder has not yet written, so that a running, a finished and a killed
//! job are read alike.

#![deny(unsafe_code)]

mod archive;
pub mod claim;
mod drain;
pub mod nvml;
mod pidfd;
pub mod preload;
pub mod process;
mod recover;
mod samplers;
mod serve;
pub mod spool;
mod statuses;

pub use recover::{SealError, open, read_run, seal};
pub use serve::serve;
