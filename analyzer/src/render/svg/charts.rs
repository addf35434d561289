//! Which charts there are, and their files' names.

use memshim_trace::model::Trace;
use memshim_trace::pool::PoolKind;

use super::{MOST_BARS, gpus, leaks, peak, processes, segments, step, tensors, timeline};
use crate::findings::gpus::GpuBooks;
use crate::findings::resident::tree::Tree;
use crate::findings::tensors::Subject;
use crate::findings::tensors::alive::Alive;
use crate::findings::tensors::modules::{self, Module};
use crate::findings::tensors::operators::{self, Operator};
use crate::findings::tensors::step::Step;
use crate::findings::{Process, Summary, Symbols, Warnings};
use crate::render::words;

/// Collects charts. One with nothing to show is left out.
pub struct Charts {
    pub files: Vec<(&'static str, String)>,
    /// The line below each title.
    subject: String,
    is_wanted: bool,
}

impl Charts {
    pub fn new(command: Vec<String>, warnings: &Warnings, is_wanted: bool) -> Self {
        let mut subject = words::fit(&words::command(&command), 80);
        if !words::warnings(warnings).is_empty() {
            subject += "  (see the summary's notes)";
        }
        Self { files: Vec::new(), subject, is_wanted }
    }

    fn add(
        &mut self,
        name: &'static str,
        draw: impl FnOnce(&str) -> super::Drawn<String>,
    ) -> anyhow::Result<()> {
        if self.is_wanted {
            self.files.push((name, draw(&self.subject)?));
        }
        Ok(())
    }

    /// Every chart that has something to show of the main process.
    pub fn all(
        trace: &Trace,
        summary: &Summary,
        pool: Option<PoolKind>,
        rows: usize,
    ) -> anyhow::Result<Self> {
        let main = summary.main_process().filter(|main| !main.pools.is_empty());
        let command = main.map(|main| main.command.clone()).unwrap_or_default();
        let mut charts = Self::new(command, &summary.warnings, true);
        let Some(main) = main else { return Ok(charts) };
        charts.summary(summary, main, rows)?;
        if summary.processes.len() > 1 {
            charts.processes(&Tree::of(trace), None)?;
        }
        let symbols = Symbols::of(trace);
        if let Some(subject) = Subject::of(trace, &symbols, Some(main.pid), pool)
            .filter(|subject| subject.kind().holds_tensors())
        {
            charts.step(|| Step::of(&subject, None))?;
            charts.modules(&modules::of(&subject), usize::MAX)?;
            charts.operators(&operators::of(&subject), rows)?;
        }
        Ok(charts)
    }

    fn summary(&mut self, summary: &Summary, main: &Process, rows: usize) -> anyhow::Result<()> {
        if summary.processes.len() > 1 {
            self.subject += &format!("  (pid {})", main.pid);
        }
        self.add("memory.svg", |subject| timeline::draw(main, subject))?;
        self.add("peak.svg", |subject| peak::draw(main, subject, rows))?;
        self.add("leaks.svg", |subject| leaks::draw(summary, main, subject))?;
        self.gpus(&summary.gpus)?;
        if let Some(error) = summary.out_of_memory.first() {
            self.add("segments.svg", |subject| segments::draw(error, subject))?;
        }
        self.alive(main.telling_pools().iter().find_map(|pool| pool.peak_tensors.as_ref()), rows)
    }

    pub fn processes(&mut self, tree: &Tree, pid: Option<u32>) -> anyhow::Result<()> {
        let mut shown = tree.largest(pid, 2 * MOST_BARS);
        shown.retain(|member| !member.samples.is_empty());
        if shown.is_empty() {
            Ok(())
        } else {
            self.add("procs.svg", |subject| processes::draw(tree, &shown, subject))
        }
    }

    pub fn gpus(&mut self, books: &[GpuBooks]) -> anyhow::Result<()> {
        if books.is_empty() { Ok(()) } else { self.add("gpus.svg", |_| gpus::draw(books)) }
    }

    pub fn alive(&mut self, alive: Option<&Alive>, rows: usize) -> anyhow::Result<()> {
        let Some(alive) = alive.filter(|alive| !alive.tensors.is_empty()) else { return Ok(()) };
        self.add("tensors.svg", |subject| tensors::alive(alive, subject, rows))
    }

    pub fn operators(&mut self, all: &[Operator], rows: usize) -> anyhow::Result<()> {
        if all.is_empty() {
            Ok(())
        } else {
            self.add("ops.svg", |subject| tensors::operators(all, subject, rows))
        }
    }

    pub fn modules(&mut self, all: &[Module], depth: usize) -> anyhow::Result<()> {
        let shown = modules::side_by_side(all, depth, MOST_BARS);
        if shown.is_empty() {
            Ok(())
        } else {
            self.add("modules.svg", |subject| tensors::modules(&shown, subject))
        }
    }

    pub fn step(&mut self, find: impl FnOnce() -> Option<Step>) -> anyhow::Result<()> {
        let Some(found) = self.is_wanted.then(find).flatten() else { return Ok(()) };
        self.add("step.svg", |subject| step::by_role(&found, subject))?;
        self.add("lifetimes.svg", |subject| step::lifetimes(&found, subject))
    }
}
