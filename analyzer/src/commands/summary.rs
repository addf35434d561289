//! `memanalyze TRACE...`.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, anyhow, bail};

use crate::cli::View;
use crate::findings::dossier::Dossier;
use crate::findings::{Question, Summary, Symbols};
use crate::render::{self, svg::Charts};

const DEFAULT_ROWS: usize = 10;

/// Each trace is judged by itself, since hosts share neither clocks nor pids. The text and the
/// charts then show the one in the worst trouble. The text goes to `file`, or else to standard output.
pub fn summarize(paths: &[PathBuf], view: &View, file: Option<File>) -> anyhow::Result<()> {
    let table = &view.table;
    let question =
        Question { pid: table.pid, pool: table.pool, fold_imports: !(view.imports || table.json) };
    let (mut all, mut worst) = (Vec::<(_, Summary)>::new(), None::<(usize, _)>);
    for path in paths {
        let trace = super::open(path, table.pid.filter(|_| paths.len() == 1))?;
        let summary = super::waiting("judging", || Summary::of(&trace, question));
        if all.iter().any(|(_, other)| other.run_id.is_some() && other.run_id == summary.run_id) {
            bail!("{path:?} is of the same run as an earlier file\nhelp: give each trace once");
        }
        if worst.as_ref().is_none_or(|(at, _)| summary.gravity() > all[*at].1.gravity()) {
            worst = Some((all.len(), trace));
        }
        all.push((path.as_path(), summary));
    }
    let Some((index, trace)) = worst else { bail!("no trace was given") };
    let (path, summary) = &all[index];
    if let Some(pid) = table.pid.filter(|_| summary.processes.is_empty()) {
        bail!("no trace has a process {pid}\nhelp: without --pid, the summary lists the processes");
    }

    let rows = table.top.unwrap_or(DEFAULT_ROWS);
    let style =
        render::text::Style { rows, colour: file.is_none() && super::wants_colour(), trace: path };
    let text = match view.site {
        _ if table.json => render::json::summaries(&all, table.top.unwrap_or(usize::MAX)),
        None => render::text::hosts(&all, &style) + &render::text::summary(summary, &style),
        Some(number) => {
            let detail = summary.site(number).ok_or_else(|| {
                anyhow!(
                    "{path:?} has no site {number}\nhelp: take a number from the summary's tables"
                )
            })?;
            render::text::site(&detail, &style)
        }
    };
    match file {
        Some(mut file) => file.write_all(text.as_bytes()).context("cannot write the summary")?,
        None => super::print(&text)?,
    }
    let Some(folder) = &table.svg else { return Ok(()) };
    let charts = super::waiting("drawing", || {
        Charts::all(&Dossier::of(&trace, summary, &Symbols::of(&trace), question), rows)
    })?;
    if charts.files.is_empty() {
        bail!(
            "there is nothing to chart: no allocation was recorded\nhelp: check --pool and --pid, if given"
        );
    }
    super::write_files(folder, &charts.files)
}
