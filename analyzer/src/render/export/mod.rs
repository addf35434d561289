//! Writes a trace in the formats of other tools, with a file for each format.

pub mod csv;
pub mod folded;
pub mod perfetto;
pub mod pprof;
pub mod snapshot;
pub mod tensorboard;

use memshim_analysis::views::stacks::Stack;

/// What lies below a stack's last frame.
fn leaf(stack: &Stack) -> Option<&str> {
    match &stack.place.operator {
        _ if stack.is_import => Some("(imports)"),
        None if stack.place.stack.is_empty() => Some("(no Python frame)"),
        operator => operator.as_deref(),
    }
}
