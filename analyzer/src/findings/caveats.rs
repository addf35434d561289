//! What does this trace not know?

use std::collections::BTreeSet;

use memshim_trace::event::BlindSpot;
use memshim_trace::model::Trace;
use memshim_trace::pool::PoolKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Caveat {
    Blind(BlindSpot),
    /// Addresses were handed out again whose release we never saw.
    MissedReleases(u64),
    /// There were more CUDA tensors than `cudaMalloc` can account for.
    ReservedUnseen,
    UntracedProcesses(u64),
    SkippedRecords(u64),
}

pub fn of(trace: &Trace) -> Vec<Caveat> {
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
    caveats.into_iter().collect()
}
