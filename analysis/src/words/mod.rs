//! The wording that several outputs share. Each finding's own is in its file.

mod escape;
mod figures;
pub mod gpus;
mod growth;
mod notes;
mod places;
pub mod tensors;
pub mod units;

pub use escape::{clean, fit, fit_end};
pub use figures::{about, block, blocks, ending, error, if_estimated, peak, signal, tree_total};
pub use growth::{CYCLE_ADVICE, gain, holder, holder_kind, keeps, limit, rate};
pub use notes::{caveat, warnings};
pub use places::{base_name, code, command, frame, line, subject, whereabouts};
