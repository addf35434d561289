//! Reads memory that another thread may change or free at any moment.
//!
//! The kernel copies it through a pipe, so an address that is no longer mapped gives an error and
//! no signal. What is read may be stale or garbage, and must only ever be treated as numbers.
//!
//! A pipe works in every sandbox. `process_vm_readv` does not, and it pins the pages that it
//! reads, which makes private copies of those that a fork has shared.

use std::os::fd::{AsRawFd, OwnedFd};

use bytemuck::Zeroable;
use rustix::pipe::{PipeFlags, pipe_with};

/// The unit of copying. A line never crosses a page, so it is copied whole or not at all.
const LINE_WORDS: usize = 256;
const LINE_BYTES: usize = 8 * LINE_WORDS;
const LINES: usize = 256;

/// Reads words of this process's memory.
pub trait Memory {
    /// Returns the word at `address`, or `None` if it cannot be read.
    fn word(&mut self, address: usize) -> Option<usize>;

    /// The word at `offset` in the structure at `address`.
    #[inline]
    fn field(&mut self, address: usize, offset: usize) -> Option<usize> {
        self.word(address.checked_add(offset).filter(|_| address != 0)?)
    }
}

/// Plain loads, for structures that no other thread can free.
pub struct Direct(());

impl Direct {
    /// # Safety
    /// Every address that is read through it is that of a word that stays mapped.
    pub unsafe fn new() -> Self {
        Self(())
    }
}

impl Memory for Direct {
    #[inline(always)]
    fn word(&mut self, address: usize) -> Option<usize> {
        // SAFETY: the caller of `new` has promised that the word is mapped.
        Some(unsafe { crate::sys::peek::read(address, 0) })
    }
}

/// Asks the kernel whether each word is mapped before it loads it. It suits a few words of a
/// structure that another thread may free, since freed memory seldom leaves the address space.
pub struct Probed;

impl Memory for Probed {
    fn word(&mut self, address: usize) -> Option<usize> {
        crate::sys::peek::try_word(address, 0)
    }
}

/// Reads memory by having the kernel copy it through a pipe. It holds two descriptors, so keep it
/// only for one piece of work.
pub struct Copier {
    pipe: (OwnedFd, OwnedFd),
    /// A cache of the lines copied last. Related objects mostly lie close together.
    lines: Box<[Line; LINES]>,
}

#[derive(Zeroable)]
struct Line {
    /// The line's start, or 0 if the entry has not been used.
    address: usize,
    is_mapped: bool,
    words: [usize; LINE_WORDS],
}

impl Copier {
    pub fn new() -> Option<Self> {
        let lines = crate::sys::allocator::zeroed()?;
        Some(Self { pipe: pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?, lines })
    }

    /// Whether the C string at `address` is `text`.
    pub fn has_text(&mut self, address: usize, text: &[u8]) -> bool {
        text.iter().chain(&[0]).enumerate().all(|(offset, byte)| {
            let at = address.wrapping_add(offset);
            self.word(at & !7).is_some_and(|word| word.to_ne_bytes().get(at & 7) == Some(byte))
        })
    }
}

impl Memory for Copier {
    fn word(&mut self, address: usize) -> Option<usize> {
        // Small numbers, and those in the kernel's half, are common and are never addresses.
        if !address.is_multiple_of(8) || !crate::arch::USER_ADDRESSES.contains(&address) {
            return None;
        }
        let start = address - address % LINE_BYTES;
        let line = self.lines.get_mut(start / LINE_BYTES % LINES)?;
        if line.address != start {
            let (reader, writer) = &self.pipe;
            // SAFETY: the kernel checks the address, and only reads there.
            let written =
                unsafe { libc::syscall(libc::SYS_write, writer.as_raw_fd(), start, LINE_BYTES) };
            let buffer: &mut [u8] = bytemuck::cast_slice_mut(&mut line.words);
            line.is_mapped = written > 0 && rustix::io::read(reader, buffer) == Ok(LINE_BYTES);
            line.address = start;
        }
        line.words.get(address % LINE_BYTES / 8).copied().filter(|_| line.is_mapped)
    }
}
