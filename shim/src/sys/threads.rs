//! Stops the other threads of a process that is about to exit, as the exit itself would.
//!
//! Each is sent a signal whose handler never returns. A thread runs no more of the job's code once
//! such a signal is pending, unless it blocks the signal. So this uses the signal by which glibc
//! applies `setuid` to all threads, and which it lets no program block.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use memshim_spool::process::{for_each_line, open, own_thread_count};
use rustix::fs::RawDir;

/// glibc's `SIGSETXID`.
const STOP_SIGNAL: c_int = 33;

/// Ends the process at once, and runs none of its handlers.
pub fn exit_now(code: c_int) -> ! {
    loop {
        // SAFETY: ending the process has no preconditions.
        unsafe { libc::syscall(libc::SYS_exit_group, code) };
    }
}

/// Blocks even the signals that glibc keeps for itself, on the calling thread and for good.
pub fn block_all_signals() {
    // SAFETY: the kernel reads a set of eight bytes.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_BLOCK, &u64::MAX, 0usize, 8usize) };
}

/// Puts the calling thread to sleep until the process ends. It must have all signals blocked.
pub extern "C" fn stop_this_one() -> ! {
    loop {
        super::time::sleep(std::time::Duration::from_secs(3600));
    }
}

/// Stops all other threads, and returns whether none of them can run any more. Whatever it returns,
/// some may have been stopped with locks held, so the caller must take none, and must end the
/// process.
pub fn stop_others() -> bool {
    // The signal comes on the thread's alternate stack if it has one, as a goroutine's thread does.
    let action = crate::arch::KernelSigaction::new(stop_this_one, libc::SA_ONSTACK as u64);
    // SAFETY: the structure has the kernel's layout, and the handler only sleeps.
    if unsafe { libc::syscall(libc::SYS_rt_sigaction, STOP_SIGNAL, &action, 0usize, 8usize) } != 0 {
        return false;
    }
    let (pid, mut signalled) = (std::process::id(), 0);
    let all_signalled = all_others(|thread| {
        signalled += 1;
        // SAFETY: sending a signal has no preconditions.
        let result = unsafe { libc::syscall(libc::SYS_tgkill, pid, thread, STOP_SIGNAL) };
        result == 0 || open(format_args!("self/task/{thread}"), "stat").is_err()
    });
    // The count shows whether a thread was started meanwhile.
    all_signalled
        && (signalled == 0
            || own_thread_count().is_some_and(|count| count <= signalled + 1)
                && all_others(|thread| !holds_signal_back(thread)))
}

/// Whether `is_done` is true for every thread but this one.
fn all_others(mut is_done: impl FnMut(u32) -> bool) -> bool {
    let Ok(folder) = open("self", "task") else { return false };
    let (own, mut buffer) =
        (rustix::thread::gettid().as_raw_pid() as u32, [MaybeUninit::uninit(); 1024]);
    let mut entries = RawDir::new(folder, &mut buffer);
    let mut all_done = true;
    while let Some(entry) = entries.next() {
        let Ok(entry) = entry else { return false };
        let thread = entry.file_name().to_str().ok().and_then(|name| name.parse().ok());
        all_done &= thread.is_none_or(|thread| thread == own || is_done(thread));
    }
    all_done
}

/// Whether the thread has the stop signal both pending and blocked, and so may still be running. A
/// thread that has entered the handler blocks the signal too, but no longer has it pending.
fn holds_signal_back(thread: u32) -> bool {
    let Ok(status) = open(format_args!("self/task/{thread}"), "status") else { return false };
    let (mut sets_with_signal, mut is_zombie) = (0, false);
    for_each_line(status, |line| {
        let set = line.strip_prefix(b"SigPnd:").or_else(|| line.strip_prefix(b"SigBlk:"));
        let set =
            set.and_then(|set| u64::from_str_radix(str::from_utf8(set).ok()?.trim(), 16).ok());
        sets_with_signal += set.map_or(0, |set| set >> (STOP_SIGNAL - 1) & 1);
        is_zombie |= line.starts_with(b"State:\tZ");
    });
    sets_with_signal == 2 && !is_zombie
}
