//! All that the charts and the report show of a run's main process, worked out once.

use memshim_trace::model::Trace;

use super::flame::Flame;
use super::stacks::{self, Moment};
use super::timeline::{self, Timeline};
use crate::caveats::Caveat;
use crate::pools::PoolSummary;
use crate::resident::tree::Tree;
use crate::sites::Symbols;
use crate::tensors::modules::{self, Module};
use crate::tensors::operators::{self, Operator};
use crate::tensors::step_detail::StepDetail;
use crate::tensors::{SelectedProgram, steps};
use crate::{Filter, Process, Summary};

pub struct ReportData<'a> {
    trace: &'a Trace,
    pub summary: &'a Summary,
    pub main: Option<&'a Process>,
    pub tree: Tree,
    /// A flame graph for each primary pool, at its peak and at the end.
    pub flames: Vec<(Moment, &'a PoolSummary, Flame)>,
    /// The step that has the peak. This, `modules` and `operators` are empty without tensors.
    pub step: Option<StepDetail>,
    pub modules: Vec<Module>,
    pub operators: Vec<Operator>,
    /// The caveat if `modules` and `operators` cover only a part of the run.
    pub caveat: Option<Caveat>,
    /// The steps of the first pool in [`SelectedProgram::pools`].
    pub steps: Vec<steps::Step>,
}

impl<'a> ReportData<'a> {
    pub fn of(trace: &'a Trace, summary: &'a Summary, symbols: &Symbols, filter: Filter) -> Self {
        let main = summary.main_process().filter(|main| !main.pools.is_empty());
        let mut flames = Vec::new();
        for (main, moment) in
            main.into_iter().flat_map(|main| [(main, Moment::Peak), (main, Moment::End)])
        {
            for pool in main.primary_pools() {
                let filter = Filter { pid: Some(main.pid), pool: Some(pool.pool.kind), ..filter };
                flames.push((
                    moment,
                    pool,
                    Flame::of(&stacks::of(trace, filter, moment), pool.pool, &summary.numbers),
                ));
            }
        }
        flames.retain(|(.., flame)| flame.bytes > 0);
        let selected =
            main.and_then(|main| SelectedProgram::of(trace, symbols, Some(main.pid), filter.pool));
        let tensors = selected.as_ref().filter(|selected| selected.kind().holds_tensors());
        Self {
            trace,
            summary,
            main,
            tree: Tree::of(trace),
            flames,
            step: tensors.and_then(|selected| StepDetail::of(selected, None)),
            modules: tensors.map(modules::of).unwrap_or_default(),
            operators: tensors.map(operators::of).unwrap_or_default(),
            caveat: tensors.and_then(SelectedProgram::share_played).map(Caveat::part_played),
            steps: selected
                .as_ref()
                .and_then(|selected| steps::of(selected).into_iter().next())
                .unwrap_or_default(),
        }
    }

    /// The timelines of the main process's primary pools, and then of the first primary pool of
    /// each other process that is not minor.
    pub fn timelines(
        &self,
        max_spans: usize,
    ) -> impl Iterator<Item = (&'a Process, &'a PoolSummary, Timeline)> + '_ {
        let own = self
            .main
            .into_iter()
            .flat_map(|main| main.primary_pools().into_iter().map(move |pool| (main, pool)));
        let mut others: Vec<_> =
            self.summary.processes.iter().filter(|process| !process.is_minor()).collect();
        others.retain(|process| Some(process.pid) != self.main.map(|main| main.pid));
        others.sort_by_key(|process| std::cmp::Reverse(process.largest_peak_bytes()));
        let others = others
            .into_iter()
            .filter_map(|process| Some((process, *process.primary_pools().first()?)));
        own.chain(others).filter_map(move |(process, pool)| {
            Some((process, pool, timeline::of(self.trace, process.pid, pool.pool, max_spans)?))
        })
    }
}
