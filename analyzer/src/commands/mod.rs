//! What each command does. Only these print.

pub mod doctor;
pub mod gpus;
pub mod procs;
mod progress;
pub mod run;
pub mod seal;
pub mod summary;
pub mod tensors;

use std::io::{self, IsTerminal, Write};
use std::path::Path;

use anyhow::{Context, anyhow, bail};
use memshim_trace::model::Trace;
use progress::waiting;

pub fn complain(error: &anyhow::Error) {
    _ = writeln!(io::stderr(), "memanalyze: {error:#}");
}

/// A reader that has seen enough, as `head` has, is no error.
fn print(text: &str) -> anyhow::Result<()> {
    match io::stdout().lock().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other.context("cannot write to standard output"),
    }
}

/// The trace, which must have process `pid` if that is given.
fn open(path: &Path, pid: Option<u32>) -> anyhow::Result<Trace> {
    let bytes =
        std::fs::metadata(path).ok().filter(std::fs::Metadata::is_file).map(|file| file.len());
    let trace = progress::with_bar("reading", bytes, |bar| {
        memshim_recorder::open(path, &|at| bar.set_position(at))
    });
    let trace = trace.map_err(|error| anyhow!("{path:?} {error}"))?;
    if let Some(pid) =
        pid.filter(|pid| trace.programs.iter().all(|program| program.identity.pid != *pid))
    {
        bail!(
            "{path:?} has no process {pid}\nhelp: without --pid, the summary lists the processes"
        );
    }
    Ok(trace)
}

fn write_charts(folder: &Path, charts: &[(&str, String)]) -> anyhow::Result<()> {
    if charts.is_empty() {
        _ = writeln!(io::stderr(), "memanalyze: there is nothing to chart");
        return Ok(());
    }
    let written = std::fs::create_dir_all(folder).and_then(|()| {
        charts.iter().try_for_each(|(name, svg)| std::fs::write(folder.join(name), svg))
    });
    written.map_err(|error| {
        anyhow!("cannot write charts into {folder:?}: {error}\nhelp: give --svg a folder that can be written")
    })?;
    let names: Vec<_> = charts.iter().map(|(name, _)| *name).collect();
    _ = writeln!(io::stderr(), "memanalyze: wrote {} into {folder:?}", names.join(", "));
    Ok(())
}

fn wants_colour() -> bool {
    io::stdout().is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}
