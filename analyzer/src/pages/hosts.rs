//! Several traces side by side.

use memshim_analysis::document::Column::{Figure, Path, Text};
use memshim_analysis::document::{Cell, Section, Table};
use memshim_analysis::words::units::size;
use memshim_analysis::{Job, Summary, words};

/// The table with a row for each trace, or `None` if there is only one trace.
pub fn section(job: &Job) -> Option<Section> {
    if job.summaries.len() < 2 {
        return None;
    }
    let has_notes = |summary: &Summary| !words::warnings(&summary.warnings).is_empty();
    let rows = job.summaries.iter().map(|(path, summary)| {
        let largest = summary.main_process().and_then(|main| main.primary_pools().first().copied());
        let peak = largest.map(|pool| {
            format!("{}{} {}", words::about(pool.estimated), size(pool.peak_bytes), pool.pool)
        });
        [
            path.to_string_lossy().into_owned().into(),
            summary.host.clone().into(),
            words::ending(summary.ending, summary.warnings.state).into(),
            summary.steps.map(|(_, steps)| Cell::count(steps)).into(),
            peak.into(),
            format!("{}{}", if has_notes(summary) { "* " } else { "" }, summary.headline()).into(),
        ]
    });
    let columns = [
        ("file", Path),
        ("host", Text),
        ("ended", Text),
        ("steps", Figure),
        ("peak", Figure),
        ("verdict", Text),
    ];
    let star = "* Its own summary has notes on what is missing or estimated.";
    let any_has_notes = job.summaries.iter().any(|(_, summary)| has_notes(summary));
    let shown = words::fit_end(&job.worst().0.to_string_lossy(), 40);
    let section = Section::new("TRACES", "")
        .table(Table::new(columns, rows))
        .remark_if(any_has_notes.then(|| star.into()))
        .remark(format!(
            "The rest is about {shown}. To see another trace in full, pass only that one."
        ));
    Some(section)
}
