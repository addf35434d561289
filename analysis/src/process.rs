//! One process of a job, through all its execs.

use memshim_trace::model::Trace;
use memshim_trace::pool::PoolKind;
use memshim_trace::steps::StepSource;
use schemars::JsonSchema;
use serde::Serialize;

use crate::Filter;
use crate::growth::{Judged, Role};
use crate::pools::{self, PoolSummary};
use crate::programs::{best_steps, command_of};
use crate::resident::breakdown::{self, RssBreakdown};
use crate::resident::ending::Ending;
use crate::sites::Sites;

/// A process that never had this much is not worth a line of text.
const MINOR_BYTES: u64 = 4 << 20;

/// Tells a process from all others of a job, on any host.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
pub struct ProcessId {
    pub pid: u32,
    /// Its rank in a distributed job. The children of a rank have it too.
    pub rank: Option<u32>,
    /// The index of its trace among those that were opened together.
    pub trace: usize,
}

impl ProcessId {
    /// The process `pid` of `trace`, which has that `index`.
    pub fn find(trace: &Trace, index: usize, pid: u32) -> Self {
        let program = trace.programs.iter().rfind(|program| program.identity.pid == pid);
        Self { pid, rank: program.and_then(|program| program.identity.rank), trace: index }
    }
}

pub struct Process {
    pub pid: u32,
    pub rank: Option<u32>,
    /// `None` if the parent is not in the trace.
    pub parent: Option<u32>,
    pub started_ns: u64,
    /// The command line after the process's last exec.
    pub command: Vec<String>,
    pub ending: Option<Ending>,
    /// Whether "live" is at the end of a Python script, and not at the last event.
    pub script_ended: bool,
    pub peak_rss_bytes: Option<u64>,
    /// Samples of the process's resident memory, as `(at_ns, bytes)`.
    pub rss: Vec<(u64, u64)>,
    pub resident: Option<RssBreakdown>,
    pub steps: Option<(StepSource, u64)>,
    pub judged: Judged,
    role: Role,
    /// An outer pool comes before the pool that lies inside it.
    pub pools: Vec<PoolSummary>,
}

impl Process {
    /// `programs` are those of one process, in order. `judged` and `role` describe the last of
    /// them.
    pub(crate) fn of(
        programs: &[Sites<'_>],
        judged: Judged,
        role: Role,
        trace: &Trace,
        filter: Filter,
    ) -> Self {
        let (first, last) = (programs[0].program, programs[programs.len() - 1].program);
        let mut pools = pools::of(programs, filter.fold_imports);
        if let Some(kind) = filter.pool {
            pools.retain(|pool| pool.pool.kind == kind);
            pools.iter_mut().for_each(|pool| (pool.is_primary, pool.inside) = (true, None));
        }
        let is_traced =
            |pid: &u32| trace.programs.iter().any(|program| program.identity.pid == *pid);
        Self {
            pid: first.identity.pid,
            rank: last.identity.rank,
            parent: Some(first.identity.parent_pid).filter(is_traced),
            started_ns: first.identity.started_ns,
            command: command_of(last),
            ending: Ending::of(trace, last),
            script_ended: last.script_end_ns.is_some(),
            peak_rss_bytes: last.ending.and_then(|ending| ending.peak_rss_bytes),
            steps: best_steps(programs.iter().filter_map(|sites| sites.program.steps())),
            rss: programs
                .iter()
                .flat_map(|sites| &sites.program.samples)
                .map(|sample| (sample.at_ns, sample.rss_bytes))
                .collect(),
            resident: breakdown::of(last),
            judged,
            role,
            pools,
        }
    }

    /// The pool with the highest peak. Mappings may never be touched, so they count only if they
    /// are a primary pool.
    pub fn largest_pool(&self) -> Option<&PoolSummary> {
        let counts = |pool: &&PoolSummary| pool.is_primary || pool.pool.kind != PoolKind::Mmap;
        self.pools.iter().rev().filter(counts).max_by_key(|pool| pool.peak_bytes)
    }

    pub fn largest_peak_bytes(&self) -> u64 {
        self.largest_pool().map_or(0, |pool| pool.peak_bytes)
    }

    /// A sort key. If no finding blames a process, the one with the greatest key represents the
    /// job.
    pub(crate) fn prominence(&self) -> impl Ord + use<> {
        let has_tensors = self.pools.iter().any(|pool| pool.pool.kind.holds_tensors());
        (has_tensors, self.role != Role::Tool, self.largest_peak_bytes())
    }

    pub fn is_minor(&self) -> bool {
        self.largest_peak_bytes() < MINOR_BYTES
    }

    /// The primary pools, largest first. A pool of tensors counts as ten times its size, so that it
    /// leads unless it is tiny.
    pub fn primary_pools(&self) -> Vec<&PoolSummary> {
        let weight = |pool: &PoolSummary| {
            pool.peak_bytes.saturating_mul(if pool.pool.kind.holds_tensors() { 10 } else { 1 })
        };
        let mut pools: Vec<_> = self.pools.iter().filter(|pool| pool.is_primary).collect();
        pools.sort_by_key(|pool| std::cmp::Reverse(weight(pool)));
        pools
    }
}
