//! Which charts there are, and their files' names.

use super::{
    MAX_BARS, diff, flame, gpus, leaks, peak, processes, segments, step, tensors, timeline,
};
use memshim_analysis::Process;
use memshim_analysis::Summary;
use memshim_analysis::caveats::Warnings;
use memshim_analysis::gpu_usage::GpuUsage;
use memshim_analysis::resident::tree::Tree;
use memshim_analysis::tensors::alive::Alive;
use memshim_analysis::tensors::modules::{self, Module};
use memshim_analysis::tensors::operators::Operator;
use memshim_analysis::tensors::step_detail::StepDetail;
use memshim_analysis::views::diff::Diff;
use memshim_analysis::views::report_data::ReportData;
use memshim_analysis::words;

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
    pub fn all(data: &ReportData<'_>, rows: usize) -> anyhow::Result<Self> {
        let command = data.main.map(|main| main.command.clone()).unwrap_or_default();
        let mut charts = Self::new(command, &data.summary.warnings, true);
        let Some(main) = data.main else { return Ok(charts) };
        charts.summary(data.summary, main, rows)?;
        if let Some((_, pool, first)) = data.flames.first() {
            charts.add("flame.svg", |subject| {
                flame::draw(first, words::about(pool.estimated), subject)
            })?;
        }
        charts.processes(&data.tree, None)?;
        charts.step(data.step.as_ref())?;
        charts.modules(&data.modules, usize::MAX)?;
        charts.subject.extend(data.caveat.map(|_| "  (of the run's start and end)"));
        charts.operators(&data.operators, rows)?;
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
        self.add("peak.svg", |subject| peak::draw(main, &summary.numbers, subject, rows))?;
        self.add("leaks.svg", |subject| leaks::draw(summary, main, subject))?;
        self.gpus(&summary.gpus)?;
        if let Some(error) = summary.gpu_errors().next()
            && let Some(asked_bytes) = error.detail.asked_bytes
        {
            self.add("segments.svg", |subject| {
                segments::draw(error, &summary.numbers, asked_bytes, subject)
            })?;
        }
        self.alive(main.primary_pools().iter().find_map(|pool| pool.peak_tensors.as_ref()), rows)
    }

    pub fn processes(&mut self, tree: &Tree, pid: Option<u32>) -> anyhow::Result<()> {
        let mut shown = tree.largest(pid, 2 * MAX_BARS);
        shown.retain(|member| !member.samples.is_empty());
        if shown.is_empty() {
            Ok(())
        } else {
            self.add("procs.svg", |subject| processes::draw(tree, &shown, subject))
        }
    }

    pub fn gpus(&mut self, usage: &[GpuUsage]) -> anyhow::Result<()> {
        if usage.is_empty() { Ok(()) } else { self.add("gpus.svg", |_| gpus::draw(usage)) }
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
        let shown = modules::side_by_side(all, depth, MAX_BARS);
        if shown.is_empty() {
            Ok(())
        } else {
            self.add("modules.svg", |subject| tensors::modules(&shown, subject))
        }
    }

    pub fn step(&mut self, found: Option<&StepDetail>) -> anyhow::Result<()> {
        let Some(found) = found else { return Ok(()) };
        self.add("step.svg", |subject| step::by_role(found, subject))?;
        self.add("lifetimes.svg", |subject| step::lifetimes(found, subject))
    }
}
