//! Programs: the identity of each, and how it ended.
//!
//! A *program* is a process from its fork or exec to its exit or next exec.

use serde::{Deserialize, Serialize};

/// Ids count up from 0 in the order of the records that announce the programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ProgramId(pub u32);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Program {
    /// Counts up in the order in which programs joined the run.
    pub number: u64,
    pub pid: u32,
    /// The process's start time, which distinguishes it from an earlier one with the same pid. An
    /// exec does not change it.
    pub start_ticks: u64,
    pub parent_pid: u32,
    pub arguments: Vec<Vec<u8>>,
    pub started_ns: u64,
    /// Whether the program began with a fork rather than an exec.
    pub is_fork: bool,
    /// Its rank in a distributed job, if a launcher gave it one.
    pub rank: Option<u32>,
    pub launch: Launch,
}

/// What a launcher of distributed jobs, such as torchrun or Slurm, told the program.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    /// The launcher's name for the job, which is the same on every host.
    pub job_id: Option<String>,
    /// The number of ranks on all hosts together.
    pub world_size: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    /// For a program that vanished, this is when the recorder found it gone. It is `None` if the
    /// recorder was dead by then too.
    pub at_ns: Option<u64>,
    pub how: ExitKind,
    pub peak_rss_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExitKind {
    Exit(u8),
    Exec,
    /// The process is gone, and did not pass the shim's exit hook. That happens after a fatal
    /// signal, a raw `exit_group`, or an exec of a program that cannot be traced.
    Vanished,
    Signal(u8),
}

impl ExitKind {
    /// Decodes a status as `waitpid` gives it. It is `None` for a stop or a continuation.
    pub fn from_wait_status(status: i32) -> Option<Self> {
        match status as u8 & 0x7f {
            0 => Some(Self::Exit((status >> 8) as u8)),
            0x7f => None,
            signal => Some(Self::Signal(signal)),
        }
    }
}
