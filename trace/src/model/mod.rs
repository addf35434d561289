//! A trace in memory: the sum of its records, ready for questions.

mod history;
mod pools;

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

pub use history::{History, Level, Point, PoolPoint};
pub use pools::PoolState;

use crate::Map;
use crate::context::{Context, ContextId, Label, NameId};
use crate::event::BlindSpot;
use crate::file::frames::Stop;
use crate::file::{OpenError, Reader};
use crate::pool::{Pool, PoolKind};
use crate::record::{self, Ending, Finish, Interval, Mark, ProgramId, Record};

#[derive(Default)]
pub struct Trace {
    pub run: Option<record::Run>,
    /// In order of [`ProgramId`], so the root comes first.
    pub programs: Vec<Program>,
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

/// A record that contradicts those before it.
#[derive(Debug)]
pub struct Inconsistent;

impl Trace {
    /// Reads all that is whole. Only a file that is no trace at all is an error.
    pub fn read(input: impl Read) -> Result<Self, OpenError> {
        let mut reader = Reader::new(input)?;
        let mut trace = Self::default();
        while trace.state == State::Recording {
            let at_byte = reader.position();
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
            Record::Names(id, names) => self.program(id)?.names.extend(names),
            Record::Contexts(id, contexts) => {
                let program = self.program(id)?;
                contexts.into_iter().try_for_each(|context| program.define(context))?;
            }
            Record::Sources(id, lines) => {
                let lines =
                    lines.into_iter().map(|source| ((source.file, source.line), source.text));
                self.program(id)?.sources.extend(lines);
            }
            Record::Interval(id, interval) => self.program(id)?.advance(&interval)?,
            Record::Lost(id, counts) => self.program(id)?.lost = counts,
            Record::Blind(id, spot) => _ = self.program(id)?.blind_spots.insert(spot),
            Record::Ended(id, ending) => self.program(id)?.ending = Some(ending),
            Record::Untraced(count) => self.untraced_processes = count,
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
    pub steps: u64,
    pub last_event_ns: u64,
    pub script_end_ns: Option<u64>,
    pub ending: Option<Ending>,
    pub lost: Vec<(Option<PoolKind>, u64)>,
    pub blind_spots: BTreeSet<BlindSpot>,
    names: Vec<Vec<u8>>,
    contexts: Vec<Context>,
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

    /// The labels from `id` up to the root, so the innermost comes first.
    pub fn labels(&self, id: ContextId) -> impl Iterator<Item = Label> + '_ {
        let path = std::iter::successors(self.context(id), |context| self.context(context.parent));
        path.map(|context| context.label)
    }

    pub fn source(&self, file: NameId, line: u32) -> Option<&str> {
        self.sources.get(&(file, line)).map(String::as_str)
    }

    fn define(&mut self, context: Context) -> Result<(), Inconsistent> {
        // Parents come first, so that no walk up the tree can loop.
        if context.parent.0 as usize > self.contexts.len() {
            return Err(Inconsistent);
        }
        self.contexts.push(context);
        Ok(())
    }

    fn advance(&mut self, interval: &Interval) -> Result<(), Inconsistent> {
        let mut changes = interval.pools.iter().flat_map(|pool| &pool.contexts);
        if changes.any(|change| change.context.0 as usize > self.contexts.len()) {
            return Err(Inconsistent);
        }
        let mut point = Point::new(interval, self.steps, self.script_end_ns.is_some());
        for change in &interval.pools {
            let state = self.pools.entry(change.pool).or_default();
            point.pools.push(state.advance(change, self.steps));
        }
        self.history.push(point);
        self.last_event_ns = self.last_event_ns.max(interval.end_ns);
        match interval.mark {
            Some(Mark::Step) => self.steps += 1,
            Some(Mark::ScriptEnd) => {
                self.script_end_ns = Some(interval.end_ns);
                self.pools.values_mut().for_each(PoolState::note_script_end);
            }
            None => {}
        }
        Ok(())
    }

    /// What `pool` held when the script ended, or else at the last event.
    pub fn live(&self, pool: Pool) -> Vec<(ContextId, crate::pool::Amount)> {
        let state = self.pools.get(&pool);
        state.map(|state| state.live(self.script_end_ns.is_some())).unwrap_or_default()
    }
}
