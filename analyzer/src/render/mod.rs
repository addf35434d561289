//! Shows findings: a module for each output. Nothing here computes a finding.

mod cause_words;
mod gpu_words;
pub mod json;
pub mod svg;
mod tensor_words;
pub mod text;
mod units;
mod words;
