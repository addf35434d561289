//! Parses the sizes that users type.

/// Takes `512M`, `2GiB`, `1.5 gb` or a number of bytes. Every unit is a power of 1024.
pub fn parse(text: &str) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power = match unit.as_bytes() {
        b"" | b"b" => 0,
        [prefix] | [prefix, b'b' | b'i'] | [prefix, b'i', b'b'] => {
            b"kmgt".iter().position(|known| known == prefix)? + 1
        }
        _ => return None,
    };
    let number = number.trim().parse::<f64>().ok().filter(|number| *number >= 0.0)?;
    Some((number * (1u64 << (10 * power)) as f64) as u64)
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn sizes_take_the_usual_spellings_and_nothing_else() {
        let sizes = ["512M", "2GiB", "2 gb", "1.5k", "77"].map(parse);
        assert_eq!(sizes, [512 << 20, 2 << 30, 2 << 30, 1536, 77].map(Some));
        assert_eq!(["", "M", "-1M", "2 gigs", "inf", "1e3"].map(parse), [None; 6]);
    }
}
