//! Frames: runs of bytes that are read whole and checked, or not at all.

use std::io::{self, Read, Write};

/// The longest frame, compressed or not. The limit keeps a damaged length from costing much memory.
pub const MAX_FRAME_BYTES: usize = 64 << 20;

/// Appends a frame and returns its length in the file.
pub fn write(to: &mut impl Write, payload: &[u8]) -> io::Result<u64> {
    if payload.is_empty() || payload.len() > MAX_FRAME_BYTES {
        return Err(io::Error::other("a frame is empty or too long"));
    }
    let head = [payload.len() as u32, crc32fast::hash(payload)].map(u32::to_le_bytes);
    to.write_all(head.as_flattened())?;
    to.write_all(payload)?;
    Ok(8 + payload.len() as u64)
}

/// Why there is no next frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The input ends, between two frames or inside one.
    Cut,
    Damaged,
}

/// Reads the next frame into `payload`.
pub fn read(from: &mut impl Read, payload: &mut Vec<u8>) -> io::Result<Result<(), Stop>> {
    let mut head = [[0; 4]; 2];
    match from.read_exact(head.as_flattened_mut()) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(Err(Stop::Cut)),
        other => other?,
    }
    let [length, checksum] = head.map(u32::from_le_bytes);
    if length == 0 || length as usize > MAX_FRAME_BYTES {
        return Ok(Err(Stop::Damaged));
    }
    payload.clear();
    if from.take(u64::from(length)).read_to_end(payload)? < length as usize {
        return Ok(Err(Stop::Cut));
    }
    Ok(if crc32fast::hash(payload) == checksum { Ok(()) } else { Err(Stop::Damaged) })
}
