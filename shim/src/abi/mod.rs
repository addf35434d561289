//! What the shim knows of the insides of CPython and of torch. These readers record nothing.

pub mod cpython;
pub mod torch;
