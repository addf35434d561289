//! Opens the traces that a command names, and shows progress while that takes long.

use std::path::Path;

use anyhow::{anyhow, bail};
use memshim_analysis::{Filter, Job, read_trace};
use memshim_trace::file::OpenError;
use memshim_trace::model::Trace;

use super::progress;

fn read(path: &Path) -> Result<Trace, OpenError> {
    let file = path.metadata().ok().filter(std::fs::Metadata::is_file);
    progress::with_bar("reading", file.map(|file| file.len()), |bar| {
        read_trace(path, &|bytes| bar.set_position(bytes))
    })
}

const HELP: &str = "help: without --pid, the summary lists the processes";

/// Reads a trace for a command that needs no findings. The trace must have process `pid`, if that
/// is given.
pub fn trace(path: &Path, pid: Option<u32>) -> anyhow::Result<Trace> {
    let trace = read(path).map_err(|error| anyhow!("{path:?} {error}"))?;
    let has = |pid: u32| trace.programs.iter().any(|program| program.identity.pid == pid);
    match pid {
        Some(pid) if !has(pid) => bail!("{path:?} has no process {pid}\n{HELP}"),
        _ => Ok(trace),
    }
}

/// Reads and judges the traces. One of them must have the filter's process, if it names one.
pub fn job(paths: &[impl AsRef<Path>], filter: Filter) -> anyhow::Result<Job> {
    let job = Job::open_with(paths, filter, read, |judge| progress::waiting("judging", judge))?;
    match (filter.pid, paths) {
        _ if job.processes().next().is_some() => Ok(job),
        (Some(pid), [path]) => bail!("{:?} has no process {pid}\n{HELP}", path.as_ref()),
        (Some(pid), _) => bail!("no trace has a process {pid}\n{HELP}"),
        (None, _) => Ok(job),
    }
}
