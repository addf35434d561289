//! A process was killed. Was it by the kernel's OOM killer?
//!
//! The kernel leaves no mark on its victim, but counts such kills, for the machine and in the
//! victim's cgroup. The recorder reads both counts all along, and again when a process has gone.

use std::ops::Range;

use memshim_trace::model::{Program, Trace};
use memshim_trace::pool::Pool;
use memshim_trace::resident::{Machine, Sample};

use crate::limits::{self, Room};
use crate::programs::{end_ns, live_bytes_at};
use crate::sites::Place;

const SIGKILL: u8 = rustix::process::Signal::KILL.as_raw() as u8;

/// A rise in the count of kills is attributed to a process that ended within this time of it.
const SOON_NS: u64 = 3_000_000_000;

/// The kernel takes about this long to free a gibibyte of its victim, which is not gone until then.
const TEARDOWN_NS_PER_GIB: u64 = 500_000_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Evidence {
    /// The signal was not the one that the kernel sends.
    OtherSignal,
    /// The cgroup's count of OOM kills rose.
    CgroupCount,
    /// The machine's count of OOM kills rose, and the cgroup's was not read.
    MachineCount,
    /// The machine's count rose, but not that of the cgroup in which the process was last seen.
    CountsDisagree,
    /// The counts were read afterwards, and had not risen.
    CountsStill,
    /// The recorder died too, or the kernel keeps no count.
    NoCount,
}

#[derive(Clone)]
pub struct Kill {
    pub pid: u32,
    pub at_ns: u64,
    pub signal: Option<u8>,
    pub evidence: Evidence,
    /// The highest sample of the process's last seconds, or its last sample if none is that recent.
    pub last_sample: Option<Sample>,
    /// The least room that was left during the process's last seconds.
    pub room: Option<Room>,
    /// What the process allocated after the last sample of the machine, if the recorder died with
    /// it.
    pub(super) unsampled_bytes: u64,
    pub growing: Option<Growing>,
}

/// The line, in any process, that gained the most memory in the time leading up to the kill.
#[derive(Clone)]
pub struct Growing {
    pub pid: u32,
    pub pool: Pool,
    pub place: Place,
    pub bytes: u64,
    pub since_ns: u64,
}

impl Kill {
    /// Gathers the evidence on a program that has ended.
    pub fn examine(trace: &Trace, program: &Program, signal: Option<u8>) -> Self {
        let at_ns = end_ns(program);
        let highest_bytes =
            program.samples.iter().map(|sample| sample.rss_bytes).max().unwrap_or(0);
        let teardown_ns = (highest_bytes >> 30).saturating_mul(TEARDOWN_NS_PER_GIB);
        let dying = at_ns.saturating_sub(SOON_NS.saturating_add(teardown_ns))..at_ns;
        let recent = program.samples.iter().filter(|sample| sample.at_ns >= dying.start);
        let last_sample = recent.max_by_key(|sample| sample.rss_bytes).or(program.samples.last());

        let before =
            &trace.machine[..trace.machine.partition_point(|machine| machine.at_ns < at_ns)];
        let first_recent = before.partition_point(|machine| machine.at_ns <= dying.start);
        let rooms = before[first_recent.saturating_sub(1)..]
            .iter()
            .map(|machine| limits::host_room(machine, program.cgroup_at(machine.at_ns)));
        let evidence = match signal {
            Some(signal) if signal != SIGKILL => Evidence::OtherSignal,
            _ => counts(trace, program, dying),
        };
        let allocated_at = |ns| {
            let pools = [Pool::HEAP, Pool::PYTHON].map(|pool| live_bytes_at(program, pool, ns));
            pools.into_iter().fold(0, u64::saturating_add)
        };
        let unsampled = before.last().filter(|_| evidence == Evidence::NoCount);
        Self {
            pid: program.identity.pid,
            at_ns,
            signal,
            evidence,
            last_sample: last_sample.copied(),
            room: rooms.min_by_key(|room| room.free_bytes),
            unsampled_bytes: unsampled
                .map_or(0, |last| allocated_at(at_ns).saturating_sub(allocated_at(last.at_ns))),
            growing: None,
        }
    }

    /// Whether the process was killed for lack of memory. `None` if that cannot be known.
    pub fn is_for_memory(&self) -> Option<bool> {
        match self.evidence {
            Evidence::CgroupCount | Evidence::MachineCount => Some(true),
            Evidence::CountsDisagree | Evidence::NoCount => None,
            // Schedulers and daemons also kill for memory, and the kernel does not count that.
            Evidence::CountsStill if self.was_full() => None,
            Evidence::CountsStill | Evidence::OtherSignal => Some(false),
        }
    }

    /// Like [`Self::is_for_memory`], but where that cannot be known, it goes by whether memory was
    /// full.
    pub fn is_likely_for_memory(&self) -> bool {
        self.is_for_memory().unwrap_or_else(|| self.was_full())
    }

    /// Whether less than a twentieth of the limit was free.
    pub fn was_full(&self) -> bool {
        self.room.is_some_and(|room| {
            room.free_bytes.saturating_sub(self.unsampled_bytes) < room.limit_bytes / 20
        })
    }
}

/// What the kernel's counts did while the program was `dying`.
fn counts(trace: &Trace, program: &Program, dying: Range<u64>) -> Evidence {
    let rose = |count: &dyn Fn(&Machine) -> Option<u64>| {
        let readings =
            trace.machine.iter().filter_map(|machine| Some((machine.at_ns, count(machine)?)));
        let before = readings.clone().filter(|(at_ns, _)| *at_ns < dying.end);
        let after = readings.filter(|(at_ns, _)| *at_ns >= dying.end);
        let (_, first) =
            before.clone().rfind(|(at_ns, _)| *at_ns <= dying.start).or(before.clone().next())?;
        // Only a recorder that outlived the program knows when it ended. Otherwise `dying.end` is
        // its last event or sample, and the kill came later.
        let is_dated = program.ending.is_some_and(|ending| ending.at_ns.is_some());
        let until_ns = dying.end.saturating_add(if is_dated { 0 } else { SOON_NS });
        let (_, last) =
            after.clone().rfind(|(at_ns, _)| *at_ns <= until_ns).or(after.clone().next())?;
        Some(last > first)
    };
    let cgroup = program.cgroup_at(dying.end);
    match (rose(&|machine| machine.cgroup(cgroup)?.oom_kills), rose(&|machine| machine.oom_kills)) {
        (Some(true), _) => Evidence::CgroupCount,
        (Some(false), Some(true)) => Evidence::CountsDisagree,
        (None, Some(true)) => Evidence::MachineCount,
        (None, None) => Evidence::NoCount,
        _ => Evidence::CountsStill,
    }
}
