//! Does a run keep its budget, and is it free of leaks? What cannot be known does not pass.

use memshim_trace::event::BlindSpot;
use memshim_trace::model::State;
use memshim_trace::pool::PoolKind;

use super::{Caveat, Judged, Leak, PoolSummary, Process, Summary, sampling_error};

/// It holds for each process, and each device, by itself.
#[derive(Clone, Copy)]
pub struct Budget {
    /// `None` is resident memory.
    pub kind: Option<PoolKind>,
    pub device: Option<u8>,
    pub bytes: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Passed,
    Failed,
    Unknown(Doubt),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Doubt {
    /// The job is running, or its trace ends early.
    Unfinished,
    /// Events were lost, or processes ran untraced.
    Lost,
    NotRecorded,
    TooShort,
    /// A leak could hide in what this says was not seen.
    Blind(Caveat),
    /// The budget lies within the error of a sampled figure.
    TooClose,
}

pub enum Check<'a> {
    /// With the process that came highest, its peak, and its pool.
    Peak(Budget, Option<(&'a Process, u64, Option<&'a PoolSummary>)>),
    Leaks(&'a [Leak]),
}

fn doubt(summary: &Summary) -> Option<Doubt> {
    let warnings = &summary.warnings;
    let is_untraced = |caveat: &Caveat| matches!(caveat, Caveat::UntracedProcesses(_));
    let has_ended = summary.processes.iter().all(|process| process.ending.is_some());
    if !matches!(warnings.state, State::Finished(_) | State::Unsealed) || !has_ended {
        Some(Doubt::Unfinished)
    } else {
        (warnings.lost_events > 0 || warnings.caveats.iter().any(is_untraced))
            .then_some(Doubt::Lost)
    }
}

pub fn peak(summary: &Summary, budget: Budget) -> (Outcome, Check<'_>) {
    let peaks = summary.processes.iter().flat_map(|process| {
        let is_meant = |own: &&PoolSummary| {
            Some(own.pool.kind) == budget.kind
                && budget.device.is_none_or(|device| own.pool.device == Some(device))
        };
        let sampled = process.rss.iter().map(|(_, bytes)| *bytes).max();
        let resident = process.peak_rss_bytes.max(sampled).filter(|_| budget.kind.is_none());
        let pools = process
            .pools
            .iter()
            .filter(is_meant)
            .map(move |own| (process, own.peak_bytes, Some(own)));
        pools.chain(resident.map(|bytes| (process, bytes, None)))
    });
    let highest = peaks.max_by_key(|(_, bytes, _)| *bytes);
    let (bytes, pool) = highest.map_or((0, None), |(_, bytes, pool)| (bytes, pool));
    let error =
        pool.filter(|pool| pool.is_sampled).map_or(0, |pool| sampling_error(pool.peak.total));
    let is_blind = |caveat: &Caveat| match caveat {
        Caveat::Blind(BlindSpot::HeapOff | BlindSpot::ForeignMalloc) => {
            budget.kind == Some(PoolKind::Heap)
        }
        Caveat::Blind(BlindSpot::PythonMemoryUnseen) => {
            matches!(budget.kind, Some(PoolKind::Heap | PoolKind::Python))
        }
        // Beside torch's tensors, a library's pool is a small part.
        Caveat::Blind(BlindSpot::LibraryPoolCache) => {
            budget.kind == Some(PoolKind::CudaReserved) && pool.is_some_and(|pool| pool.estimated)
        }
        Caveat::ReservedUnseen | Caveat::Blind(BlindSpot::PoolCache) => {
            budget.kind == Some(PoolKind::CudaReserved)
        }
        _ => false,
    };
    let outcome = match doubt(summary) {
        _ if bytes.saturating_sub(error) > budget.bytes => Outcome::Failed,
        Some(doubt) => Outcome::Unknown(doubt),
        None if summary.warnings.caveats.iter().any(is_blind)
            || budget.kind.is_none() && highest.is_none() =>
        {
            Outcome::Unknown(Doubt::NotRecorded)
        }
        None if bytes.saturating_add(error) > budget.bytes => Outcome::Unknown(Doubt::TooClose),
        None => Outcome::Passed,
    };
    (outcome, Check::Peak(budget, highest))
}

pub fn no_leaks(summary: &Summary) -> (Outcome, Check<'_>) {
    let is_judged = summary.processes.iter().any(|process| process.judged != Judged::TooShort);
    let outcome = match (doubt(summary), summary.warnings.hiding_place()) {
        _ if !summary.leaks.is_empty() => Outcome::Failed,
        (Some(doubt), _) => Outcome::Unknown(doubt),
        _ if !is_judged => Outcome::Unknown(Doubt::TooShort),
        (None, Some(caveat)) => Outcome::Unknown(Doubt::Blind(caveat)),
        (None, None) => Outcome::Passed,
    };
    (outcome, Check::Leaks(&summary.leaks))
}
