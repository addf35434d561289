//! `memanalyze procs TRACE`.

use std::path::Path;

use crate::cli::Table;
use crate::findings::Warnings;
use crate::findings::resident::tree::Tree;
use crate::render::{self, svg::Charts};

const DEFAULT_ROWS: usize = 40;

pub fn procs(path: &Path, table: &Table) -> anyhow::Result<()> {
    let trace = super::open(path, table.pid)?;
    let (tree, warnings) = (Tree::of(&trace), Warnings::of(&trace));
    let shown = tree.largest(
        table.pid,
        table.top.unwrap_or(if table.json { usize::MAX } else { DEFAULT_ROWS }),
    );
    super::print(&match table.json {
        true => render::json::procs(&shown, tree.peak(), &warnings),
        false => render::text::procs(
            (&shown, tree.members.len() - shown.len()),
            tree.peak(),
            &warnings,
            super::wants_colour(),
        ),
    })?;
    let command = tree.members.first().map(|root| root.command.clone()).unwrap_or_default();
    let mut charts = Charts::new(command, &warnings, table.svg.is_some());
    charts.processes(&tree, table.pid)?;
    table.svg.as_ref().map_or(Ok(()), |folder| super::write_files(folder, &charts.files))
}
