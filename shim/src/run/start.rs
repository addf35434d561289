//! Finds the run that a newly loaded program belongs to, or starts one.

use std::ffi::OsStr;
use std::hash::BuildHasher;
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use memshim_recorder::process::{ProcessKey, boot_id};
use memshim_recorder::spool::{self, Control, Identity, Manifest, RingFile, Spool};
use memshim_recorder::{claim, preload};
use memshim_trace::file::Writer;
use memshim_trace::record::{self, Record};
use memshim_trace::ring::clock::{Clock, Source};

use super::{Run, environment, spawn};
use crate::recording::heap::Mode as Heap;
use crate::say::say;
use crate::symbols::Library;

/// Hands the run down to children: a hash of `MEMSHIM_OUT`, a colon, and the spool. A child that
/// is given another `MEMSHIM_OUT` thus starts a run of its own. With no spool, recording is off.
const RUN_VARIABLE: &str = "MEMSHIM_RUN";

/// The most that is kept of a command line.
const COMMAND_BYTES: u64 = 4096;

/// The trace that the user asked for, as an absolute path.
static OUT: OnceLock<PathBuf> = OnceLock::new();

fn path_in(variable: &str) -> Option<&'static Path> {
    environment::get(variable).map(|value| Path::new(OsStr::from_bytes(value)))
}

fn hash(value: impl std::hash::Hash) -> u64 {
    foldhash::quality::FixedState::default().hash_one(value)
}

fn run_prefix(out: &Path) -> String {
    format!("{:x}:", hash(out))
}

/// The run, and the root's ring if this program has started it. `None` to run untraced.
pub fn start() -> Option<(Run, Option<RingFile>)> {
    // Under an exported LD_PRELOAD, memanalyze would displace the trace that it is about to read.
    if std::env::current_exe().is_ok_and(|program| program.ends_with("memanalyze")) {
        return None;
    }
    let out = path_in("MEMSHIM_OUT").unwrap_or(Path::new("trace.bin"));
    let out = OUT.get_or_init(|| std::path::absolute(out).unwrap_or_else(|_| out.into()));
    let inherited =
        environment::get(RUN_VARIABLE).and_then(|run| run.strip_prefix(run_prefix(out).as_bytes()));
    let driver = [("0", false), ("1", true)];
    // Every program reads the variable, but only the first complains of it.
    if environment::choice("MEMSHIM_DRIVER", driver, inherited.is_none()) == Some(true) {
        crate::hooks::record_driver_calls();
    }
    let started = match inherited {
        Some(b"") => return None,
        Some(spool) => {
            let spool = Spool::at(OsStr::from_bytes(spool).into());
            match spool.control() {
                Ok(control) if control.failure().is_some() => return None,
                Ok(control) if control.recorder_is_alive() => {
                    describe(spool, control).map(|run| (run, None))
                }
                // Another machine, another namespace, or the run is over. Its trace keeps its name.
                _ => new_run(out, claim::claim_beside),
            }
        }
        None => new_run(out, claim::claim),
    };
    let explain = |error: &io::Error| {
        say!(
            "cannot record to {out:?}: {error}; the job runs untraced. \
             Set MEMSHIM_OUT to a file in a folder that can be written and has room"
        );
    };
    started.inspect_err(explain).ok()
}

fn new_run(
    out: &Path,
    claim: fn(&Path) -> io::Result<claim::Claim>,
) -> io::Result<(Run, Option<RingFile>)> {
    let quiet =
        environment::choice("MEMSHIM_QUIET", [("0", false), ("1", true)], true).unwrap_or(false);
    let source = environment::choice(
        "MEMSHIM_CLOCK",
        [("auto", None), ("monotonic", Some(Source::Monotonic))],
        true,
    );
    let limit_bytes = size_limit();
    let (root, now) = (ProcessKey::own()?, SystemTime::now());
    let id = hash((now, root.pid, boot_id(), (&raw const now).addr()));
    let parent = match path_in("MEMSHIM_SPOOL") {
        Some(parent) => std::path::absolute(parent)?,
        None => spool::choose_parent(out.parent().unwrap_or(out)),
    };
    let spool = Spool::create(&parent, id).map_err(|error| {
        io::Error::other(format!("cannot make a folder in {parent:?}: {error}"))
    })?;

    let with_spool = || {
        let clock = Clock::start(source.flatten().unwrap_or_else(Source::best));
        let control =
            Control::create(&spool, Manifest { clock, boot_id: boot_id(), root, limit_bytes })?;
        let run = describe(spool.clone(), control)?;
        let file = RingFile::create(&spool, &run.control, run.identity.clone())?;

        // Last, so that an older trace is moved only for a run that can be recorded.
        let claim::Claim { file: trace, path, older } = claim(out)?;
        let header = Record::Run(record::Run {
            id,
            started_unix_s: now
                .duration_since(SystemTime::UNIX_EPOCH)
                .map_or(0, |since| since.as_secs()),
            root_pid: run.identity.pid,
            spool: spool.path().as_os_str().as_bytes().into(),
            host: std::fs::read("/proc/sys/kernel/hostname")
                .unwrap_or_default()
                .trim_ascii()
                .into(),
            generation: 0,
        });
        let trace_bytes = Writer::create(&trace).append(&[header])?;
        spawn::recorder(&spool, &run.control, (trace, trace_bytes), older.as_deref())?;
        super::wait_until(Duration::from_secs(5), || {
            run.control.recorder().is_some() || run.control.failure().is_some()
        });

        match older {
            _ if path != out => say!("recording to {path:?}, since {out:?} belongs to another run"),
            _ if quiet => {}
            Some(older) => say!("recording to {path:?}; the older file is now {older:?}"),
            None => say!("recording to {path:?}"),
        }
        Ok((run, Some(file)))
    };
    with_spool().inspect_err(|_| _ = spool.remove())
}

/// `MEMSHIM_MAX_SIZE`, or the system's limit on the size of a file if that is lower.
fn size_limit() -> u64 {
    let wanted = environment::get("MEMSHIM_MAX_SIZE").and_then(|value| {
        let bytes = std::str::from_utf8(value).ok().and_then(memshim_trace::size::parse);
        let bytes = bytes.filter(|bytes| *bytes >= 1 << 20);
        if bytes.is_none() {
            let value = value.escape_ascii();
            say!("MEMSHIM_MAX_SIZE={value} is ignored: it takes a size from 1M up, such as 2GiB");
        }
        bytes
    });
    let allowed = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
    wanted.unwrap_or(1 << 30).min(allowed.unwrap_or(u64::MAX))
}

fn describe(spool: Spool, control: Control) -> io::Result<Run> {
    let mut command = Vec::with_capacity(COMMAND_BYTES as usize);
    std::fs::File::open("/proc/self/cmdline")?.take(COMMAND_BYTES).read_to_end(&mut command)?;
    let arguments = command.strip_suffix(b"\0").unwrap_or(&command).split(|&byte| byte == 0);
    let program = Identity {
        key: control.manifest.root,
        pid: 0,
        parent_pid: 0,
        joined_stamp: 0,
        loaded: SystemTime::now(),
        folder: std::env::current_dir().unwrap_or_default().into_os_string().into_vec(),
        arguments: arguments.map(<[u8]>::to_vec).collect(),
        is_fork: false,
        rank: ["RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"]
            .into_iter()
            .find_map(|name| std::str::from_utf8(environment::get(name)?).ok()?.parse().ok()),
    };
    let identity = identify(&control, program)?;
    let is_root = identity.key == control.manifest.root;
    let holders = environment::choice("MEMSHIM_HOLDERS", [("0", false), ("1", true)], is_root);
    let native = environment::choice("MEMSHIM_NATIVE", [("0", false), ("1", true)], is_root);
    let modes = [("exact", Heap::Exact), ("sampled", Heap::Sampled), ("off", Heap::Off)];
    let heap = environment::choice("MEMSHIM_HEAP", modes, is_root).unwrap_or(Heap::Exact);
    let (native_everywhere, heap_is_bypassed) =
        (native == Some(true), crate::hooks::heap_is_bypassed());
    Ok(Run {
        control,
        spool,
        identity,
        heap,
        heap_is_bypassed,
        native_everywhere,
        looks_for_holders: holders != Some(false),
    })
}

/// `program`, as running in this process from now on.
pub fn identify(control: &Control, program: Identity) -> io::Result<Identity> {
    let number = |pid: rustix::process::Pid| pid.as_raw_nonzero().get() as u32;
    Ok(Identity {
        key: ProcessKey::own()?,
        pid: number(rustix::process::getpid()),
        parent_pid: rustix::process::getppid().map_or(0, number),
        joined_stamp: control.manifest.clock.stamp(),
        ..program
    })
}

/// Tells children where the run is, in terms that hold in any working folder.
pub fn export(run: Option<&Run>) {
    let Some(out) = OUT.get() else { return };
    let spool = run.map_or(&[][..], |run| run.spool.path().as_os_str().as_bytes());
    environment::set("MEMSHIM_OUT", out.as_os_str().as_bytes());
    environment::set(RUN_VARIABLE, &[run_prefix(out).as_bytes(), spool].concat());

    let Some((ours, preloaded)) = Library::ours().zip(environment::get("LD_PRELOAD")) else {
        return;
    };
    let loaded_as = Path::new(OsStr::from_bytes(ours.path().to_bytes()));
    if let (true, Ok(shim)) = (loaded_as.is_relative(), std::path::absolute(loaded_as)) {
        let library_path = environment::get("LD_LIBRARY_PATH").unwrap_or_default();
        for (name, value) in preload::variables(&shim, preloaded, library_path) {
            environment::set(name, value.as_bytes());
        }
    }
}
