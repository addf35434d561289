//! A page of text that never passes 100 columns and never carries a control character.

use anstyle::{AnsiColor, Style};
use unicode_width::UnicodeWidthStr;

use crate::render::words::{clean, fit};

pub const COLUMNS: usize = 100;

/// As wide as a space, and no place to break a line.
const GLUE: &str = "\u{a0}";

pub const PLAIN: Style = Style::new();
pub const STRONG: Style = Style::new().bold();
pub const FAINT: Style = Style::new().dimmed();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const GOOD: Style = AnsiColor::Green.on_default().bold();
pub const DOUBTFUL: Style = AnsiColor::Yellow.on_default().bold();
pub const PLACE: Style = AnsiColor::Cyan.on_default();

pub struct Page {
    text: String,
    colour: bool,
    /// The same text, before it was fitted to the columns.
    pub passages: Vec<Passage>,
}

/// Clean text. A heading with a tone begins a finding, and one without names a detail of it.
pub struct Passage {
    pub tone: Option<Tone>,
    /// Empty for a line whose spacing matters.
    pub heading: String,
    pub text: String,
}

#[derive(Clone, Copy)]
pub enum Tone {
    Bad,
    Good,
    Doubtful,
}

impl Page {
    pub fn new(colour: bool) -> Self {
        Self { text: String::new(), colour, passages: Vec::new() }
    }

    /// One line. What does not fit is cut off.
    pub fn line(&mut self, parts: &[(Style, &str)]) {
        let text = clean(&parts.iter().map(|(_, text)| *text).collect::<String>());
        self.passages.push(Passage { tone: None, heading: String::new(), text });
        self.print(parts);
    }

    fn print(&mut self, parts: &[(Style, &str)]) {
        let last = parts.iter().rposition(|(_, text)| !text.trim().is_empty()).unwrap_or(0);
        let mut room = COLUMNS;
        for (index, (style, text)) in parts.iter().enumerate().take(last + 1) {
            let text = fit(if index == last { text.trim_end() } else { text }, room);
            let style = if self.colour { *style } else { PLAIN };
            self.text += &format!("{style}{text}{style:#}");
            room = room.saturating_sub(text.width());
            if room == 0 {
                break;
            }
        }
        self.text.push('\n');
    }

    /// A heading, with its text wrapped beside it.
    pub fn paragraph(&mut self, style: Style, heading: &str, text: &str) {
        let tones = [(BAD, Tone::Bad), (GOOD, Tone::Good), (DOUBTFUL, Tone::Doubtful)];
        let tone = tones.into_iter().find(|(own, _)| *own == style).map(|(_, tone)| tone);
        self.passages.push(Passage { tone, heading: heading.trim().into(), text: clean(text) });
        let units = [" B", " KiB", " MiB", " GiB", " TiB"].into_iter();
        let text =
            units.fold(clean(text), |text, unit| text.replace(unit, &unit.replace(' ', GLUE)));
        let heading = format!("{heading}  ");
        let indent = " ".repeat(heading.len());
        let options = textwrap::Options::new(COLUMNS - heading.len())
            .word_splitter(textwrap::WordSplitter::NoHyphenation);
        for (index, line) in textwrap::wrap(&text, options).iter().enumerate() {
            self.print(&[
                (style, if index == 0 { &heading } else { &indent }),
                (PLAIN, &line.replace(GLUE, " ")),
            ]);
        }
    }

    pub fn gap(&mut self) {
        self.text.push('\n');
    }

    pub fn finish(self) -> String {
        self.text
    }
}

/// `text`, which is clean, padded on the right to `columns`.
pub fn pad(text: &str, columns: usize) -> String {
    format!("{text}{}", " ".repeat(columns.saturating_sub(text.width())))
}
