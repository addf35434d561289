//! `memanalyze run -- CMD...`.

use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, anyhow, bail};
use memshim_recorder::spool::Spool;
use rustix::process::{Pid, Signal};
use signal_hook::consts::{SIGCHLD, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::cli::Run;

const SHIM: &str = "libmemshim.so";

/// How long the recorder gets to finish after the job. The trace can be read either way.
const PATIENCE: Duration = Duration::from_millis(1500);

/// Returns the command's exit code, or 128 plus the signal that killed it.
pub fn run(run: &Run) -> anyhow::Result<u8> {
    let Some((program, arguments)) = run.command.split_first() else {
        bail!("no command was given")
    };
    let from_environment =
        env::var_os("MEMSHIM_OUT").filter(|out| !out.is_empty()).map(PathBuf::from);
    let out = run.output.clone().or(from_environment).unwrap_or("trace.bin".into());
    let mut command = recorded(program, &find_shim()?, &out);
    command.args(arguments);
    let started_unix_s = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs());
    let (pid, status) = supervise(&mut command)?;

    // From here on, no trouble of ours may change the job's exit code.
    let summarized = find_trace(&out, pid, started_unix_s)
        .and_then(|trace| super::summary::summarize(&[trace], &run.view));
    if let Err(error) = summarized {
        super::complain(&error);
    }
    Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}

/// A command that starts a run of its own, which is recorded to `out`.
pub(super) fn recorded(program: &OsStr, shim: &Path, out: &Path) -> Command {
    let [preload, library_path] =
        ["LD_PRELOAD", "LD_LIBRARY_PATH"].map(|name| env::var_os(name).unwrap_or_default());
    let mut command = Command::new(program);
    command.env("MEMSHIM_OUT", out).env_remove("MEMSHIM_RUN");
    command.envs(memshim_recorder::preload::variables(
        shim,
        preload.as_bytes(),
        library_path.as_bytes(),
    ));
    command
}

/// Beside this program in a build folder, or in `../lib` once installed.
pub(super) fn find_shim() -> anyhow::Result<PathBuf> {
    let program = env::current_exe().context("cannot tell where memanalyze is")?;
    let folders =
        [program.parent().map(Path::to_owned), program.ancestors().nth(2).map(|up| up.join("lib"))];
    let mut places = folders.into_iter().flatten().map(|folder| folder.join(SHIM));
    places.find(|place| place.is_file()).ok_or_else(|| {
        anyhow!(
            "cannot find {SHIM} beside {program:?} or in ../lib\n\
             help: install both files with scripts/install"
        )
    })
}

fn supervise(command: &mut Command) -> anyhow::Result<(u32, ExitStatus)> {
    let mut child = command.spawn().map_err(|error| {
        anyhow!(
            "cannot run {:?}: {error}\nhelp: check the name, and that it is on PATH",
            command.get_program()
        )
    })?;
    // Only now, so that the job inherits the signals that we were told to ignore.
    let mut signals = Signals::new([SIGCHLD, SIGINT, SIGQUIT, SIGTERM])?;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok((child.id(), status));
        }
        // Ctrl-C and Ctrl-\ reach the job by themselves. We outlive them to print the summary.
        if signals.wait().any(|signal| signal == SIGTERM) {
            _ = rustix::process::kill_process(Pid::from_child(&child), Signal::TERM);
        }
    }
}

/// The trace that process `pid` began: `out`, or one beside it if another job had that name.
fn find_trace(out: &Path, pid: u32, started_unix_s: u64) -> anyhow::Result<PathBuf> {
    let folder =
        out.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let stem = out.file_stem().unwrap_or_default().as_bytes();
    let names =
        std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.file_name());
    let beside =
        names.filter(|name| name.as_bytes().starts_with(stem)).map(|name| out.with_file_name(name));
    for path in std::iter::once(out.to_owned()).chain(beside) {
        let Some(run) = memshim_recorder::read_run(&path) else { continue };
        if run.root_pid == pid && run.started_unix_s >= started_unix_s {
            let began = Instant::now();
            while Spool::find(&path, &run).is_some() && began.elapsed() < PATIENCE {
                std::thread::sleep(Duration::from_millis(10));
            }
            return Ok(path);
        }
    }
    bail!(
        "the command left no trace at {out:?}\n\
         help: a `memshim:` line above may say why; static and setuid programs cannot be recorded"
    )
}
