//! Numbers as people read them.

/// The unit that suits `bytes`, and its size.
pub fn unit_for(bytes: f64) -> (&'static str, f64) {
    let units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"].into_iter().zip(0..);
    let mut sizes = units.map(|(name, power)| (name, 1024f64.powi(power)));
    sizes.find(|(_, size)| bytes / size < 999.5).unwrap_or(("EiB", 1024f64.powi(6)))
}

/// Formats `bytes` with three significant digits.
pub fn size(bytes: u64) -> String {
    let (unit, unit_bytes) = unit_for(bytes as f64);
    match bytes as f64 / unit_bytes {
        _ if unit == "B" => format!("{bytes} B"),
        value if value < 9.995 => format!("{value:.2} {unit}"),
        value if value < 99.95 => format!("{value:.1} {unit}"),
        value => format!("{value:.0} {unit}"),
    }
}

pub fn count(number: u64) -> String {
    let digits = number.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// "1 step", "2 steps", "3 processes".
pub fn counted(number: u64, noun: &str) -> String {
    let ending = match number {
        1 => "",
        _ if noun.ends_with('s') => "es",
        _ => "s",
    };
    format!("{} {noun}{ending}", count(number))
}

pub fn duration(seconds: f64) -> String {
    match seconds {
        ..0.9995 => format!("{:.0} ms", seconds * 1e3),
        ..120.0 => format!("{seconds:.1} s"),
        ..7200.0 => format!("{:.1} min", seconds / 60.0),
        ..259_200.0 => format!("{:.1} h", seconds / 3600.0),
        _ => format!("{:.0} days", seconds / 86_400.0),
    }
}

pub fn sparkline(values: &[u64]) -> String {
    const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let most = values.iter().copied().max().unwrap_or(0).max(1) as f64;
    values.iter().map(|value| BARS[(*value as f64 / most * 7.0).round() as usize]).collect()
}

pub fn seconds(ns: u64) -> f64 {
    ns as f64 / 1e9
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_keep_three_digits_across_the_units() {
        let sizes = [0, 999, 1000, 10_235, 1_048_000, 512 << 20, u64::MAX].map(size);
        assert_eq!(
            sizes,
            ["0 B", "999 B", "0.98 KiB", "10.0 KiB", "1.00 MiB", "512 MiB", "16.0 EiB"]
        );
    }

    #[test]
    fn counts_are_grouped_and_agree_with_their_noun() {
        assert_eq!(
            [counted(1, "step"), counted(1_234_567, "process")],
            ["1 step", "1,234,567 processes"]
        );
    }
}
