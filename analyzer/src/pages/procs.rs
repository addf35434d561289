//! The tree of processes.

use memshim_analysis::caveats::Warnings;
use memshim_analysis::document::Column::{Figure, Text};
use memshim_analysis::document::{Cell, Document, Section, Table};
use memshim_analysis::resident::tree::{Member, Tree};
use memshim_analysis::words;
use memshim_analysis::words::units::{counted, duration, seconds};
use memshim_trace::resident::Sample;

pub fn page(tree: &Tree, shown: &[&Member], warnings: &Warnings) -> Document {
    let rows = shown.iter().map(|member| {
        let [rss, pss, private] = resident(member.highest.as_ref());
        let lived = duration(seconds(member.ended_ns.saturating_sub(member.started_ns)));
        let ending = words::ending(member.ending, warnings.state);
        [Cell::id(member.pid), rss, pss, private, lived.into(), ending.into(), name(member)]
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
    let hidden = (tree.members.len() - shown.len()) as u64;
    let more = format!("and {} (--top shows more)", counted(hidden, "other process"));
    let section = Section::new("PROCESSES", words::tree_total(tree.peak()))
        .table(Table::new(columns, rows))
        .remark_if((hidden > 0).then_some(more))
        .remark("Each row is the process's own highest sample, so the rows do not add up.");
    std::iter::once(section).chain(super::notes(warnings)).collect()
}

/// RSS, PSS and private bytes.
pub fn resident(sample: Option<&Sample>) -> [Cell; 3] {
    let shares = sample.and_then(|sample| sample.shares);
    let figures = [
        sample.map(|sample| sample.rss_bytes),
        shares.map(|shares| shares.pss_bytes),
        shares.map(|shares| shares.private_bytes),
    ];
    figures.map(|bytes| bytes.map_or("-".into(), |bytes| Cell::bytes(bytes, false)))
}

/// The process's name, indented by its depth in the tree.
pub fn name(member: &Member) -> Cell {
    let name = member.name.clone().unwrap_or_else(|| words::command(&member.command));
    format!("{}{name}", "  ".repeat(member.depth.min(8))).into()
}
