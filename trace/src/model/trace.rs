//! A whole trace, and how each record adds to it.

use std::io::Read;

use super::{Inconsistent, Program};
use crate::context::{MAX_CONTEXTS, MAX_NAME_BYTES};
use crate::coverage::BlindSpot;
use crate::file::frames::Stop;
use crate::file::{OpenError, Reader};
use crate::pool::PoolKind;
use crate::record::{self, Finish, ProgramId, Record};
use crate::resident::{Machine, Resident};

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
    /// The job and its recorder are still running.
    #[default]
    Recording,
    /// The recorder is dead. The events left in the rings were read too, but are not in the file.
    Unsealed,
    /// The file stops early, and there are no rings to read the rest from.
    Cut {
        at_byte: u64,
    },
    Damaged {
        at_byte: u64,
    },
}

impl Trace {
    /// Reads every intact frame. A cut or damaged trace is not an error, and only sets `state`.
    pub fn read(input: impl Read) -> Result<Self, OpenError> {
        Self::read_with(input, &|_| {})
    }

    /// Like [`Self::read`], and calls `progress` with the number of bytes read so far.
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
            Record::Program(identity) => self.programs.push(Program::new(identity)),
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
            Record::TensorLog(id, chunk) => self.program(id)?.read_chunk(chunk)?,
            Record::LogSection(id, keyframe) => self.program(id)?.open_section(keyframe)?,
            Record::Reduced(id) => self.program(id)?.is_reduced = true,
            Record::Module(id, module, info) => {
                let program = self.program(id)?;
                program.check([module])?;
                program.modules.entry(module).or_default().learn(info);
            }
            Record::HolderScan(id, scan) => {
                let program = self.program(id)?;
                program.check(scan.rows.iter().map(|row| row.context))?;
                program.check(
                    scan.rows.iter().flat_map(|row| &row.paths).map(|holding| holding.path),
                )?;
                program.holder_scans.push(scan);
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
            Record::SelfTest(id, check, has_passed) => {
                self.program(id)?.torch_checks.insert(check, has_passed);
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
