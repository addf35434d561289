//! A file mapped as atomic words, shared between processes.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU32, AtomicU64};

use memmap2::{MmapOptions, MmapRaw};

/// The mapping outlives the descriptor it was made from, so a job holds no descriptor of ours.
pub struct Mapping(MmapRaw);

impl Mapping {
    /// Maps the first `bytes` of `file`, which must be open for writing and at least that long.
    pub fn new(file: &File, bytes: usize) -> io::Result<Self> {
        // Touching a page beyond the end of the file would raise SIGBUS.
        if file.metadata()?.len() < bytes as u64 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        MmapOptions::new().len(bytes).map_raw(file).map(Self)
    }

    /// The first four bytes, as a futex. They are not among [`Self::words`].
    pub fn futex(&self) -> &AtomicU32 {
        // SAFETY: a mapping is page-aligned, covers at least a page and lives as long as `self`.
        // Every process reaches these bytes through this atomic alone.
        unsafe { &*self.0.as_ptr().cast() }
    }

    /// Everything after the first cache line.
    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        let count = self.0.len().saturating_sub(Self::WORDS_START) / 8;
        // SAFETY: the range is aligned, lies within the mapping and lives as long as `self`. Any
        // bits are a valid atomic, and other processes change them only atomically.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().add(Self::WORDS_START).cast(), count) }
    }

    /// The size of a mapping that has `words` words.
    pub const fn bytes_for(words: usize) -> usize {
        Self::WORDS_START + words * 8
    }

    const WORDS_START: usize = 64;
}
