//! Makes text from a trace safe to show, and cuts it to a width.

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// Escapes control characters, characters that reorder or break a line, and those that XML forbids.
pub fn clean(text: &str) -> String {
    let is_unsafe = |c: char| {
        c.is_control()
            || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
    };
    text.chars()
        .map(|c| if is_unsafe(c) { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

/// Cleans `text`, and cuts off its end so that it fits in `columns`.
pub fn fit(text: &str, columns: usize) -> String {
    let text = clean(text);
    if text.width() <= columns {
        text
    } else {
        within(text.chars(), columns).chain(['…']).collect()
    }
}

/// Cleans `text`, and cuts off its start so that it fits in `columns`.
pub fn fit_end(text: &str, columns: usize) -> String {
    let text = clean(text);
    if text.width() <= columns {
        return text;
    }
    let end: Vec<_> = within(text.chars().rev(), columns).chain(['…']).collect();
    end.into_iter().rev().collect()
}

/// As many of `characters` as fit in `columns` beside an ellipsis.
fn within(characters: impl Iterator<Item = char>, columns: usize) -> impl Iterator<Item = char> {
    let mut used = 1;
    characters.take_while(move |c| {
        // The emoji variation selector has no width of its own, but can widen the character before
        // it.
        used += c.width().unwrap_or(0).max(usize::from(*c == '\u{fe0f}'));
        used <= columns
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_spelled_out() {
        assert_eq!(clean("a\x1b[2J\n\u{202e}é"), "a\\u{1b}[2J\\n\\u{202e}é");
    }

    #[test]
    fn wide_characters_count_as_two_columns() {
        assert_eq!(
            [fit("訓練.py", 5), fit_end("a/訓練.py", 7), fit("abc", 3)],
            ["訓練…", "…練.py", "abc"]
        );
    }
}
