//! `memanalyze TRACE...`.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, anyhow, bail};
use memshim_analysis::document::Document;
use memshim_analysis::json::summary::JobSummary;
use memshim_analysis::sites::Symbols;
use memshim_analysis::views::report_data::ReportData;
use memshim_analysis::views::site;
use memshim_analysis::{Filter, Job};

use super::{input, output, progress};
use crate::cli::View;
use crate::render::svg::Charts;
use crate::{pages, render};

const DEFAULT_ROWS: usize = 10;

/// The JSON has all the traces. The text and the charts show the one in the worst trouble. The text
/// goes to `file`, or else to standard output.
pub fn summarize(paths: &[PathBuf], view: &View, file: Option<File>) -> anyhow::Result<()> {
    let table = &view.table;
    let fold_imports = !(view.imports || table.json);
    let filter = Filter { pid: table.pid, pool: table.pool, fold_imports, top: table.top };
    let (job, rows) = (input::job(paths, filter)?, table.top.unwrap_or(DEFAULT_ROWS));
    let text = if table.json {
        output::json(&JobSummary::of(&job))?
    } else {
        render::text::render(
            &page(&job, view.site, rows)?,
            file.is_none() && output::wants_colour(),
        )
    };
    match file {
        Some(mut file) => file.write_all(text.as_bytes()).context("cannot write the summary")?,
        None => output::print(text.as_bytes())?,
    }

    let (Some(folder), (_, summary, trace)) = (&table.svg, job.worst()) else { return Ok(()) };
    let charts = progress::waiting("drawing", || {
        Charts::all(&ReportData::of(trace, summary, &Symbols::of(trace), filter), rows)
    })?;
    if charts.files.is_empty() {
        bail!(
            "there is nothing to chart: no allocation was recorded\n\
             help: check --pool and --pid, if given"
        );
    }
    output::write_files(folder, &charts.files)
}

fn page(job: &Job, site: Option<usize>, rows: usize) -> anyhow::Result<Document> {
    let (path, summary, _) = job.worst();
    let Some(number) = site else {
        let hosts = pages::hosts::section(job).into_iter();
        return Ok(hosts.chain(pages::summary::page(summary, path, rows)).collect());
    };
    let detail = site::of(summary, number).ok_or_else(|| {
        anyhow!("{path:?} has no site {number}\nhelp: take a number from the summary's tables")
    })?;
    Ok(pages::site::page(&detail, &summary.view(rows)))
}
