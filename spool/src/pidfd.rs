//! Asks the kernel for the exit status of a process that is not our child. It needs Linux 6.15.

use std::os::fd::OwnedFd;

use memshim_trace::record::ExitKind;
use rustix::ioctl::{Opcode, Updater, opcode};
use rustix::process::{Pid, PidfdFlags};

use crate::process::ProcessKey;

/// The first version of the kernel's `struct pidfd_info`.
#[derive(Default)]
#[repr(C)]
struct Info {
    mask: u64,
    cgroup_id: u64,
    ids: [u32; 11],
    exit_status: i32,
}

const PIDFD_GET_INFO: Opcode = opcode::read_write::<Info>(0xff, 11);
const PIDFD_INFO_EXIT: u64 = 1 << 3;

pub struct Pidfd(OwnedFd);

impl Pidfd {
    /// The process must still be running.
    pub fn open(process: ProcessKey) -> Option<Self> {
        // A key holds the pid that /proc shows, but `pidfd_open` takes a pid of our own namespace.
        // So a pidfd can be opened only if the two agree.
        if ProcessKey::own().ok()?.pid != std::process::id() {
            return None;
        }
        let pid = Pid::from_raw(process.pid.try_into().ok()?)?;
        let descriptor = rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok()?;
        // The check comes after the open, in case another process has reused the pid.
        process.is_alive().then_some(Self(descriptor))
    }

    /// The exit status, which is known once the process's parent has waited for it.
    #[allow(unsafe_code)]
    pub fn status(&self) -> Option<ExitKind> {
        let mut info = Info { mask: PIDFD_INFO_EXIT, ..Info::default() };
        // SAFETY: the request is one that a pidfd takes, and it names the size of `Info`, which
        // has the kernel's layout.
        unsafe { rustix::ioctl::ioctl(&self.0, Updater::<PIDFD_GET_INFO, _>::new(&mut info)) }
            .ok()?;
        ExitKind::from_wait_status(info.exit_status).filter(|_| info.mask & PIDFD_INFO_EXIT != 0)
    }
}
