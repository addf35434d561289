//! The report as one self-contained HTML page.

mod data;

use askama::Template;
use memshim_analysis::document::{Column, Part, Section, Tone};
use memshim_analysis::views::report_data::ReportData;
use memshim_analysis::words::fit;

use super::svg::{MARK, css_colour};
use crate::pages::report::{self, Report};

const MAX_BYTES: usize = 4_500_000;
const MAX_FINDINGS: usize = 100;

/// After this many halvings, the page is written however large it is.
const MAX_HALVINGS: u32 = 8;

#[derive(Template)]
#[template(path = "index.html")]
struct Page<'a> {
    report: Report,
    /// Each file's name, and its content if there is room for it.
    charts: Vec<(&'a str, Option<&'a str>)>,
    /// JSON with every `<` escaped, so that it cannot end the script element.
    data: String,
}

fn class_of(section: &Section) -> &'static str {
    match section.tone {
        Tone::Plain => "plain",
        Tone::Bad => "bad",
        Tone::Good => "good",
        Tone::Doubtful => "doubtful",
    }
}

/// The fullest page that is not too large. Each try halves its tables, charts and timelines.
pub fn render(data: &ReportData<'_>, charts: &[(&str, String)]) -> anyhow::Result<String> {
    // Without a leak, leaks.svg only repeats memory.svg.
    let has_leak = data.summary.leaks().next().is_some();
    let charts = charts.iter().filter(|(name, _)| *name != "leaks.svg" || has_leak);
    let mut halvings = 0;
    loop {
        let mut room_bytes = (MAX_BYTES / 2) >> halvings;
        let charts = charts.clone().map(|(name, svg)| {
            let left = room_bytes.checked_sub(svg.len()).inspect(|left| room_bytes = *left);
            (*name, left.map(|_| svg.as_str()))
        });
        let mut report = report::page(data, 256 >> halvings);
        report.findings.truncate(MAX_FINDINGS);
        let script_data = data::all(data, halvings).to_string().replace('<', "\\u003c");
        let page = Page { report, charts: charts.collect(), data: script_data }.render()?;
        if page.len() <= MAX_BYTES || halvings == MAX_HALVINGS {
            return Ok(page);
        }
        halvings += 1;
    }
}
