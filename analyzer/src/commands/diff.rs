//! `memanalyze diff OLD NEW`.

use std::path::Path;

use anyhow::{anyhow, bail};

use crate::cli::Table;
use crate::findings::diff::Diff;
use crate::findings::{Question, Summary};
use crate::render::{self, svg::Charts};

const DEFAULT_ROWS: usize = 15;

pub fn diff(paths: [&Path; 2], table: &Table) -> anyhow::Result<()> {
    if table.pid.is_some() {
        bail!(
            "two runs have no pid in common\nhelp: leave out --pid; the main process of each is compared"
        );
    }
    let question = Question { pid: None, pool: table.pool, fold_imports: true };
    let summarize = |path| {
        super::open(path, None)
            .map(|trace| super::waiting("judging", || Summary::of(&trace, question)))
    };
    let (old, new) = (summarize(paths[0])?, summarize(paths[1])?);
    let diff = Diff::of([&old, &new]).ok_or_else(|| {
        anyhow!(
            "{:?} has no process\nhelp: it was cut short; record again",
            paths[usize::from(!old.processes.is_empty())]
        )
    })?;
    super::print(&match table.json {
        true => render::json::diff(&diff, table.top.unwrap_or(usize::MAX)),
        false => render::text::diff(
            &diff,
            paths,
            table.top.unwrap_or(DEFAULT_ROWS),
            super::wants_colour(),
        ),
    })?;
    let mut charts = Charts::new(new.command.clone(), &new.warnings, table.svg.is_some());
    charts.diff(&diff)?;
    table.svg.as_ref().map_or(Ok(()), |folder| super::write_files(folder, &charts.files))
}
