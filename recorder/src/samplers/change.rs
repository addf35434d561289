//! Decides whether a new reading is worth a record.

/// Whether a figure has moved by more than a five-hundredth.
pub fn differs(before: u64, now: u64) -> bool {
    before.abs_diff(now) > before / 500
}
