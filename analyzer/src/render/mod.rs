//! Shows findings: a module for each output. Nothing here computes a finding.

mod cause_words;
pub mod export;
mod gate_words;
mod gpu_words;
pub mod json;
pub mod notes;
pub mod report;
pub mod svg;
mod tensor_words;
pub mod text;
mod units;
pub mod watch;
mod words;
