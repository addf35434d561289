//! Resident memory: one process's books, and the tree of processes.

use super::grid::Column::{Figure, Text};
use super::grid::grid;
use super::page::{DOUBTFUL, FAINT, PLAIN, Page, STRONG};
use crate::findings::Warnings;
use crate::findings::resident::books::Books;
use crate::findings::resident::tree::{Member, Total};
use crate::render::units::{counted, duration, seconds, size};
use crate::render::words;

pub fn books(page: &mut Page, books: &Books) {
    page.gap();
    page.paragraph(
        STRONG,
        "RESIDENT",
        &format!(
            "{} at its highest sample, at {}",
            size(books.rss_bytes),
            duration(seconds(books.at_ns))
        ),
    );
    let (rest, sign) = match books.unexplained_bytes {
        ..0 => ("allocated, but not resident", "-"),
        _ => ("libraries' data, stacks, the rest", ""),
    };
    let parts = [
        ("files and shared memory", "", books.file_bytes),
        ("heap in use", "~", Some(books.heap_bytes)),
        ("heap, free but not given back", "~", books.heap_free_bytes),
        ("Python's small objects", "~", Some(books.python_bytes).filter(|bytes| *bytes > 0)),
        ("memshim's own tables and ring", "~", books.memshim_bytes),
        (rest, &format!("~{sign}"), Some(books.unexplained_bytes.unsigned_abs())),
    ];
    for (name, mark, bytes) in
        parts.into_iter().filter_map(|(name, mark, bytes)| Some((name, mark, bytes?)))
    {
        page.line(&[(PLAIN, &format!("  {name:<34}{:>11}", format!("{mark}{}", size(bytes))))]);
    }
}

pub fn procs(
    (shown, hidden): (&[&Member], usize),
    peak: Option<Total>,
    warnings: &Warnings,
    colour: bool,
) -> String {
    let mut page = Page::new(colour);
    page.paragraph(STRONG, "PROCESSES", &words::tree_total(peak));
    page.gap();
    let cells = shown.iter().map(|member| {
        let shares = member.highest.and_then(|sample| sample.shares);
        let figures = [
            member.highest.map(|sample| sample.rss_bytes),
            shares.map(|all| all.pss_bytes),
            shares.map(|all| all.private_bytes),
        ];
        let [rss, pss, private] = figures.map(|bytes| bytes.map_or("-".into(), size));
        let name = member.name.clone().unwrap_or_else(|| words::command(&member.command));
        let lived = duration(seconds(member.ended_ns.saturating_sub(member.started_ns)));
        [
            member.pid.to_string(),
            rss,
            pss,
            private,
            lived,
            words::ending(member.ending, warnings.state),
            format!("{}{name}", "  ".repeat(member.depth.min(8))),
        ]
    });
    let columns = [
        ("pid", Figure),
        ("RSS", Figure),
        ("PSS", Figure),
        ("private", Figure),
        ("lived", Figure),
        ("ended", Text),
        ("process", Text),
    ];
    grid(&mut page, columns, cells);
    if hidden > 0 {
        page.line(&[(
            FAINT,
            &format!("  and {} (--top shows more)", counted(hidden as u64, "other process")),
        )]);
    }
    page.line(&[(
        FAINT,
        "  Each row is the process's own highest sample, so the rows do not add up.",
    )]);
    for note in words::warnings(warnings) {
        page.gap();
        page.paragraph(DOUBTFUL, "NOTE", &note);
    }
    page.finish()
}
