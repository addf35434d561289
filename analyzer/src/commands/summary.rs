//! `memanalyze TRACE`.

use std::path::Path;

use anyhow::{anyhow, bail};

use crate::cli::View;
use crate::findings::resident::tree::Tree;
use crate::findings::tensors::step::Step;
use crate::findings::tensors::{Subject, modules, operators};
use crate::findings::{Question, Summary, Symbols};
use crate::render::{self, svg::Charts};

const DEFAULT_ROWS: usize = 10;

pub fn summarize(path: &Path, view: &View) -> anyhow::Result<()> {
    let table = &view.table;
    let question =
        Question { pid: table.pid, pool: table.pool, fold_imports: !(view.imports || table.json) };
    let trace = super::open(path, table.pid)?;
    let summary = Summary::of(&trace, question);

    let rows = table.top.unwrap_or(DEFAULT_ROWS);
    let style = render::text::Style { rows, colour: super::wants_colour(), trace: path };
    let text = match view.site {
        _ if table.json => render::json::summary(&summary, table.top.unwrap_or(usize::MAX)),
        None => render::text::summary(&summary, &style),
        Some(number) => {
            let detail = summary.site(number).ok_or_else(|| {
                anyhow!(
                    "{path:?} has no site {number}\nhelp: take a number from the summary's tables"
                )
            })?;
            render::text::site(&detail, &style)
        }
    };
    super::print(&text)?;
    let Some(folder) = &table.svg else { return Ok(()) };
    let Some(main) = summary.main_process().filter(|main| !main.pools.is_empty()) else {
        bail!(
            "there is nothing to chart: no allocation was recorded\nhelp: check --pool and --pid, if given"
        );
    };
    let mut charts = Charts::new(main.command.clone(), &summary.warnings, true);
    charts.summary(&summary, main, rows)?;
    if summary.processes.len() > 1 {
        charts.processes(&Tree::of(&trace), None)?;
    }
    let symbols = Symbols::of(&trace);
    if let Some(subject) = Subject::of(&trace, &symbols, Some(main.pid), table.pool)
        .filter(|subject| subject.kind().holds_tensors())
    {
        charts.step(|| Step::of(&subject, None))?;
        charts.modules(&modules::of(&subject), usize::MAX)?;
        charts.operators(&operators::of(&subject), rows)?;
    }
    super::write_charts(folder, &charts.files)
}
