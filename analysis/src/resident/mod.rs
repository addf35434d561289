//! The questions that the kernel's figures answer: about memory that no allocation explains, and
//! about how processes ended.

pub mod breakdown;
pub mod copies;
pub mod ending;
pub mod kill;
pub mod tree;
pub(crate) mod victim;
