//! Appends records to a trace.

use std::io::{self, Write};

use super::{MAGIC, VERSION, frames};
use crate::record::Record;
use crate::wire;

/// A frame is closed at this size, which is large enough to compress well and small enough that a
/// cut loses little.
const FRAME_BYTES: usize = 32 << 10;

pub struct Writer<W> {
    output: W,
    length: u64,
    records: Vec<u8>,
    frames: Vec<u8>,
}

impl<W: Write> Writer<W> {
    /// Starts a trace. Nothing is written before the first [`Self::append`].
    pub fn create(output: W) -> Self {
        let preamble = [&MAGIC[..], &VERSION.to_le_bytes()].concat();
        Self { frames: preamble, ..Self::resume(output, 0) }
    }

    /// Continues a trace of `length` bytes. `output` must be positioned at its end.
    pub fn resume(output: W, length: u64) -> Self {
        Self { output, length, records: Vec::new(), frames: Vec::new() }
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    pub fn output(&self) -> &W {
        &self.output
    }

    /// Writes `records`, and returns the length of the trace.
    pub fn append(&mut self, records: &[Record]) -> io::Result<u64> {
        let frames = self.pack(records)?;
        self.append_frames(&frames)
    }

    /// Encodes `records` as frames, which can be appended after any whole frame.
    pub fn pack(&mut self, records: &[Record]) -> io::Result<Vec<u8>> {
        for record in records {
            let start = self.records.len();
            self.records.extend([0; 4]);
            wire::write_record(record, &mut self.records);
            let length = (self.records.len() - start - 4) as u32;
            self.records[start..][..4].copy_from_slice(&length.to_le_bytes());
            // A program's record closes the frame, so that even a trace cut early says what was
            // run.
            if self.records.len() >= FRAME_BYTES || matches!(record, Record::Program(_)) {
                self.close_frame()?;
            }
        }
        self.close_frame()?;
        Ok(std::mem::take(&mut self.frames))
    }

    /// Returns the length of the trace.
    pub fn append_frames(&mut self, frames: &[u8]) -> io::Result<u64> {
        self.output.write_all(frames)?;
        self.length += frames.len() as u64;
        Ok(self.length)
    }

    fn close_frame(&mut self) -> io::Result<()> {
        if !self.records.is_empty() {
            frames::write(&mut self.frames, &lz4_flex::compress_prepend_size(&self.records))?;
            self.records.clear();
        }
        Ok(())
    }
}
