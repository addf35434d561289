//! Chooses the program that a table of tensors, operators, modules or steps is about.

use memshim_trace::model::{Program, Trace};
use memshim_trace::pool::{Pool, PoolKind};

use super::sections;
use crate::accuracy::is_estimated;
use crate::programs::{command_of, source_order};
use crate::sites::{Sites, Symbols};

/// The one program that a table is about.
pub struct SelectedProgram<'a> {
    pub sites: Sites<'a>,
    /// What `--pool` asked for.
    asked: Option<PoolKind>,
    /// The other processes that have tensors.
    pub others: Vec<u32>,
}

/// A key by which a program's pools are compared: a GPU's tensors first, then any tensors, then
/// size.
fn weight(program: &Program, kind: Option<PoolKind>) -> Option<(bool, bool, u64, PoolKind)> {
    let pools = program.pools.iter().filter(|(pool, _)| kind.is_none_or(|kind| pool.kind == kind));
    let counts = |pool: &Pool| kind.is_some() || pool.kind != PoolKind::Mmap;
    let weights = pools.filter(|(pool, _)| counts(pool)).map(|(Pool { kind, .. }, state)| {
        (*kind == PoolKind::CudaTensors, kind.holds_tensors(), state.peak_bytes, *kind)
    });
    weights.max()
}

impl<'a> SelectedProgram<'a> {
    /// Chooses among the programs that `pid` allows. It prefers one with tensors, then the one with
    /// the best step source, and then the one with the largest pool.
    pub fn of(
        trace: &'a Trace,
        symbols: &'a Symbols,
        pid: Option<u32>,
        asked: Option<PoolKind>,
    ) -> Option<Self> {
        let allowed = || {
            trace
                .programs
                .iter()
                .filter(move |program| pid.is_none_or(|pid| pid == program.identity.pid))
        };
        let program = allowed().rev().max_by_key(|program| {
            let source = program.steps().map(|(source, _)| std::cmp::Reverse(source_order(source)));
            (program.tensor_log.made > 0, source, weight(program, asked))
        })?;
        let others =
            allowed().filter(|other| other.tensor_log.made > 0).map(|other| other.identity.pid);
        let others = others.filter(|pid| *pid != program.identity.pid).collect();
        Some(Self { sites: Sites::of(program, symbols), asked, others })
    }

    pub fn command(&self) -> Vec<String> {
        command_of(self.sites.program)
    }

    pub fn pid(&self) -> u32 {
        self.sites.program.identity.pid
    }

    /// The kind of memory that a table with one column of bytes counts, on all devices together.
    pub fn kind(&self) -> PoolKind {
        self.asked
            .or(weight(self.sites.program, None).map(|(.., kind)| kind))
            .unwrap_or(PoolKind::Heap)
    }

    /// Whether the figures of the pools that are shown are less than exact.
    pub fn is_estimated(&self) -> bool {
        let program = self.sites.program;
        program.lost.iter().any(|(kind, _)| kind.is_none())
            || self.pools().iter().any(|pool| is_estimated(program, *pool))
    }

    /// The share of the run that its operators and modules are known from, if that is not all.
    pub fn share_played(&self) -> Option<f64> {
        sections::share_played(&self.sites.program.tensor_log)
    }

    /// The pools to show in a table that has rows for each pool. Those of [`Self::kind`] come
    /// first, and then the larger before the smaller.
    pub fn pools(&self) -> Vec<Pool> {
        let kind = self.kind();
        let is_wanted =
            |pool: &Pool| pool.kind == kind || self.asked.is_none() && pool.kind.holds_tensors();
        let all = &self.sites.program.pools;
        let mut pools: Vec<_> = all.keys().copied().filter(is_wanted).collect();
        pools.sort_by_key(|pool| (pool.kind != kind, std::cmp::Reverse(all[pool].peak_bytes)));
        pools
    }
}
