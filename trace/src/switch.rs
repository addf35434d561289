//! Parses the on/off values that users type.

/// What to tell someone whose value was not understood.
pub const SPELLINGS: &str = "1 or 0, true or false, yes or no, on or off";

/// Takes any of [`SPELLINGS`], in any case.
pub fn parse(text: &[u8]) -> Option<bool> {
    let is_one_of = |words: [&str; 4]| {
        words.iter().any(|word| word.as_bytes().eq_ignore_ascii_case(text.trim_ascii()))
    };
    if is_one_of(["1", "true", "yes", "on"]) {
        Some(true)
    } else {
        is_one_of(["0", "false", "no", "off"]).then_some(false)
    }
}
