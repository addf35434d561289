//! Records: what a trace file holds. docs/trace-format.md says how they may change.
//!
//! A *program* is a process from its fork or exec to its exit or next exec.

use serde::{Deserialize, Serialize};

use crate::context::{Context, ContextId, NameId};
use crate::event::BlindSpot;
use crate::gpu::GpuRecord;
use crate::holder::{Collected, Look};
use crate::module::Fact;
use crate::pool::{Amount, Pool, PoolKind};
use crate::resident::{Machine, Resident};
use crate::steps::Signal;
use crate::story::{Chapter, Opening};

/// Ids count up from 0 in the order of the [`Record::Program`]s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ProgramId(pub u32);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Record {
    Run(Run),
    Program(Program),
    /// The program's next names.
    Names(ProgramId, Vec<Vec<u8>>),
    /// The program's next contexts.
    Contexts(ProgramId, Vec<Context>),
    Sources(ProgramId, Vec<SourceLine>),
    Interval(ProgramId, Interval),
    /// Events that never reached the fold, in all so far. `None` is those of no one pool.
    Lost(ProgramId, Vec<(Option<PoolKind>, u64)>),
    Blind(ProgramId, BlindSpot),
    Ended(ProgramId, Ending),
    /// Processes of the tree that could not be recorded, in all so far.
    Untraced(u64),
    Gpu(ProgramId, GpuRecord),
    Story(ProgramId, Chapter),
    Module(ProgramId, ContextId, Fact),
    Look(ProgramId, Look),
    Collected(ProgramId, Collected),
    Resident(ProgramId, Resident),
    Machine(Machine),
    /// The chapters that follow belong to this volume.
    Volume(ProgramId, Opening),
    /// To keep the size limit, only this ended program's totals were kept.
    Reduced(ProgramId),
    /// Nothing follows.
    Finished(Finish),
    /// The wait status of a program that had [vanished](How::Vanished), as its parent or the
    /// kernel gave it.
    Status(ProgramId, How),
}

impl Record {
    /// The program that it is about, if that has been announced before.
    pub fn program(&self) -> Option<ProgramId> {
        use Record::*;
        match *self {
            Run(_) | Program(_) | Untraced(_) | Machine(_) | Finished(_) => None,
            Names(id, _)
            | Contexts(id, _)
            | Sources(id, _)
            | Interval(id, _)
            | Lost(id, _)
            | Blind(id, _)
            | Ended(id, _)
            | Gpu(id, _)
            | Story(id, _)
            | Module(id, ..)
            | Look(id, _)
            | Collected(id, _)
            | Resident(id, _)
            | Volume(id, _)
            | Status(id, _)
            | Reduced(id) => Some(id),
        }
    }
}

/// The first record.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub id: u64,
    pub started_unix_s: u64,
    pub root_pid: u32,
    /// The folder that holds the rings while the run lasts.
    pub spool: Vec<u8>,
    pub host: Vec<u8>,
    /// How often the file has been thinned.
    pub generation: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Program {
    /// Counts up in the order in which programs joined the run.
    pub number: u64,
    pub pid: u32,
    /// With `pid`, tells a process from an earlier one of that number. An exec keeps it.
    pub start_ticks: u64,
    pub parent_pid: u32,
    pub arguments: Vec<Vec<u8>>,
    pub started_ns: u64,
    /// It began as a copy of its parent, and not by exec.
    pub is_fork: bool,
    /// Its rank in a distributed job, if a launcher gave it one.
    pub rank: Option<u32>,
}

/// A line of the user's code as it was when the job ran it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourceLine {
    pub file: NameId,
    pub line: u32,
    pub text: String,
}

/// What changed from one event to a later one. Nothing changes between two intervals.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Interval {
    pub start_ns: u64,
    pub end_ns: u64,
    pub mark: Option<Mark>,
    /// How often each signal ticked, the mark included.
    pub ticks: Vec<(Signal, u64)>,
    /// A script, or a thread of one, allocated or freed. `atexit` functions are no part of it.
    pub script_ran: bool,
    /// The pools that had events.
    pub pools: Vec<PoolChange>,
    /// If it was merged from several, the sum of their weights.
    pub merged_weight: Option<u64>,
}

impl Interval {
    /// Its claim to a point of its own in a history. One in which a step ends weighs more, so that
    /// a long start-up is thinned before a short loop.
    pub fn weight(&self, steps: Option<Signal>) -> u64 {
        let has_step =
            self.ticks.iter().any(|(signal, ticks)| Some(*signal) == steps && *ticks > 0);
        self.merged_weight.unwrap_or(if has_step { 32 } else { 1 }).min(1 << 40)
    }
}

/// The event that closed an interval.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mark {
    Tick(Signal),
    ScriptEnd,
    /// One that a newer memshim added.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PoolChange {
    pub pool: Pool,
    pub allocated: Amount,
    /// Blocks whose address was handed out again although we never saw them freed.
    pub missed_releases: u64,
    pub low_bytes: u64,
    pub high_bytes: u64,
    pub live: Amount,
    /// When the pool reached `high_bytes`, if that is more than it ever held before.
    pub peak_ns: Option<u64>,
    /// In order of context. A context that is not listed ended as it began, was never lower, and
    /// held the same at the peak.
    pub contexts: Vec<ContextChange>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ContextChange {
    pub context: ContextId,
    pub live: Amount,
    /// The least that it held, its start included, if that is less than at both ends.
    pub dip: Option<Amount>,
    /// What it held at `peak_ns`, if that is not `live`.
    pub at_peak: Option<Amount>,
}

impl ContextChange {
    /// `None` if there is no news.
    #[inline]
    pub fn between(
        context: ContextId,
        (opening, floor, live): (Amount, Amount, Amount),
        at_peak: Amount,
    ) -> Option<Self> {
        let dip = (floor != opening.floor(live)).then_some(floor);
        let at_peak = (at_peak != live).then_some(at_peak);
        (live != opening || dip.is_some() || at_peak.is_some()).then_some(Self {
            context,
            live,
            dip,
            at_peak,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    /// For a program that vanished, this is when the recorder found it gone. It is `None` if the
    /// recorder was dead by then too.
    pub at_ns: Option<u64>,
    pub how: How,
    pub peak_rss_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum How {
    Exit(u8),
    Exec,
    /// The process is gone, and did not pass the shim's exit hook. That happens after a signal,
    /// a raw `exit_group`, or an exec of a program that cannot be traced.
    Vanished,
    Signal(u8),
}

impl How {
    /// Decodes a status as `waitpid` gives it. It is `None` for a stop or a continuation.
    pub fn from_wait_status(status: i32) -> Option<Self> {
        match status as u8 & 0x7f {
            0 => Some(Self::Exit((status >> 8) as u8)),
            0x7f => None,
            signal => Some(Self::Signal(signal)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Finish {
    ByRecorder,
    /// The recorder died, and the last events were taken from the rings afterwards.
    FromRings,
}
