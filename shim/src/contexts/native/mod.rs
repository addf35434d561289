//! Records native call stacks, for blocks that Python and torch do not explain.
//!
//! Only addresses are recorded, each within its library. The analyzer finds their names.

mod libraries;
mod sampling;
mod stack;
mod unwind;

pub use libraries::{is_possible, look_up};
pub use sampling::{Reason, is_wanted, passes_over, want_everywhere};
pub use unwind::{extend, prepare};
