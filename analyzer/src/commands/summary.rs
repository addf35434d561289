//! `memanalyze TRACE`.

use std::path::Path;

use anyhow::anyhow;

use crate::cli::View;
use crate::findings::{Question, Summary};
use crate::render;

const DEFAULT_ROWS: usize = 10;

pub fn summarize(path: &Path, view: &View) -> anyhow::Result<()> {
    let table = &view.table;
    let question =
        Question { pid: table.pid, pool: table.pool, fold_imports: !(view.imports || table.json) };
    let summary = Summary::of(&super::open(path, table.pid)?, question);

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
    match &table.svg {
        Some(folder) => super::write_charts(folder, &render::svg::charts(&summary, rows)?),
        None => Ok(()),
    }
}
