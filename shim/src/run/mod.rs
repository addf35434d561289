//! This process's part in a run: starting or joining it, forking, and leaving it.

pub mod exit;
mod heap_mode;
mod join;
mod membership;
mod process;
mod settings;
mod spawn;
mod start;

pub use heap_mode::HeapMode;
pub use join::{begin, has_begun, inherit_blind_spot, on_load};
pub use process::{Process, thread_slot, while_busy};
