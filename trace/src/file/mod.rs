//! The trace file: a preamble, then checksummed frames of records.
//!
//! ```text
//! file   = MAGIC  version:u16  frame*
//! frame  = length:u32  crc32:u32  lz4(size:u32, record*)
//! record = length:u32  a Record, as `wire` lays it out
//! ```
//! The file only grows, so a cut costs no more than the frame it falls in.

pub mod frames;
mod reader;
mod writer;

pub use reader::{OpenError, Reader};
pub use writer::Writer;

const MAGIC: [u8; 10] = *b"\x89memshim\r\n";

/// The newest format, and the one that is written.
pub const VERSION: u16 = 2;
