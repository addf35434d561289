//! A kill, and the causes that look like leaks.

use super::page::{BAD, DOUBTFUL, FAINT, Page};
use super::verdict::{held_by, made_at};
use crate::findings::resident::copies::Source;
use crate::findings::{Ending, Summary};
use crate::render::cause_words;
use crate::render::units::{duration, seconds, size};
use crate::render::words;

fn headline(page: &mut Page, heading: &str, text: &str) {
    page.gap();
    page.paragraph(BAD, heading, text);
    page.gap();
}

pub fn kill(page: &mut Page, summary: &Summary) {
    if summary.ending == Some(Ending::Unknown) {
        page.gap();
        page.paragraph(
            DOUBTFUL,
            "NOTE",
            "The job did not say how it ended: by a signal, or by an exit that libc did not see. \
             `memanalyze run` would know.",
        );
    }
    let Some(kill) = &summary.kill else { return };
    headline(page, "KILLED", &cause_words::kill(kill));
    if let Some(sample) = cause_words::last_sample(kill) {
        page.paragraph(FAINT, "  last seen", &sample);
    }
    let copies = summary
        .copies
        .first()
        .map(|_| "the workers' copies of their parent's memory (see below)".to_owned());
    let line = kill.growing.as_ref().map(|growing| {
        format!(
            "{} in pid {} gained {} of {} in the last {}",
            words::subject(&growing.place, 50),
            growing.pid,
            size(growing.bytes),
            growing.pool,
            duration(seconds(kill.at_ns - growing.since_ns))
        )
    });
    let holes = summary.fragmentation.first().map(|_| "the heap's holes (see below)".to_owned());
    let growing = line
        .into_iter()
        .chain(copies)
        .chain(holes)
        .reduce(|first, more| format!("{first}; and {more}"));
    page.paragraph(FAINT, "  growing  ", growing.as_deref().unwrap_or("no line, by 1 MiB or more"));
}

pub fn diagnoses(page: &mut Page, summary: &Summary, rows: usize) {
    let named = |pid: u32| (summary.processes.len() > 1).then_some(pid);
    for workers in summary.copies.chunk_by(|a, b| a.parent == b.parent).take(rows) {
        headline(page, "COPY-ON-WRITE", &cause_words::copies(workers));
        let source =
            workers.iter().filter_map(|worker| worker.source.as_ref()).max_by_key(|source| {
                match source {
                    Source::Line(_, bytes) => *bytes,
                    Source::Imports => 0,
                }
            });
        match source {
            Some(Source::Line(place, bytes)) => {
                made_at(page, place, None);
                page.paragraph(
                    FAINT,
                    "  evidence",
                    &format!("~{} of that line's pages had become one worker's own", size(*bytes)),
                );
            }
            _ => page.paragraph(FAINT, "  made at ", "imports"),
        }
        page.paragraph(FAINT, "  try     ", cause_words::copies_advice(source));
    }
    for found in summary.fragmentation.iter().take(rows) {
        let process = named(found.pid).map(|pid| format!("in pid {pid}, ")).unwrap_or_default();
        headline(page, "FRAGMENTED", &format!("{process}{}", cause_words::fragmentation(found)));
        if let Some(pins) = &found.pins {
            let text = format!(
                "{} {}, in the holes that large blocks leave",
                words::subject(&pins.place, 50),
                words::keeps(pins)
            );
            page.paragraph(FAINT, "  because ", &text);
            made_at(page, &pins.place, None);
            held_by(page, pins.holder.as_ref());
        }
        page.paragraph(FAINT, "  try     ", cause_words::FRAGMENTATION_ADVICE);
    }
    for cycle in summary.cycles.iter().take(rows) {
        headline(page, "CYCLE", &cause_words::cycle(cycle));
        made_at(page, &cycle.place, named(cycle.pid));
        held_by(page, cycle.holder.as_ref());
        page.paragraph(FAINT, "  try     ", cause_words::CYCLE_ADVICE);
    }
}

pub fn recurring(page: &mut Page, summary: &Summary, rows: usize) {
    for found in summary.recurring.iter().take(rows.min(3)) {
        let holder = found
            .holder
            .as_ref()
            .map(|holder| format!(" It is held by {}.", cause_words::holder(holder)));
        page.gap();
        page.paragraph(
            DOUBTFUL,
            "NOTE",
            &format!("{}{}", cause_words::recurring(found), holder.unwrap_or_default()),
        );
    }
}
