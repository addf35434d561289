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
    /// For each telling pool, at its peak and at the end.
    pub flames: Vec<(Moment, &'a PoolSummary, Flame)>,
    /// These are of tensors. The step is the peak's.
    pub step: Option<StepDetail>,
    pub modules: Vec<Module>,
    pub operators: Vec<Operator>,
    /// What limits the last two.
    pub caveat: Option<Caveat>,
    /// Of the most telling pool.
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
        let subject =
            main.and_then(|main| SelectedProgram::of(trace, symbols, Some(main.pid), filter.pool));
        let tensors = subject.as_ref().filter(|subject| subject.kind().holds_tensors());
        Self {
            trace,
            summary,
            main,
            tree: Tree::of(trace),
            flames,
            step: tensors.and_then(|subject| StepDetail::of(subject, None)),
            modules: tensors.map(modules::of).unwrap_or_default(),
            operators: tensors.map(operators::of).unwrap_or_default(),
            caveat: tensors.and_then(SelectedProgram::share_played).map(Caveat::part_played),
            steps: subject
                .as_ref()
                .and_then(|subject| steps::of(subject).into_iter().next())
                .unwrap_or_default(),
        }
    }

    /// The main process's telling pools, and then the most telling of each other process.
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
