//! Which charts there are, and their files' names.

use super::{
    MOST_BARS, diff, flame, gpus, leaks, peak, processes, segments, step, tensors, timeline,
};
use crate::findings::diff::Diff;
use crate::findings::dossier::Dossier;
use crate::findings::gpus::GpuBooks;
use crate::findings::resident::tree::Tree;
use crate::findings::tensors::alive::Alive;
use crate::findings::tensors::modules::{self, Module};
use crate::findings::tensors::operators::Operator;
use crate::findings::tensors::step::Step;
use crate::findings::{Process, Summary, Warnings};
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

    pub const NAMES: [&'static str; 12] = [
        "leaks.svg",
        "segments.svg",
        "memory.svg",
        "peak.svg",
        "flame.svg",
        "tensors.svg",
        "step.svg",
        "lifetimes.svg",
        "modules.svg",
        "ops.svg",
        "gpus.svg",
        "procs.svg",
    ];

    /// Every chart that has something to show of the main process, in the order of [`Self::NAMES`].
    pub fn all(dossier: &Dossier<'_>, rows: usize) -> anyhow::Result<Self> {
        let command = dossier.main.map(|main| main.command.clone()).unwrap_or_default();
        let mut charts = Self::new(command, &dossier.summary.warnings, true);
        let Some(main) = dossier.main else { return Ok(charts) };
        charts.summary(dossier.summary, main, rows)?;
        if let Some((_, pool, first)) = dossier.flames.first() {
            charts.add("flame.svg", |subject| {
                flame::draw(first, words::about(pool.estimated), subject)
            })?;
        }
        charts.processes(&dossier.tree, None)?;
        charts.step(dossier.step.as_ref())?;
        charts.modules(&dossier.modules, usize::MAX)?;
        charts.subject.extend(dossier.caveat.map(|_| "  (of the run's start and end)"));
        charts.operators(&dossier.operators, rows)?;
        charts.files.sort_by_key(|(name, _)| Self::NAMES.iter().position(|own| own == name));
        Ok(charts)
    }

    pub fn diff(&mut self, found: &Diff<'_>) -> anyhow::Result<()> {
        if found.pools.is_empty() {
            Ok(())
        } else {
            self.add("diff.svg", |subject| diff::draw(found, subject))
        }
    }

    fn summary(&mut self, summary: &Summary, main: &Process, rows: usize) -> anyhow::Result<()> {
        if summary.processes.len() > 1 {
            self.subject += &format!("  (pid {})", main.pid);
        }
        self.add("memory.svg", |subject| timeline::draw(summary, main, subject))?;
        self.add("peak.svg", |subject| peak::draw(main, subject, rows))?;
        self.add("leaks.svg", |subject| leaks::draw(summary, main, subject))?;
        self.gpus(&summary.gpus)?;
        if let Some(error) = summary.out_of_memory.first()
            && let Some(asked_bytes) = error.asked_bytes
        {
            self.add("segments.svg", |subject| segments::draw(error, asked_bytes, subject))?;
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

    pub fn step(&mut self, found: Option<&Step>) -> anyhow::Result<()> {
        let Some(found) = found else { return Ok(()) };
        self.add("step.svg", |subject| step::by_role(found, subject))?;
        self.add("lifetimes.svg", |subject| step::lifetimes(found, subject))
    }
}
