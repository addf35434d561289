//! A trace in memory: the sum of its records, ready for questions.

mod gpus;
mod history;
mod pools;
mod program;
mod tensor_log;
mod trace;

pub use gpus::{Gpu, MAX_POST_MORTEMS, PostMortem};
pub use history::{History, Level, Point, PoolPoint};
pub use pools::PoolState;
pub use program::Program;
pub use tensor_log::{LogSection, Module, TensorLog};
pub use trace::{State, Trace};

/// A record that contradicts those before it, or passes a limit.
#[derive(Debug)]
pub struct Inconsistent;
