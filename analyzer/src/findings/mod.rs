//! The answers, as plain data: a file for each question. Nothing here prints.

mod caveats;
mod checkup;
mod contents;
mod cycles;
pub mod diff;
pub mod dossier;
mod ending;
pub mod flame;
pub mod gate;
pub mod gpus;
pub mod growing;
mod leaks;
mod numbering;
mod out_of_memory;
mod pools;
pub mod resident;
mod role;
mod sites;
pub mod stacks;
mod symbols;
pub mod tensors;
pub mod timeline;
mod work;

use std::collections::HashMap;

pub use caveats::{Caveat, Warnings};
pub use checkup::{Checkup, Python};
pub use contents::{Contents, Row};
pub use cycles::Cycle;
pub use ending::{Ending, SIGINT};
pub use leaks::holder::{Holder, Kind as HolderKind};
pub use leaks::{Judged, Leak, Recurring};
use memshim_trace::model::{Program, Trace};
use memshim_trace::pool::PoolKind;
use memshim_trace::steps::Signal;
pub use numbering::SiteDetail;
pub use out_of_memory::{Cause, OutOfMemory, Outcome, Retries};
pub use pools::{PoolSummary, Span, sampling_error};
use resident::books::Books;
use resident::copies::Copies;
use resident::fragmentation::Fragmentation;
use resident::kill::Kill;
use role::{Role, WholeRun};
use sites::Sites;
pub use sites::{Frame, Place};
pub use symbols::Symbols;
pub use work::Phase;

/// A process that never had this much is not worth a line of text.
const MINOR_BYTES: u64 = 4 << 20;

#[derive(Clone, Copy, Default)]
pub struct Question {
    pub pid: Option<u32>,
    pub pool: Option<PoolKind>,
    pub fold_imports: bool,
}

pub struct Summary {
    pub run_id: Option<u64>,
    pub host: String,
    pub warnings: Warnings,
    /// The root's command line, and how the root ended.
    pub command: Vec<String>,
    pub ending: Option<Ending>,
    /// The best signal that any process gave, and the most steps by it.
    pub steps: Option<(Signal, u64)>,
    /// In order of starting.
    pub processes: Vec<Process>,
    /// Worst first.
    pub leaks: Vec<Leak>,
    pub cycles: Vec<Cycle>,
    pub fragmentation: Vec<Fragmentation>,
    /// By parent.
    pub copies: Vec<Copies>,
    /// Largest first.
    pub recurring: Vec<Recurring>,
    pub kill: Option<Kill>,
    /// Fatal ones first, then the earliest.
    pub out_of_memory: Vec<OutOfMemory>,
    pub retries: Vec<Retries>,
    pub gpus: Vec<gpus::GpuBooks>,
    /// The processes that piled up memory, and were too short to be judged.
    unjudged: Vec<u32>,
    numbers: HashMap<Option<(String, u32)>, usize>,
}

pub struct Process {
    pub pid: u32,
    /// `None` if the parent is not in the trace.
    pub parent: Option<u32>,
    pub started_ns: u64,
    /// After its last exec.
    pub command: Vec<String>,
    pub ending: Option<Ending>,
    /// Whether "live" is at the end of a Python script, and not at the last event.
    pub script_ended: bool,
    pub peak_rss_bytes: Option<u64>,
    /// Samples of it, each with its time.
    pub rss: Vec<(u64, u64)>,
    pub books: Option<Books>,
    pub steps: Option<(Signal, u64)>,
    pub judged: Judged,
    role: Role,
    /// Each pool before the one that lies inside it.
    pub pools: Vec<PoolSummary>,
}

impl Summary {
    pub fn of(trace: &Trace, question: Question) -> Self {
        let symbols = &Symbols::of(trace);
        let tree = processes_of(trace);
        let root = tree.first().and_then(|programs| programs.last());
        let mut summary = Self {
            run_id: trace.run.as_ref().map(|run| run.id),
            host: trace.run.as_ref().map(|run| sites::text_of(&run.host)).unwrap_or_default(),
            warnings: Warnings::of(trace),
            command: root.map(|root| command_of(root)).unwrap_or_default(),
            ending: root.and_then(|root| Ending::of(trace, root)),
            steps: None,
            processes: Vec::new(),
            leaks: Vec::new(),
            cycles: Vec::new(),
            fragmentation: Vec::new(),
            copies: resident::copies::of(trace, symbols),
            recurring: Vec::new(),
            kill: resident::kill::of(trace, symbols),
            out_of_memory: Vec::new(),
            retries: Vec::new(),
            gpus: gpus::of(trace, question.pid),
            unjudged: Vec::new(),
            numbers: HashMap::new(),
        };
        let run = WholeRun::of(trace, summary.warnings.last_event_ns);
        for programs in tree
            .iter()
            .filter(|programs| question.pid.is_none_or(|pid| pid == programs[0].identity.pid))
        {
            let all_sites: Vec<_> =
                programs.iter().map(|program| Sites::of(program, symbols)).collect();
            let (mut judged, mut role) = (Judged::TooShort, Role::Job);
            for sites in &all_sites {
                role = run.role_of(sites);
                judged = summary.examine(sites, role);
            }
            summary.processes.push(Process::of(&all_sites, judged, role, trace, question));
        }
        // Where nothing at all was judged, the verdict itself says so.
        if summary.processes.iter().any(|process| process.judged != Judged::TooShort) {
            let first = summary.unjudged.first().map(|pid| Caveat::GrewUnjudged { pid: *pid });
            summary.warnings.caveats.extend(first);
        }
        let is_asked = |leak: &Leak| {
            question.pool.is_none_or(|kind| leak.parts.iter().any(|(pool, _)| pool.kind == kind))
        };
        summary.leaks.retain(is_asked);
        for leak in &mut summary.leaks {
            leak.outlook = resident::limits::outlook(leak, trace, &summary.gpus);
        }
        summary.copies.retain(|worker| {
            question.pid.is_none_or(|pid| pid == worker.pid || pid == worker.parent)
        });
        summary.recurring.retain(|found| question.pool.is_none_or(|kind| found.pool.kind == kind));
        summary.recurring.sort_by_key(|found| std::cmp::Reverse(found.bytes));
        summary.leaks.sort_by(|a, b| b.bytes_per_second.total_cmp(&a.bytes_per_second));
        summary
            .out_of_memory
            .sort_by_key(|error| (error.outcome != Outcome::Fatal, error.split.at_ns));
        summary.retries.sort_by_key(|retries| std::cmp::Reverse(retries.count));
        summary.steps = best_steps(summary.processes.iter().filter_map(|process| process.steps));
        summary.number_sites();
        summary
    }

    /// Adds what is wrong with one program.
    fn examine(&mut self, sites: &Sites<'_>, role: Role) -> Judged {
        let (judged, mut leaks, mut recurring) = leaks::find(sites, role);
        for cycle in cycles::of(sites) {
            // Each collection leaves a little to an older generation, which is the same fault.
            leaks.retain(|leak| {
                leak.place.line() != cycle.place.line() || leak.amount.bytes > 2 * cycle.most.bytes
            });
            recurring.retain(|found| found.place.line() != cycle.place.line());
            self.cycles.push(cycle);
        }
        recurring.retain(|found| {
            found.holder.as_ref().is_none_or(|holder| holder.kind != HolderKind::Cycle)
                || self.cycles.is_empty()
        });
        self.recurring.extend(recurring);
        self.fragmentation.extend(resident::fragmentation::of(sites.program, &mut leaks));
        for error in out_of_memory::of(sites) {
            // A leak can fill a GPU before the run is long enough to be judged as a whole.
            if let Cause::Leak(leak, _) = &error.cause
                && leaks.iter().all(|known| !known.has_line(&leak.place))
            {
                leaks.push(Leak::clone(leak));
            }
            self.out_of_memory.push(error);
        }
        let pid = sites.program.identity.pid;
        if leaks.is_empty() && judged == Judged::TooShort && leaks::may_have_leaked(sites) {
            self.unjudged.push(pid);
        }
        let has_holes = self.fragmentation.iter().any(|holes| holes.pid == pid);
        if leaks.is_empty() && !has_holes && role != Role::Tool {
            let growth = resident::books::unexplained_growth(sites.program);
            self.warnings
                .caveats
                .extend(growth.map(|bytes| Caveat::UnexplainedGrowth { pid, bytes }));
        }
        self.leaks.extend(leaks);
        self.retries.extend(out_of_memory::retries(sites));
        judged
    }

    /// The process that the text and the charts show in full: the one in the worst trouble, or
    /// else the largest, of those with tensors if there are any, and a tool only as a last resort.
    pub fn main_process(&self) -> Option<&Process> {
        let in_trouble = self
            .out_of_memory
            .first()
            .map(|error| error.pid)
            .or(self.leaks.first().map(|leak| leak.pid))
            .or(self.cycles.first().map(|cycle| cycle.pid))
            .or(self.fragmentation.first().map(|holes| holes.pid));
        // Of equals, the earliest.
        self.processes.iter().rev().max_by_key(|process| {
            (
                Some(process.pid) == in_trouble,
                process.pools.iter().any(|pool| pool.pool.kind.holds_tensors()),
                process.role != Role::Tool,
                process.largest_peak_bytes(),
            )
        })
    }

    /// Of two summaries, the greater is in the worse trouble.
    pub fn gravity(&self) -> impl Ord + use<> {
        let ran_out = !self.out_of_memory.is_empty()
            || self.kill.as_ref().is_some_and(|kill| kill.is_likely_for_memory());
        let others = self.cycles.len() + self.fragmentation.len() + self.copies.len();
        let fastest = self.leaks.first().map(|leak| leak.bytes_per_second as u64);
        let largest = self.main_process().map(Process::largest_peak_bytes);
        (largest.is_some(), ran_out, fastest, others > 0, largest)
    }

    /// Whether the site of `place` leaks in the main process.
    pub fn leaks_at(&self, place: &Place) -> bool {
        let pid = self.main_process().map(|main| main.pid);
        self.leaks.iter().any(|leak| Some(leak.pid) == pid && leak.has_line(place))
    }
}

pub fn signed(bytes: u64) -> i64 {
    bytes.try_into().unwrap_or(i64::MAX)
}

/// Lower is better. All loops rank alike.
fn rank_of(signal: Signal) -> Signal {
    if matches!(signal, Signal::Loop(_)) { Signal::Loop(Default::default()) } else { signal }
}

fn best_steps(all: impl Iterator<Item = (Signal, u64)>) -> Option<(Signal, u64)> {
    all.min_by_key(|(signal, steps)| (rank_of(*signal), std::cmp::Reverse(*steps)))
}

/// The programs of each process: more than one where it called exec.
fn processes_of(trace: &Trace) -> Vec<Vec<&Program>> {
    let (mut processes, mut places) = (Vec::<Vec<_>>::new(), HashMap::new());
    for program in &trace.programs {
        let place = *places
            .entry((program.identity.pid, program.identity.start_ticks))
            .or_insert(processes.len());
        processes.resize_with(processes.len().max(place + 1), Vec::new);
        processes[place].push(program);
    }
    processes
}

fn command_of(program: &Program) -> Vec<String> {
    program.identity.arguments.iter().map(|argument| sites::text_of(argument)).collect()
}

impl Process {
    fn of(
        programs: &[Sites<'_>],
        judged: Judged,
        role: Role,
        trace: &Trace,
        question: Question,
    ) -> Self {
        let (first, last) = (programs[0].program, programs[programs.len() - 1].program);
        let mut pools = pools::of(programs, question.fold_imports);
        if let Some(kind) = question.pool {
            pools.retain(|pool| pool.pool.kind == kind);
            pools.iter_mut().for_each(|pool| (pool.is_telling, pool.inside) = (true, None));
        }
        let is_traced =
            |pid: &u32| trace.programs.iter().any(|program| program.identity.pid == *pid);
        Self {
            pid: first.identity.pid,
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
            books: resident::books::of(last),
            judged,
            role,
            pools,
        }
    }

    /// Mappings may be untouched, so they count only where they are telling.
    pub fn largest_pool(&self) -> Option<&PoolSummary> {
        let counts = |pool: &&PoolSummary| pool.is_telling || pool.pool.kind != PoolKind::Mmap;
        self.pools.iter().rev().filter(counts).max_by_key(|pool| pool.peak_bytes)
    }

    pub fn largest_peak_bytes(&self) -> u64 {
        self.largest_pool().map_or(0, |pool| pool.peak_bytes)
    }

    pub fn is_minor(&self) -> bool {
        self.largest_peak_bytes() < MINOR_BYTES
    }

    /// The pools whose contents say most, the larger first. Tensors lead unless they are dwarfed.
    pub fn telling_pools(&self) -> Vec<&PoolSummary> {
        let weight = |pool: &PoolSummary| {
            pool.peak_bytes.saturating_mul(if pool.pool.kind.holds_tensors() { 10 } else { 1 })
        };
        let mut pools: Vec<_> = self.pools.iter().filter(|pool| pool.is_telling).collect();
        pools.sort_by_key(|pool| std::cmp::Reverse(weight(pool)));
        pools
    }
}
