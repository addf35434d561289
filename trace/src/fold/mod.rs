//! The fold: turns a program's events into intervals of exact counters.
//!
//! A small job makes millions of events a second, and most blocks die within a millisecond. The
//! fold keeps the live blocks by address and, per pool and context, what is live, how low that
//! got and what it was at the pool's peak. An interval reports only the contexts where one of
//! these is news, so a steady loop costs little however much it allocates.

mod blocks;
mod ledger;

pub use blocks::{Block, BlockChange, Blocks};
use ledger::Ledger;

use crate::Map;
use crate::context::{Context, ContextId, MAX_CONTEXTS};
use crate::event::{Event, ThreadToken};
use crate::pool::{Pool, PoolKind};
use crate::record::{Interval, Mark, ProgramId, Record};

/// An interval lasts a thousandth of the program's age, and at least this long.
const SHORTEST_INTERVAL_NS: u64 = 2_000_000;

pub struct Fold {
    program: ProgramId,
    started_ns: u64,
    blocks: Blocks,
    ledgers: Vec<Ledger>,
    /// What each thread's latest lift took.
    lifted: Map<ThreadToken, Vec<(u64, Block)>>,
    /// The start of the open interval, and when it is due to close.
    open: Option<(u64, u64)>,
    now_ns: u64,
    script_ended: bool,
    names: Vec<Vec<u8>>,
    contexts: Vec<Context>,
    records: Vec<Record>,
}

impl Fold {
    pub fn new(program: ProgramId, started_ns: u64) -> Self {
        Self {
            program,
            started_ns,
            blocks: Blocks::default(),
            ledgers: Vec::new(),
            lifted: Map::default(),
            open: None,
            now_ns: started_ns,
            script_ended: false,
            names: Vec::new(),
            contexts: Vec::new(),
            records: Vec::new(),
        }
    }

    /// Takes over from a fold that wrote `program` and had `blocks` live.
    pub fn resume(id: ProgramId, program: &crate::model::Program, blocks: Blocks) -> Self {
        let mut fold = Self::new(id, program.identity.started_ns);
        fold.now_ns = program.last_event_ns;
        fold.script_ended = program.script_end_ns.is_some();
        for (pool, state) in &program.pools {
            fold.ledger(*pool).inherit_peak(state.peak_bytes);
        }
        for (_, block) in blocks.iter() {
            fold.ledger(block.pool).inherit(block.context, block.size);
        }
        Self { blocks, ..fold }
    }

    #[inline(always)]
    pub fn apply(&mut self, time_ns: u64, event: Event<'_>) {
        // An event that was published late counts from when it was seen.
        let time_ns = time_ns.max(self.now_ns);
        if self.open.is_none_or(|(_, due_ns)| time_ns >= due_ns) {
            self.close(None);
            let length_ns = ((time_ns - self.started_ns) / 1000).max(SHORTEST_INTERVAL_NS);
            self.open = Some((time_ns, time_ns.saturating_add(length_ns)));
        }
        self.now_ns = time_ns;
        match event {
            Event::Allocate { pool, address, size, context } => {
                self.allocate(address, Block { size, context, pool });
            }
            Event::Release { kind, address } => {
                // An unknown block was inherited through fork, or is older than the shim.
                if let Some(block) = self.blocks.remove(kind, address) {
                    self.ledger(block.pool).remove(block.context, block.size);
                }
            }
            rare => self.apply_rare(rare),
        }
    }

    #[inline(never)]
    fn apply_rare(&mut self, event: Event<'_>) {
        match event {
            Event::Allocate { .. } | Event::Release { .. } => self.apply(self.now_ns, event),
            Event::Lift { kind, address, thread } => {
                let lifted = self.lifted.entry(thread).or_default();
                lifted.clear();
                if let Some(block) = self.blocks.remove(kind, address) {
                    lifted.push((address, block));
                    self.ledger(block.pool).remove(block.context, block.size);
                }
            }
            Event::LiftRange { kind, address, size, thread } => {
                let lifted = self.cut(kind, address, address.saturating_add(size));
                self.lifted.insert(thread, lifted);
            }
            Event::Restore { thread } => {
                for (address, block) in self.lifted.remove(&thread).unwrap_or_default() {
                    self.insert(address, block);
                }
            }
            Event::Reallocate { pool, address, size, context, thread } => {
                if self.lifted.remove(&thread).is_some_and(|lifted| !lifted.is_empty()) {
                    self.allocate(address, Block { size, context, pool });
                }
            }
            Event::Name(name) => self.names.push(name.to_vec()),
            Event::Context(context) => self.contexts.push(context),
            Event::Step => self.close(Some(Mark::Step)),
            // Several threads can notice the end at once.
            Event::ScriptEnd if self.script_ended => {}
            Event::ScriptEnd => {
                self.script_ended = true;
                self.close(Some(Mark::ScriptEnd));
            }
            Event::Blind(spot) => self.records.push(Record::Blind(self.program, spot)),
        }
    }

    /// Closes the open interval and moves the new records to `records`. `changes` gets what a
    /// copy of the live blocks needs to catch up.
    pub fn checkpoint(&mut self, records: &mut Vec<Record>, changes: &mut Vec<BlockChange>) {
        for stale in self.blocks.checkpoint(changes) {
            self.ledger(stale.pool).remove_missed(stale.context, stale.size);
        }
        self.close(None);
        // Definitions go first, since the intervals use them.
        if !self.names.is_empty() {
            records.push(Record::Names(self.program, std::mem::take(&mut self.names)));
        }
        if !self.contexts.is_empty() {
            records.push(Record::Contexts(self.program, std::mem::take(&mut self.contexts)));
        }
        records.append(&mut self.records);
    }

    pub fn blocks(&self) -> &Blocks {
        &self.blocks
    }

    #[inline(always)]
    fn allocate(&mut self, address: u64, mut block: Block) {
        // The ring lies in the job's memory, where a stray write can put any number.
        if block.context.0 > MAX_CONTEXTS {
            block.context = ContextId::ROOT;
        }
        self.insert(address, block).count_allocation(block.size);
    }

    #[inline(always)]
    fn insert(&mut self, address: u64, block: Block) -> &mut Ledger {
        if Blocks::has_ranges(block.pool.kind) {
            // A mapping replaces whatever lay there, which for a restored one is its own remains.
            self.cut(block.pool.kind, address, address.saturating_add(block.size));
        }
        if let Some(stale) = self.blocks.insert(address, block) {
            self.ledger(stale.pool).remove_missed(stale.context, stale.size);
        }
        let now_ns = self.now_ns;
        let ledger = self.ledger(block.pool);
        ledger.add(block.context, block.size, now_ns);
        ledger
    }

    /// Takes the addresses `start..end` out of a pool, and returns the blocks that were hit.
    fn cut(&mut self, kind: PoolKind, start: u64, end: u64) -> Vec<(u64, Block)> {
        let mut hit = Vec::new();
        while let Some((address, block)) = self.blocks.remove_overlapping(kind, start, end) {
            let block_end = address.saturating_add(block.size);
            let (from, to) = (address.max(start), block_end.min(end));
            let mut remains = 0;
            for (at, size) in [(address, from - address), (to, block_end - to)] {
                if size > 0 {
                    self.blocks.insert(at, Block { size, ..block });
                    remains += 1;
                }
            }
            self.ledger(block.pool).trim(block.context, to - from, remains);
            hit.push((address, block));
        }
        hit
    }

    #[inline(always)]
    fn ledger(&mut self, pool: Pool) -> &mut Ledger {
        let index = self.ledgers.iter().position(|ledger| ledger.pool() == pool);
        let index = index.unwrap_or_else(|| self.open_ledger(pool));
        &mut self.ledgers[index]
    }

    #[cold]
    fn open_ledger(&mut self, pool: Pool) -> usize {
        self.ledgers.push(Ledger::new(pool));
        self.ledgers.len() - 1
    }

    #[inline(never)]
    fn close(&mut self, mark: Option<Mark>) {
        let start_ns = self.open.take().map_or(self.now_ns, |(start_ns, _)| start_ns);
        let pools: Vec<_> = self.ledgers.iter_mut().filter_map(Ledger::close).collect();
        if !pools.is_empty() || mark.is_some() {
            let interval = Interval { start_ns, end_ns: self.now_ns, mark, pools };
            self.records.push(Record::Interval(self.program, interval));
        }
    }
}
