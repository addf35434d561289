//! Hooks the `wait` family, to record how children end. Only a parent learns the signal that killed
//! its child.

use std::ffi::c_int;

use libc::{pid_t, rusage};
use memshim_trace::event::{Event, Note};
use memshim_trace::record::ExitKind;

use crate::record;
use crate::run::{self, Process};
use crate::sys::{errno, heap_calls, next};

fn record(pid: pid_t, how: Option<ExitKind>) {
    // Shells wait in a signal handler, which may have interrupted a hook.
    if let Some(how) = how.filter(|_| pid > 0 && !run::thread_slot().busy.is_set())
        && Process::current().is_some()
    {
        let _errno = errno::Keep::new();
        // It may also have interrupted `free` or `fork`, which hold the allocator's locks.
        let _no_allocator_calls = heap_calls::state().in_allocator.raise();
        record::event(None, Event::Note(Note::ChildEnded { pid: pid as u32, how }));
    }
}

/// Runs `real`, one of the `wait` functions, and records how the child ended.
///
/// # Safety
/// `status` is null or may be written, and `real` writes a status through its argument whenever it
/// returns a pid.
unsafe fn waiting(
    status: *mut c_int,
    real: impl FnOnce(&next::Functions, *mut c_int) -> pid_t,
) -> pid_t {
    let Some(next) = next::functions() else {
        errno::set(libc::EINTR);
        return -1;
    };
    let mut own = 0;
    let status = if status.is_null() { &raw mut own } else { status };
    let pid = real(next, status);
    // SAFETY: `real` has returned a pid, so it has written `status`.
    record(pid, (pid > 0).then(|| ExitKind::from_wait_status(unsafe { *status })).flatten());
    pid
}

// A thread can be cancelled inside any of these, which unwinds through them.

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn waitpid(pid: pid_t, status: *mut c_int, options: c_int) -> pid_t {
    // SAFETY: the caller's arguments, passed on.
    unsafe { waiting(status, |next, status| (next.waitpid)(pid, status, options)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn wait(status: *mut c_int) -> pid_t {
    // SAFETY: this is what `wait` is defined to do.
    unsafe { waitpid(-1, status, 0) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn wait4(
    pid: pid_t,
    status: *mut c_int,
    options: c_int,
    usage: *mut rusage,
) -> pid_t {
    // SAFETY: the caller's arguments, passed on.
    unsafe { waiting(status, |next, status| (next.wait4)(pid, status, options, usage)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn wait3(
    status: *mut c_int,
    options: c_int,
    usage: *mut rusage,
) -> pid_t {
    // SAFETY: this is what `wait3` is defined to do.
    unsafe { wait4(-1, status, options, usage) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn waitid(
    kind: libc::idtype_t,
    id: libc::id_t,
    info: *mut libc::siginfo_t,
    options: c_int,
) -> c_int {
    let Some(next) = next::functions() else {
        errno::set(libc::EINTR);
        return -1;
    };
    // SAFETY: the caller's arguments, passed on. After a success, `info` describes a child.
    unsafe {
        let result = (next.waitid)(kind, id, info, options);
        if let Some(info) = info.as_ref().filter(|_| result == 0) {
            let how = match info.si_code {
                libc::CLD_EXITED => Some(ExitKind::Exit(info.si_status() as u8)),
                libc::CLD_KILLED | libc::CLD_DUMPED => {
                    Some(ExitKind::Signal(info.si_status() as u8))
                }
                _ => None,
            };
            record(info.si_pid(), how);
        }
        result
    }
}
