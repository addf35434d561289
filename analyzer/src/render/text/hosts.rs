//! Several traces side by side.

use std::path::Path;

use super::Style;
use super::grid::{Column, grid};
use super::page::{FAINT, Page, STRONG};
use crate::findings::Summary;
use crate::render::units::{count, size};
use crate::render::{cause_words, words};

/// Nothing for a single trace.
pub fn hosts(all: &[(&Path, Summary)], style: &Style<'_>) -> String {
    let mut page = Page::new(style.colour);
    if all.len() < 2 {
        return page.finish();
    }
    page.line(&[(STRONG, "TRACES")]);
    let rows = all.iter().map(|(path, summary)| {
        let largest = summary.main_process().and_then(|main| main.telling_pools().first().copied());
        let is_whole = words::warnings(&summary.warnings).is_empty();
        [
            path.to_string_lossy().into_owned(),
            summary.host.clone(),
            words::ending(summary.ending, summary.warnings.state),
            summary.steps.map(|(_, steps)| count(steps)).unwrap_or_default(),
            largest
                .map(|pool| {
                    format!(
                        "{}{} {}",
                        words::about(pool.estimated),
                        size(pool.peak_bytes),
                        pool.pool
                    )
                })
                .unwrap_or_default(),
            format!("{}{}", if is_whole { "" } else { "* " }, cause_words::headline(summary)),
        ]
    });
    let columns = [
        ("file", Column::Path),
        ("host", Column::Text),
        ("ended", Column::Text),
        ("steps", Column::Figure),
        ("peak", Column::Figure),
        ("verdict", Column::Text),
    ];
    grid(&mut page, columns, rows);
    if all.iter().any(|(_, summary)| !words::warnings(&summary.warnings).is_empty()) {
        page.line(&[(FAINT, "  * Its own summary has notes on what is missing or estimated.")]);
    }
    let shown = words::fit_end(&style.trace.to_string_lossy(), 40);
    page.line(&[(
        FAINT,
        &format!("  What follows is of {shown}. Give another alone to see it in full."),
    )]);
    page.gap();
    page.finish()
}
