//! What each command does. Only these print.

pub mod check;
pub mod diff;
pub mod doctor;
pub mod export;
pub mod gpus;
mod input;
pub mod procs;
mod progress;
pub mod report;
pub mod run;
pub mod seal;
pub mod summary;
pub mod tensors;
pub mod watch;

use std::io::{self, IsTerminal, Write};
use std::path::Path;

use anyhow::{Context, anyhow, bail};
use memshim_trace::model::Trace;
use progress::waiting;

pub fn complain(error: &anyhow::Error) {
    _ = writeln!(io::stderr(), "memanalyze: {error:#}");
}

pub fn completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut crate::cli::command(), "memanalyze", &mut script);
    print_bytes(&script)
}

fn print(text: &str) -> anyhow::Result<()> {
    print_bytes(text.as_bytes())
}

/// A reader that has seen enough, as `head` has, is no error.
fn print_bytes(bytes: &[u8]) -> anyhow::Result<()> {
    match io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other.context("cannot write to standard output"),
    }
}

/// The trace, which must have process `pid` if that is given.
fn open(path: &Path, pid: Option<u32>) -> anyhow::Result<Trace> {
    let trace = input::read(path).map_err(|error| anyhow!("{path:?} {error}"))?;
    if let Some(pid) =
        pid.filter(|pid| trace.programs.iter().all(|program| program.identity.pid != *pid))
    {
        bail!(
            "{path:?} has no process {pid}\nhelp: without --pid, the summary lists the processes"
        );
    }
    Ok(trace)
}

fn write_files(folder: &Path, charts: &[(&str, String)]) -> anyhow::Result<()> {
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

fn wants_colour() -> bool {
    io::stdout().is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}
