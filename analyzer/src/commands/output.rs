//! Writes to standard output, to standard error and into folders.

use std::io::{self, IsTerminal, Write};
use std::path::Path;

use anyhow::{Context, anyhow};
use memshim_analysis::document::Section;
use serde::Serialize;

use crate::render;
use crate::render::svg::Charts;

pub fn complain(error: &anyhow::Error) {
    _ = writeln!(io::stderr(), "memanalyze: {error:#}");
}

pub fn json(document: &impl Serialize) -> anyhow::Result<String> {
    Ok(serde_json::to_string_pretty(document)? + "\n")
}

pub fn print_json(document: &impl Serialize) -> anyhow::Result<()> {
    print(json(document)?.as_bytes())
}

pub fn print_page(page: &[Section]) -> anyhow::Result<()> {
    print(render::text::render(page, wants_colour()).as_bytes())
}

/// Writes to standard output. A broken pipe, as when `head` has read enough, is not an error.
pub fn print(bytes: &[u8]) -> anyhow::Result<()> {
    match io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other.context("cannot write to standard output"),
    }
}

/// Writes the charts if `--svg` has named a folder.
pub fn write_charts(folder: Option<&Path>, charts: &Charts) -> anyhow::Result<()> {
    folder.map_or(Ok(()), |folder| write_files(folder, &charts.files))
}

pub fn write_files(folder: &Path, charts: &[(&str, String)]) -> anyhow::Result<()> {
    if charts.is_empty() {
        _ = writeln!(io::stderr(), "memanalyze: there is nothing to chart");
        return Ok(());
    }
    let written = std::fs::create_dir_all(folder).and_then(|()| {
        charts.iter().try_for_each(|(name, svg)| std::fs::write(folder.join(name), svg))
    });
    written.map_err(|error| {
        anyhow!("cannot write into {folder:?}: {error}\nhelp: give a folder that can be written")
    })?;
    let names: Vec<_> = charts.iter().map(|(name, _)| *name).collect();
    _ = writeln!(io::stderr(), "memanalyze: wrote {} into {folder:?}", names.join(", "));
    Ok(())
}

pub fn wants_colour() -> bool {
    io::stdout().is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}
