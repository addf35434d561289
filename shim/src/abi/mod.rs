//! Reads the internal structures of CPython and of torch. Nothing here records an event.

pub mod cpython;
pub mod torch;
