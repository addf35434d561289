//! The summary for a terminal: the verdict first, then the figures behind it.

mod causes;
mod checks;
mod diff;
mod doctor;
mod gpus;
mod grid;
mod hosts;
mod out_of_memory;
mod page;
mod resident;
mod tables;
mod tensors;
mod verdict;

use std::path::Path;

pub use checks::checks;
pub use diff::diff;
pub use doctor::doctor;
pub use gpus::gpus;
pub use hosts::hosts;
use memshim_trace::model::State;
use memshim_trace::steps::Signal;
use page::{COLUMNS, DOUBTFUL, FAINT, PLACE, PLAIN, Page, STRONG};
pub use page::{Passage, Tone};
pub use resident::procs;
pub use tensors::Sheet;
use unicode_width::UnicodeWidthStr;

use super::units::{count, size};
use super::{tensor_words, words};
use crate::findings::{SiteDetail, Summary};

pub struct Style<'a> {
    /// The most rows in a table.
    pub rows: usize,
    pub colour: bool,
    pub trace: &'a Path,
}

pub fn summary(summary: &Summary, style: &Style<'_>) -> String {
    let mut page = Page::new(style.colour);
    heading(&mut page, summary);
    findings(&mut page, summary, style.rows);
    let Some(main) = summary.main_process() else { return page.finish() };
    tables::processes(&mut page, summary, style.rows);
    tables::pools(&mut page, main, summary.processes.len() > 1);
    if let Some(books) = &main.books {
        resident::books(&mut page, books);
    }

    let telling = main.telling_pools();
    for pool in &telling {
        let title = format!("{}: {}", pool.pool, words::peak(pool));
        page.gap();
        page.paragraph(STRONG, "PEAK", &title);
        if let Some(alive) = pool.peak_tensors.as_ref().filter(|alive| !alive.tensors.is_empty()) {
            tensors::explain(&mut page, alive);
        }
        tables::contents(
            &mut page,
            (pool.pool, pool.estimated, pool.is_sampled),
            &pool.peak,
            summary,
            style.rows,
        );
    }
    let moment = match main.ending {
        _ if main.script_ended => "ALIVE WHEN THE SCRIPT ENDED",
        None if summary.warnings.state == State::Recording => "ALIVE NOW",
        _ => "ALIVE AT THE LAST EVENT",
    };
    for pool in &telling {
        let title = format!(
            "{}: {}{}",
            pool.pool,
            words::about(pool.estimated),
            size(pool.live.total.bytes)
        );
        page.gap();
        page.paragraph(STRONG, moment, &title);
        tables::contents(
            &mut page,
            (pool.pool, pool.estimated, pool.is_sampled),
            &pool.live,
            summary,
            style.rows,
        );
    }
    next(&mut page, summary, style.trace);
    page.finish()
}

/// The top of the summary, for outputs that lay text out by themselves.
pub fn passages(summary: &Summary, rows: usize) -> Vec<Passage> {
    let mut page = Page::new(false);
    findings(&mut page, summary, rows);
    page.passages
}

fn findings(page: &mut Page, summary: &Summary, rows: usize) {
    causes::kill(page, summary);
    out_of_memory::post_mortems(page, summary, rows);
    for warning in words::warnings(&summary.warnings) {
        page.gap();
        page.paragraph(DOUBTFUL, "NOTE", &warning);
    }
    if summary.processes.is_empty() {
        return;
    }
    // Whatever is wrong comes before "no leak".
    let mut parts = [verdict::verdict, causes::diagnoses, causes::recurring];
    if summary.leaks.is_empty() {
        parts.swap(0, 1);
    }
    parts.into_iter().for_each(|part| part(page, summary, rows));
    out_of_memory::retries(page, summary, rows);
}

fn heading(page: &mut Page, summary: &Summary) {
    let facts = words::facts(summary);
    let command = words::clean(&words::command(&summary.command));
    if command.width() + 3 + facts.len() <= COLUMNS {
        page.line(&[
            (STRONG, &command),
            (PLAIN, if command.is_empty() { "" } else { "   " }),
            (PLAIN, &facts),
        ]);
    } else {
        page.line(&[(STRONG, &command)]);
        page.line(&[(PLAIN, &facts)]);
    }
    if let Some((signal, _)) = summary.steps.filter(|(signal, _)| *signal != Signal::Optimizer) {
        page.line(&[(
            FAINT,
            &format!("With no optimizer, a step is {}.", tensor_words::signal(signal).1),
        )]);
    }
}

fn next(page: &mut Page, summary: &Summary, trace: &Path) {
    let trace =
        trace.to_str().filter(|path| path.len() <= 40 && !path.contains(' ')).unwrap_or("TRACE");
    let mut hints = vec![
        (format!("{trace} --site 1"), "the whole stack of site 1"),
        (format!("report {trace} -o report"), "a page to explore and to share, with charts"),
    ];
    if summary
        .processes
        .iter()
        .flat_map(|process| &process.pools)
        .any(|pool| pool.peak_tensors.is_some())
    {
        hints.push((
            format!("live {trace}"),
            "the tensors at the peak; see also ops, modules and steps",
        ));
    }
    if summary.processes.iter().filter(|process| !process.is_minor()).count() > 1 {
        hints.push((format!("{trace} --pid PID"), "these tables for another process"));
        hints.push((
            format!("procs {trace}"),
            "what each process has to itself, and the true total",
        ));
    }
    if !summary.gpus.is_empty() {
        hints.push((format!("gpus {trace}"), "what else is on each GPU"));
    }
    page.gap();
    page.line(&[(STRONG, "NEXT")]);
    for (arguments, purpose) in hints {
        page.line(&[
            (PLAIN, &format!("  memanalyze {arguments:<0$}", trace.len() + 19)),
            (FAINT, purpose),
        ]);
    }
}

pub fn site(detail: &SiteDetail<'_>, style: &Style<'_>) -> String {
    let (mut page, place) = (Page::new(style.colour), detail.place);
    page.line(&[(STRONG, &format!("SITE {}  ", place.number)), (PLACE, &words::line(place))]);
    for leak in &detail.leaks {
        verdict::in_full(&mut page, leak, true);
    }
    page.gap();
    page.line(&[(
        STRONG,
        &format!(
            "{:<28}{:>14}{:>12}{:>14}{:>12}",
            "HOLDS", "at the peak", "blocks", "at the end", "blocks"
        ),
    )]);
    for share in &detail.shares {
        let [peak, live] = [share.at_peak, share.live]
            .map(|held| format!("{:>14}{:>12}", size(held.bytes), count(held.blocks)));
        page.line(&[(
            PLAIN,
            &format!("  pid {:<8}{:<14}{peak}{live}", share.pid, share.pool.to_string()),
        )]);
    }
    page.gap();
    page.paragraph(STRONG, "STACK", "of most of its bytes, outermost call first");
    if place.outer_frames_left_out {
        page.line(&[(FAINT, "  (outer frames left out: the stack is too deep)")]);
    }
    for frame in &place.stack {
        let name = words::fit_end(&frame.qualified_name, 40);
        let line = words::fit_end(&words::frame(&frame.file, frame), COLUMNS - 6 - name.width());
        page.line(&[
            (if frame.source.is_some() { PLACE } else { PLAIN }, &format!("  {line}")),
            (FAINT, &format!(" in {name}")),
        ]);
        if let Some(source) = &frame.source {
            page.line(&[(PLAIN, &format!("      {source}"))]);
        }
    }
    if let Some(operator) = &place.operator {
        page.line(&[(PLAIN, &format!("  {operator}"))]);
    }
    page.finish()
}
