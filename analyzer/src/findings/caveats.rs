//! What does this trace not know?

use std::collections::BTreeSet;

use memshim_trace::event::BlindSpot;
use memshim_trace::model::{Program, State, Trace};
use memshim_trace::pool::PoolKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Caveat {
    Blind(BlindSpot),
    /// Addresses were handed out again whose release we never saw.
    MissedReleases(u64),
    /// There were more CUDA tensors than the reserved memory that was seen.
    ReservedUnseen,
    UntracedProcesses(u64),
    SkippedRecords(u64),
    /// To its size limit, with so many ended processes reduced to their totals.
    Thinned(u64),
    /// A table covers only so many ten-thousandths of the run.
    PartPlayed(u32),
}

/// All that limits what a trace's figures mean.
pub struct Warnings {
    pub state: State,
    pub last_event_ns: u64,
    pub lost_events: u64,
    pub caveats: Vec<Caveat>,
}

impl Warnings {
    pub fn of(trace: &Trace) -> Self {
        let last_event_ns = |program: &Program| {
            program.ending.and_then(|ending| ending.at_ns).unwrap_or(0).max(program.last_event_ns)
        };
        let lost = trace.programs.iter().flat_map(|program| &program.lost);
        Self {
            state: trace.state,
            last_event_ns: trace.programs.iter().map(last_event_ns).max().unwrap_or(0),
            lost_events: lost.fold(0, |sum: u64, (_, count)| sum.saturating_add(*count)),
            caveats: caveats(trace),
        }
    }
}

fn caveats(trace: &Trace) -> Vec<Caveat> {
    let mut caveats = BTreeSet::new();
    let mut missed = 0u64;
    for program in &trace.programs {
        caveats.extend(program.blind_spots.iter().copied().map(Caveat::Blind));
        for (pool, state) in &program.pools {
            missed = missed.saturating_add(state.missed_releases);
            let mut outer = program.pools.iter().filter(|(outer, _)| outer.inner() == Some(*pool));
            if pool.kind == PoolKind::CudaTensors
                && !outer.any(|(_, outer)| outer.peak_bytes >= state.peak_bytes)
            {
                caveats.insert(Caveat::ReservedUnseen);
            }
        }
    }
    let if_any = |count: u64, caveat: fn(u64) -> Caveat| (count > 0).then(|| caveat(count));
    caveats.extend(if_any(missed, Caveat::MissedReleases));
    caveats.extend(if_any(trace.untraced_processes, Caveat::UntracedProcesses));
    caveats.extend(if_any(trace.skipped_records, Caveat::SkippedRecords));
    let reduced = trace.programs.iter().filter(|program| program.is_reduced);
    let reduced = reduced.map(|program| (program.identity.pid, program.identity.start_ticks));
    let is_thinned = trace.run.as_ref().is_some_and(|run| run.generation > 0);
    caveats
        .extend(is_thinned.then(|| Caveat::Thinned(reduced.collect::<BTreeSet<_>>().len() as u64)));
    caveats.into_iter().collect()
}
