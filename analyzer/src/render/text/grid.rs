//! A table whose columns are as wide as their cells, and give way until it fits the page.

use anstyle::Style;
use unicode_width::UnicodeWidthStr;

use super::page::{COLUMNS, FAINT, PLACE, PLAIN, Page, pad};
use crate::render::words::{clean, fit, fit_end};

#[derive(Clone, Copy, PartialEq)]
pub enum Column {
    /// Aligned to the right, and never cut.
    Figure,
    /// Cut at its end.
    Text,
    /// Cut at its start.
    Path,
}

pub fn grid<const N: usize>(
    page: &mut Page,
    columns: [(&str, Column); N],
    rows: impl Iterator<Item = [String; N]>,
) {
    let heading = columns.map(|(name, _)| name.to_owned());
    let rows: Vec<_> =
        std::iter::once(heading).chain(rows.map(|row| row.map(|cell| clean(&cell)))).collect();
    // A column with nothing in it is left out.
    let width = |index: usize| match rows.iter().skip(1).map(|row| row[index].width()).max() {
        Some(0) => 0,
        widest => widest.unwrap_or(0).max(rows[0][index].width()),
    };
    let mut widths: [usize; N] = std::array::from_fn(width);
    while widths.iter().filter(|width| **width > 0).map(|width| width + 2).sum::<usize>() > COLUMNS
    {
        let flexible =
            (0..N).filter(|index| columns[*index].1 != Column::Figure && widths[*index] > 4);
        let Some(widest) = flexible.max_by_key(|index| widths[*index]) else { break };
        widths[widest] -= 1;
    }
    for (number, row) in rows.iter().enumerate() {
        let cell = |index: usize| -> (Style, String) {
            let (text, width) = (&row[index], widths[index]);
            let (style, text) = match columns[index].1 {
                Column::Figure => (PLAIN, format!("{text:>width$}")),
                Column::Text => (PLAIN, pad(&fit(text, width), width)),
                Column::Path => (PLACE, pad(&fit_end(text, width), width)),
            };
            (if number == 0 { FAINT } else { style }, format!("  {text}"))
        };
        let cells: Vec<_> = (0..N).filter(|index| widths[*index] > 0).map(cell).collect();
        page.line(&cells.iter().map(|(style, text)| (*style, text.as_str())).collect::<Vec<_>>());
    }
}
