//! A trace in memory: the sum of its records, ready for questions.

mod gpus;
mod history;
mod pools;
mod story;

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

pub use gpus::{Gpu, MOST_POST_MORTEMS, PostMortem};
pub use history::{History, Level, Point, PoolPoint};
pub use pools::PoolState;
pub use story::{Module, Story, Volume};

use crate::Map;
use crate::context::{Context, ContextId, Label, MAX_CONTEXTS, MAX_DEPTH, MAX_NAME_BYTES, NameId};
use crate::event::BlindSpot;
use crate::file::frames::Stop;
use crate::file::{OpenError, Reader};
use crate::gpu::GpuRecord;
use crate::holder::{Collected, Look};
use crate::pool::{Amount, Pool, PoolKind};
use crate::record::{self, Ending, Finish, How, Interval, Mark, ProgramId, Record};
use crate::resident::{CgroupId, Copied, Heap, Machine, Resident, Sample};
use crate::steps::{Signal, Tally};

#[derive(Default)]
pub struct Trace {
    pub run: Option<record::Run>,
    /// In order of [`ProgramId`], so the root comes first.
    pub programs: Vec<Program>,
    /// In order of time, as are a program's samples.
    pub machine: Vec<Machine>,
    pub untraced_processes: u64,
    pub skipped_records: u64,
    pub state: State,
}

/// How much of the run a [`Trace`] covers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    Finished(Finish),
    /// The job and its recorder are still at work.
    #[default]
    Recording,
    /// The recorder is dead. What the rings held has been added, but is not in the file.
    Unsealed,
    /// The file stops early, and there are no rings to go on with.
    Cut {
        at_byte: u64,
    },
    Damaged {
        at_byte: u64,
    },
}

/// A record that contradicts those before it, or passes a limit.
#[derive(Debug)]
pub struct Inconsistent;

impl Trace {
    /// Reads all that is whole. Only a file that is no trace at all is an error.
    pub fn read(input: impl Read) -> Result<Self, OpenError> {
        Self::read_with(input, &|_| {})
    }

    /// `progress` is told how many bytes have been read.
    pub fn read_with(input: impl Read, progress: &dyn Fn(u64)) -> Result<Self, OpenError> {
        let mut reader = Reader::new(input)?;
        let mut trace = Self::default();
        while trace.state == State::Recording {
            let at_byte = reader.position();
            progress(at_byte);
            let records = reader.next_frame()?;
            match records.map(|records| records.into_iter().try_for_each(|r| trace.apply(r))) {
                Ok(Ok(())) => {}
                Err(Stop::Cut) => trace.state = State::Cut { at_byte },
                Err(Stop::Damaged) | Ok(Err(Inconsistent)) => {
                    trace.state = State::Damaged { at_byte }
                }
            }
        }
        trace.skipped_records = reader.skipped_records();
        Ok(trace)
    }

    pub fn apply(&mut self, record: Record) -> Result<(), Inconsistent> {
        match record {
            Record::Run(run) => self.run = Some(run),
            Record::Program(identity) => self.programs.push(Program {
                last_event_ns: identity.started_ns,
                identity,
                ..Program::default()
            }),
            Record::Names(id, names) => {
                let known = &mut self.program(id)?.names;
                let fits = known.len() + names.len() <= MAX_CONTEXTS as usize
                    && names.iter().all(|name| name.len() <= MAX_NAME_BYTES);
                fits.then(|| known.extend(names)).ok_or(Inconsistent)?;
            }
            Record::Contexts(id, contexts) => {
                let program = self.program(id)?;
                contexts.into_iter().try_for_each(|context| program.define(context))?;
            }
            Record::Sources(id, lines) => {
                let lines =
                    lines.into_iter().map(|source| ((source.file, source.line), source.text));
                self.program(id)?.sources.extend(lines);
            }
            Record::Interval(id, mut interval) => {
                let pools = interval.pools.len();
                interval.pools.retain(|change| change.pool.kind != PoolKind::Unknown);
                let program = self.program(id)?;
                if interval.pools.len() < pools {
                    program.blind_spots.insert(BlindSpot::Unknown);
                }
                program.advance(&interval)?;
            }
            Record::Lost(id, counts) => self.program(id)?.lost = counts,
            Record::Blind(id, spot) => _ = self.program(id)?.blind_spots.insert(spot),
            Record::Ended(id, ending) => self.program(id)?.ending = Some(ending),
            Record::Status(id, how) => self.program(id)?.learn_status(how)?,
            Record::Untraced(count) => self.untraced_processes = count,
            Record::Gpu(id, record) => self.program(id)?.note_gpu(record)?,
            Record::Story(id, chapter) => self.program(id)?.read_chapter(chapter)?,
            Record::Volume(id, opening) => self.program(id)?.open_volume(opening)?,
            Record::Reduced(id) => self.program(id)?.is_reduced = true,
            Record::Module(id, module, fact) => {
                let program = self.program(id)?;
                program.check([module])?;
                program.modules.entry(module).or_default().learn(fact);
            }
            Record::Look(id, look) => {
                let program = self.program(id)?;
                program.check(look.rows.iter().map(|row| row.context))?;
                program.check(
                    look.rows.iter().flat_map(|row| &row.paths).map(|holding| holding.path),
                )?;
                program.looks.push(look);
            }
            Record::Collected(id, collected) => {
                let program = self.program(id)?;
                program.check(collected.rows.iter().map(|(_, context, _)| *context))?;
                program.collected.push(collected);
            }
            Record::Resident(id, Resident::Sample(sample)) => {
                let samples = &mut self.program(id)?.samples;
                samples
                    .insert(samples.partition_point(|other| other.at_ns <= sample.at_ns), sample);
            }
            Record::Resident(id, Resident::Heap(at_ns, heap)) => {
                self.program(id)?.heaps.push((at_ns, heap))
            }
            Record::Resident(id, Resident::Copied(copied)) => {
                self.program(copied.parent)?
                    .check(copied.rows.iter().map(|(context, _)| *context))?;
                self.program(id)?.copied = Some(copied);
            }
            Record::Resident(id, Resident::Joined { at_ns, cgroup }) => {
                self.program(id)?.cgroups.push((at_ns, cgroup))
            }
            Record::Machine(machine) => self.machine.push(machine),
            Record::Finished(finish) => self.state = State::Finished(finish),
        }
        Ok(())
    }

    fn program(&mut self, id: ProgramId) -> Result<&mut Program, Inconsistent> {
        self.programs.get_mut(id.0 as usize).ok_or(Inconsistent)
    }
}

/// A process from its fork or exec to its exit or next exec.
#[derive(Default)]
pub struct Program {
    pub identity: record::Program,
    pub pools: BTreeMap<Pool, PoolState>,
    pub history: History,
    /// By the program's own numbers for its devices.
    pub gpus: BTreeMap<u8, Gpu>,
    pub story: Story,
    /// By the context that is the module's `Part`.
    pub modules: BTreeMap<ContextId, Module>,
    /// Up to the end of the script.
    pub ticks: Tally,
    pub looks: Vec<Look>,
    pub collected: Vec<Collected>,
    pub samples: Vec<Sample>,
    /// Each with its time.
    pub heaps: Vec<(u64, Heap)>,
    /// The latest.
    pub copied: Option<Copied>,
    pub last_event_ns: u64,
    pub script_end_ns: Option<u64>,
    pub ending: Option<Ending>,
    /// It did not pass the shim's exit hook, so `ending` is what its parent or the kernel said.
    pub ended_unseen: bool,
    /// Each with the time from which the program was in it.
    cgroups: Vec<(u64, CgroupId)>,
    pub lost: Vec<(Option<PoolKind>, u64)>,
    pub blind_spots: BTreeSet<BlindSpot>,
    /// Only its totals are known.
    pub is_reduced: bool,
    names: Vec<Vec<u8>>,
    contexts: Vec<Context>,
    depths: Vec<u16>,
    sources: Map<(NameId, u32), String>,
}

impl Program {
    pub fn names(&self) -> &[Vec<u8>] {
        &self.names
    }

    pub fn name(&self, id: NameId) -> &[u8] {
        self.names.get(id.0 as usize).map_or(&[], Vec::as_slice)
    }

    /// Every context but the root. A parent comes before its children.
    pub fn contexts(&self) -> &[Context] {
        &self.contexts
    }

    /// `None` for the root.
    pub fn context(&self, id: ContextId) -> Option<Context> {
        self.contexts.get((id.0 as usize).checked_sub(1)?).copied()
    }

    /// `id` and its ancestors, ending with the root.
    pub fn lineage(&self, id: ContextId) -> impl Iterator<Item = ContextId> + '_ {
        std::iter::successors(Some(id), |id| Some(self.context(*id)?.parent))
    }

    /// The labels from `id` up to the root, so the innermost comes first.
    pub fn labels(&self, id: ContextId) -> impl Iterator<Item = Label> + '_ {
        self.lineage(id).filter_map(|id| Some(self.context(id)?.label))
    }

    pub fn source(&self, file: NameId, line: u32) -> Option<&str> {
        self.sources.get(&(file, line)).map(String::as_str)
    }

    /// The cgroup that it was last seen in by `at_ns`, or else the first that it was seen in.
    pub fn cgroup_at(&self, at_ns: u64) -> CgroupId {
        let joined = self.cgroups.iter().rfind(|(since_ns, _)| *since_ns <= at_ns);
        joined.or(self.cgroups.first()).map(|(_, cgroup)| *cgroup).unwrap_or_default()
    }

    fn learn_status(&mut self, how: How) -> Result<(), Inconsistent> {
        self.ending.as_mut().ok_or(Inconsistent)?.how = how;
        self.ended_unseen = true;
        Ok(())
    }

    fn check(&self, used: impl IntoIterator<Item = ContextId>) -> Result<(), Inconsistent> {
        let all_defined = used.into_iter().all(|id| id.0 as usize <= self.contexts.len());
        if all_defined { Ok(()) } else { Err(Inconsistent) }
    }

    fn note_gpu(&mut self, record: GpuRecord) -> Result<(), Inconsistent> {
        match record {
            GpuRecord::Identity(identity) => self.gpu(identity.device).identity = Some(identity),
            GpuRecord::Books { device, peak, now } => {
                self.gpu(device).has_unseen_segments |=
                    now.outside_tensor_bytes.max(peak.outside_tensor_bytes) > 0;
                self.gpu(device).peak = peak;
                if self.script_end_ns.is_none() {
                    self.gpu(device).end = now;
                }
            }
            GpuRecord::Reading { device, reading } => self.gpu(device).add_reading(reading),
            GpuRecord::Retry { request, withdraws } => {
                self.check([request.context])?;
                let gpu = self.gpu(request.device);
                gpu.add_retry(request.context, request.size);
                if withdraws {
                    gpu.withdraw(request.context);
                }
            }
            GpuRecord::Withdrawn(request) => self.gpu(request.device).withdraw(request.context),
            GpuRecord::OutOfMemory(record) => {
                let request = record.failure.request;
                let pieces = record.segments.iter().flat_map(|segment| &segment.pieces);
                self.check(pieces.map(|piece| piece.context).chain([request.context]))?;
                let pool = self.pools.get(&self.telling_pool(request.device));
                let (alive, allocations) =
                    pool.map(|pool| (pool.live(false), pool.allocated.blocks)).unwrap_or_default();
                let ticks = self.ticks.clone();
                self.gpu(request.device).add_post_mortem(PostMortem {
                    record,
                    ticks,
                    alive,
                    allocations,
                });
            }
        }
        Ok(())
    }

    fn gpu(&mut self, device: u8) -> &mut Gpu {
        self.gpus.entry(device).or_default()
    }

    /// The pool that says most about who uses a device: its tensors, if it has had any.
    pub fn telling_pool(&self, device: u8) -> Pool {
        let tensors = Pool::on(PoolKind::CudaTensors, device);
        if self.pools.contains_key(&tensors) {
            tensors
        } else {
            Pool::on(PoolKind::CudaReserved, device)
        }
    }

    fn define(&mut self, context: Context) -> Result<(), Inconsistent> {
        // Parents come first, so that no walk up the tree can loop.
        self.check([context.parent])?;
        if let Label::Module(part) = context.label {
            self.check([part])?;
        }
        let above = self.depths.get((context.parent.0 as usize).wrapping_sub(1)).copied();
        let depth = above.unwrap_or(0) + 1;
        if depth > MAX_DEPTH || self.contexts.len() >= MAX_CONTEXTS as usize {
            return Err(Inconsistent);
        }
        self.depths.push(depth);
        self.contexts.push(context);
        Ok(())
    }

    fn advance(&mut self, interval: &Interval) -> Result<(), Inconsistent> {
        self.check(
            interval.pools.iter().flat_map(|pool| &pool.contexts).map(|change| change.context),
        )?;
        let teardown = self.script_end_ns.is_some();
        let mut point = Point::new(interval, teardown);
        for change in &interval.pools {
            let state = self.pools.entry(change.pool).or_default();
            point.pools.push(state.advance(change));
            if change.peak_ns.is_some() {
                state.date_peak(&self.ticks, interval);
            }
        }
        if !teardown {
            self.ticks.pass_interval(interval);
        }
        let signal = self.ticks.best();
        self.history.push(point, interval.weight(signal), signal);
        self.last_event_ns = self.last_event_ns.max(interval.end_ns);
        if interval.mark == Some(Mark::ScriptEnd) {
            self.script_end_ns = Some(interval.end_ns);
            self.pools.values_mut().for_each(PoolState::note_script_end);
        }
        Ok(())
    }

    /// The steps that ended after `from_ns` and by `to_ns`, if any did.
    pub fn steps_between(&self, from_ns: u64, to_ns: u64) -> Option<f64> {
        let signal = self.ticks.best()?;
        let within = self
            .history
            .points()
            .iter()
            .filter(|point| from_ns < point.end_ns && point.end_ns <= to_ns);
        Some(within.map(|point| point.ticks(signal) as f64).sum()).filter(|steps| *steps > 0.0)
    }

    /// The signal that gives the program its steps, and their number.
    pub fn steps(&self) -> Option<(Signal, u64)> {
        self.ticks.best().map(|signal| (signal, self.ticks.steps(signal)))
    }

    /// Whether a block of `pool` may be a sample that stands for many.
    pub fn is_sampled(&self, pool: Pool) -> bool {
        pool == Pool::PYTHON
            || pool == Pool::HEAP && self.blind_spots.contains(&BlindSpot::HeapSampled)
    }

    /// What `pool` held when the script ended, or else at the last event.
    pub fn live(&self, pool: Pool) -> Vec<(ContextId, Amount)> {
        let state = self.pools.get(&pool);
        state.map(|state| state.live(self.script_end_ns.is_some())).unwrap_or_default()
    }
}
