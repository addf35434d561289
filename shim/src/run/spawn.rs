//! Forks the recorder, so that the job cannot tell.
//!
//! The forks are raw system calls with no exit signal: none of the job's fork handlers runs, it
//! gets no SIGCHLD, and its `wait` sees no child.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::panic::AssertUnwindSafe;
use std::path::Path;

use memshim_recorder::spool::{Control, Spool};
use rustix::process::{Pid, WaitOptions};

use crate::say::BlockedSignals;

const NAME: &std::ffi::CStr = c"memshim-record";

pub fn recorder(
    spool: &Spool,
    control: &Control,
    (trace, trace_bytes): (File, u64),
    older: Option<&Path>,
) -> io::Result<()> {
    // The recorder never unblocks them: it has to outlast a SIGTERM to the whole job, and it ends
    // by itself when the job has.
    let _blocked = BlockedSignals::all();
    // An orphan would come back to such a process as an ordinary child, for `wait` to hang on.
    let adopts_orphans = rustix::process::getpid().is_init()
        || rustix::process::child_subreaper().is_ok_and(|is| is.is_some());
    let Some(child) = fork()? else {
        if !adopts_orphans {
            match fork() {
                Ok(None) => {}
                Ok(Some(_)) => exit(0),
                Err(error) => exit(error.raw_os_error().unwrap_or(libc::EAGAIN)),
            }
        }
        // Whatever happens, this process must not return into the job's code.
        _ = std::panic::catch_unwind(AssertUnwindSafe(|| {
            if let Ok(trace) = detach(trace) {
                memshim_recorder::serve(spool, control, (trace, trace_bytes), older);
            }
        }));
        exit(0);
    };
    if adopts_orphans {
        return Ok(());
    }
    let status =
        rustix::process::waitpid(Some(child), WaitOptions::from_bits_retain(libc::__WALL as u32));
    match status.ok().flatten().and_then(|(_, status)| status.exit_status()) {
        Some(code) if code != 0 => Err(io::Error::from_raw_os_error(code)),
        _ => Ok(()),
    }
}

/// `None` in the child.
fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: with no flags the child gets a copy of everything, as from `fork`. The process has
    // one thread this early, so no lock is held by a thread that the child lacks.
    match unsafe { libc::syscall(libc::SYS_clone, 0usize, 0usize, 0usize, 0usize, 0usize) } {
        ..0 => Err(io::Error::last_os_error()),
        pid => Ok(Pid::from_raw(pid as i32)),
    }
}

fn exit(code: i32) -> ! {
    // SAFETY: this ends a process of ours without running the job's exit handlers.
    unsafe { libc::_exit(code) }
}

/// Lets go of all that is the job's: its terminal, folder, descriptors and name.
fn detach(trace: File) -> io::Result<File> {
    _ = rustix::process::setsid();
    _ = rustix::process::chdir("/");
    // The copy's number is above those of the standard streams, whichever of them were closed.
    let kept = trace.try_clone()?;
    drop(trace);
    let names = std::fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name());
    let open: Vec<i32> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|descriptor| *descriptor != kept.as_raw_fd()) {
        // SAFETY: these are the job's, and none of its code will run in this process again.
        unsafe { libc::close(descriptor) };
    }
    for _ in 0..3 {
        _ = File::options().read(true).write(true).open("/dev/null").map(std::mem::forget);
    }

    _ = rustix::thread::set_name(NAME);
    // Otherwise `pgrep -f train.py` would find us too.
    if let Some(arguments) =
        memshim_recorder::process::own_arguments().ok().filter(|range| !range.is_empty())
    {
        // SAFETY: the kernel put the arguments there, on the stack, and nothing here uses them.
        let arguments =
            unsafe { std::slice::from_raw_parts_mut(arguments.start as *mut u8, arguments.len()) };
        let name = NAME.to_bytes().iter().take(arguments.len() - 1).chain(std::iter::repeat(&0));
        arguments.iter_mut().zip(name).for_each(|(to, from)| *to = *from);
    }
    Ok(kept)
}
