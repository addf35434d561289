//! The spool: the files that a job shares with its recorder, and the code that turns them into
//! records.
//!
//! The recorder drains the rings into the trace. [`open`] does the same with whatever the recorder
//! has not yet written, so a running, a finished and a killed job are all read alike.

#![deny(unsafe_code)]

pub mod claim;
pub mod drain;
mod files;
mod pidfd;
pub mod preload;
pub mod process;
mod recover;
pub mod statuses;

pub use files::{Control, Exit, Failure, Identity, Manifest, RingFile, Spool, choose_parent};
pub use recover::{SealError, draft_path, open, read_run, seal, spool_of};
