//! Finds an instruction's line in a code object's line table.
//!
//! `PyCode_Addr2Line` would do it, but newer releases also read tables that another thread sets up
//! when tracing begins, which needs the GIL. The line table itself never changes.

/// Returns the line at `offset`. `table` is in the format of Python 3.10: pairs of a length in
/// bytes and a change of line.
pub fn line_in_pairs(table: &[u8], first_line: i32, offset: i32) -> Option<i32> {
    const NO_LINE: i8 = -128;
    let (mut line, mut end) = (first_line, 0);
    for &[length, change] in table.as_chunks().0 {
        let change = Some(change as i8).filter(|change| *change != NO_LINE);
        line = line.wrapping_add(change.unwrap_or(0).into());
        end += i32::from(length);
        if offset < end {
            return change.map(|_| line);
        }
    }
    None
}

/// Returns the line at `offset`. `table` is in the format of Python 3.11 and later. Only the first
/// byte of an entry has its top bit set. That byte has the entry's kind, and how many instructions
/// it covers.
pub fn line_in_locations(table: &[u8], first_line: i32, offset: i32) -> Option<i32> {
    let (mut line, mut end) = (first_line, 0);
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let (head, rest) = entry.split_first()?;
        let change = match head >> 3 & 15 {
            kind @ 10..=12 => Some(i32::from(kind) - 10),
            13 | 14 => Some(signed_number(rest)),
            15 => None,
            _ => Some(0),
        };
        line = line.wrapping_add(change.unwrap_or(0));
        end += 2 * (i32::from(head & 7) + 1);
        if offset < end {
            return change.map(|_| line);
        }
    }
    None
}

/// Decodes a signed varint. Each byte has six bits, the lowest first, and the lowest bit of all is
/// the sign.
fn signed_number(bytes: &[u8]) -> i32 {
    let length = bytes.iter().take_while(|byte| *byte & 0x40 != 0).count() + 1;
    let number = bytes.iter().take(length).rfold(0u32, |sum, byte| sum << 6 | u32::from(byte & 63));
    let magnitude = (number >> 1) as i32;
    if number & 1 == 1 { -magnitude } else { magnitude }
}
