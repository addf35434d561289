//! `memanalyze TRACE`.

use std::io::IsTerminal;
use std::path::Path;

use anyhow::{anyhow, bail};

use crate::cli::View;
use crate::findings::{Question, Summary};
use crate::render;

const DEFAULT_ROWS: usize = 10;

pub fn summarize(path: &Path, view: &View) -> anyhow::Result<()> {
    let trace = memshim_recorder::open(path).map_err(|error| anyhow!("{path:?} {error}"))?;
    let question =
        Question { pid: view.pid, pool: view.pool, fold_imports: !(view.imports || view.json) };
    let summary = Summary::of(&trace, question);
    if let (Some(pid), true) = (view.pid, summary.processes.is_empty()) {
        bail!(
            "{path:?} has no process {pid}\nhelp: without --pid, the summary lists the processes"
        );
    }

    let rows = view.top.unwrap_or(DEFAULT_ROWS);
    let style = render::text::Style { rows, colour: wants_colour(), trace: path };
    let text = match view.site {
        _ if view.json => render::json::summary(&summary, view.top.unwrap_or(usize::MAX)),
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

    if let Some(folder) = &view.svg {
        let charts = render::svg::charts(&summary, rows)?;
        let written = std::fs::create_dir_all(folder).and_then(|()| {
            charts.iter().try_for_each(|(name, svg)| std::fs::write(folder.join(name), svg))
        });
        written.map_err(|error| {
            anyhow!("cannot write charts into {folder:?}: {error}\nhelp: give --svg a folder that can be written")
        })?;
        let names: Vec<_> = charts.iter().map(|(name, _)| *name).collect();
        eprintln!("memanalyze: wrote {} into {folder:?}", names.join(", "));
    }
    Ok(())
}

fn wants_colour() -> bool {
    std::io::stdout().is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}
