//! A process is gone without a word. Was it the kernel, for want of memory?

use memshim_trace::model::{Program, Trace};
use memshim_trace::pool::Pool;
use memshim_trace::record::How;
use memshim_trace::resident::{Machine, Sample};

use super::limits::{self, Room};
use crate::findings::Symbols;
use crate::findings::leaks;
use crate::findings::sites::{Place, Sites};

/// So long after a process's last sign of life, a rise in the count of kills is put down to it.
const SOON_NS: u64 = 3_000_000_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Evidence {
    /// The count of kills for memory rose: the cgroup's, or failing that the machine's.
    CgroupCount,
    MachineCount,
    /// The counts were read afterwards, and had not risen.
    CountsStill,
    /// The recorder died too, or the kernel keeps no count.
    NoCount,
}

pub struct Kill {
    pub pid: u32,
    pub at_ns: u64,
    pub evidence: Evidence,
    pub last_sample: Option<Sample>,
    /// At the last sample of the machine before.
    pub room: Option<Room>,
    pub growing: Option<Growing>,
}

/// The line of any process that gained most in the last stretch.
pub struct Growing {
    pub pid: u32,
    pub pool: Pool,
    pub place: Place,
    pub bytes: u64,
    pub since_ns: u64,
}

impl Kill {
    /// `None` if it cannot be known.
    pub fn is_for_memory(&self) -> Option<bool> {
        match self.evidence {
            Evidence::CgroupCount | Evidence::MachineCount => Some(true),
            Evidence::CountsStill => Some(false),
            Evidence::NoCount => None,
        }
    }

    /// Whether less than a twentieth was left.
    pub fn was_full(&self) -> bool {
        self.room.is_some_and(|room| room.free_bytes < room.limit_bytes / 20)
    }
}

fn evidence(trace: &Trace, at_ns: u64) -> Evidence {
    let (before, after) =
        trace.machine.split_at(trace.machine.partition_point(|machine| machine.at_ns <= at_ns));
    // The count may rise while a large process is still being torn down, and so still sampled.
    let before = before
        .iter()
        .rfind(|machine| machine.at_ns.saturating_add(SOON_NS) <= at_ns)
        .or(before.first());
    let after = after
        .iter()
        .rfind(|machine| machine.at_ns <= at_ns.saturating_add(SOON_NS))
        .or(after.first());
    let rose = |count: fn(&Machine) -> Option<u64>| Some(count(after?)? > count(before?)?);
    match (rose(|machine| machine.cgroup?.oom_kills), rose(|machine| machine.oom_kills)) {
        (Some(true), _) => Evidence::CgroupCount,
        (None, Some(true)) => Evidence::MachineCount,
        (None, None) => Evidence::NoCount,
        _ => Evidence::CountsStill,
    }
}

/// The first process that the kernel killed for memory, or else the root if it was killed at all.
pub fn of(trace: &Trace, symbols: &Symbols) -> Option<Kill> {
    let is_gone =
        |program: &&Program| program.ending.is_some_and(|ending| ending.how == How::Vanished);
    let kills = trace.programs.iter().filter(is_gone).map(|program| {
        let at_ns = super::end_ns(program);
        let room =
            trace.machine.iter().rfind(|machine| machine.at_ns <= at_ns).map(limits::host_room);
        let (last_sample, evidence) = (program.samples.last().copied(), evidence(trace, at_ns));
        Kill { pid: program.identity.pid, at_ns, evidence, last_sample, room, growing: None }
    });
    let root = trace.programs.first()?.identity.pid;
    let kills = kills.filter(|kill| kill.pid == root || kill.is_for_memory() == Some(true));
    // The kernel picks the largest, and the others are often killed by their parent afterwards.
    let kill = kills.max_by_key(|kill| {
        (kill.is_for_memory() == Some(true), kill.last_sample.map(|sample| sample.anonymous_bytes))
    })?;

    let since_ns = kill.at_ns - (kill.at_ns / 4).min(600_000_000_000);
    let then_alive = trace.programs.iter().filter(|program| super::end_ns(program) > since_ns);
    let growing = then_alive.filter_map(|program| {
        let sites = Sites::of(program, symbols);
        let (pool, context, bytes) = leaks::most_gained(&sites, since_ns..kill.at_ns)?;
        Some(Growing {
            pid: program.identity.pid,
            pool,
            place: sites.place_of_sample(context),
            bytes,
            since_ns,
        })
    });
    Some(Kill { growing: growing.max_by_key(|growing| growing.bytes), ..kill })
}
