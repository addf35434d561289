//! The live blocks of a program, by address.
//!
//! Most blocks die within a few events, so the table has three generations. A new block goes into a
//! direct-mapped slot, where finding it takes one comparison. If another block needs the slot, the
//! first moves to the small `young` table. Only a block that survives until a checkpoint reaches
//! the large `old` table, and only such a block is reported as a change.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Map;
use crate::context::ContextId;
use crate::pool::{Pool, PoolKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Block {
    pub size: u64,
    pub context: ContextId,
    pub pool: Pool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BlockChange {
    Born(u64, Block),
    Died(PoolKind, u64),
    Numbered((PoolKind, u64), Numbered),
}

/// A tensor as the tensor log knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Numbered {
    pub(super) number: u64,
    pub(super) size: u64,
    /// Only a keyframe needs this, and a fold that resumes from the journal never writes one.
    #[serde(skip)]
    pub(super) descriptor: u32,
}

const SLOT_BITS: u32 = 11;

#[derive(Default)]
struct Table {
    /// Empty until the first block.
    newest: Vec<Option<(u64, Block)>>,
    young: Map<u64, Block>,
    old: Map<u64, Block>,
    /// Replaces the three generations in pools whose blocks can be partly released.
    ranges: BTreeMap<u64, Block>,
}

#[inline(always)]
fn slot_of(address: u64) -> usize {
    (address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SLOT_BITS)) as usize
}

/// There is one table per kind of pool. A tensor can have the same address as the heap block that
/// it lies in, so kinds cannot share a table. Devices can, since they share one address space.
#[derive(Default)]
pub struct Blocks {
    tables: [Table; PoolKind::ALL.len()],
    /// The tensor log's number for each live tensor, by kind of pool and address.
    pub(super) numbers: Map<(PoolKind, u64), Numbered>,
    changes: Vec<BlockChange>,
}

impl Blocks {
    /// Whether parts of this kind's blocks can be released. A new block of such a kind also
    /// replaces whatever it overlaps.
    #[inline]
    pub fn has_ranges(kind: PoolKind) -> bool {
        matches!(kind, PoolKind::Mmap | PoolKind::CudaReserved | PoolKind::Pinned)
    }

    /// Returns a stale block whose address was reused without a release, if this call finds one.
    /// Any others are found by the next checkpoint at the latest.
    #[inline(always)]
    pub fn insert(&mut self, address: u64, block: Block) -> Option<(u64, Block)> {
        let table = &mut self.tables[block.pool.kind as usize];
        if Self::has_ranges(block.pool.kind) {
            self.changes.push(BlockChange::Born(address, block));
            return table.ranges.insert(address, block).map(|stale| (address, stale));
        }
        if table.newest.is_empty() {
            table.newest.resize(1 << SLOT_BITS, None);
        }
        match table.newest[slot_of(address)].replace((address, block))? {
            (same, stale) if same == address => Some((address, stale)),
            (other, displaced) => table.young.insert(other, displaced).map(|stale| (other, stale)),
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, kind: PoolKind, address: u64) -> Option<Block> {
        let table = &mut self.tables[kind as usize];
        let slot = table.newest.get_mut(slot_of(address));
        match slot.and_then(|slot| slot.take_if(|(at, _)| *at == address)) {
            Some((_, block)) => Some(block),
            None => self.remove_older(kind, address),
        }
    }

    #[inline(never)]
    fn remove_older(&mut self, kind: PoolKind, address: u64) -> Option<Block> {
        let table = &mut self.tables[kind as usize];
        if let Some(block) = table.young.remove(&address) {
            return Some(block);
        }
        let block = table.old.remove(&address).or_else(|| table.ranges.remove(&address))?;
        self.changes.push(BlockChange::Died(kind, address));
        Some(block)
    }

    /// The tensor at `address`, of whichever kind.
    pub(super) fn tensor(&self, address: u64) -> Option<Numbered> {
        PoolKind::ALL
            .into_iter()
            .filter(|kind| kind.holds_tensors())
            .find_map(|kind| self.numbers.get(&(kind, address)).copied())
    }

    pub fn get(&self, kind: PoolKind, address: u64) -> Option<Block> {
        let table = &self.tables[kind as usize];
        let newest =
            table.newest.get(slot_of(address)).copied().flatten().filter(|(at, _)| *at == address);
        newest
            .map(|(_, block)| block)
            .or_else(|| table.young.get(&address).or_else(|| table.old.get(&address)).copied())
    }

    /// Removes one block that has bytes in `start..end`.
    pub fn remove_overlapping(
        &mut self,
        kind: PoolKind,
        start: u64,
        end: u64,
    ) -> Option<(u64, Block)> {
        let (&address, block) = self.tables[kind as usize].ranges.range(..end).next_back()?;
        if start >= end || address.saturating_add(block.size) <= start {
            return None;
        }
        Some((address, self.remove(kind, address)?))
    }

    /// Moves the changes since the last checkpoint to `changes`. Returns the old blocks whose
    /// address a young one has taken: their release was missed.
    pub fn checkpoint(&mut self, changes: &mut Vec<BlockChange>) -> Vec<(u64, Block)> {
        changes.append(&mut self.changes);
        let mut stale = Vec::new();
        for table in &mut self.tables {
            let survivors = table.young.len();
            let newest = table.newest.iter_mut().filter_map(Option::take);
            for (address, block) in table.young.drain().chain(newest) {
                changes.push(BlockChange::Born(address, block));
                if block.pool.kind.holds_tensors() {
                    let key = (block.pool.kind, address);
                    let number = self.numbers.get(&key);
                    changes.extend(number.map(|number| BlockChange::Numbered(key, *number)));
                }
                stale.extend(table.old.insert(address, block).map(|stale| (address, stale)));
            }
            // Shrink the table after a burst, so that it fits in the CPU cache again.
            if table.young.capacity() > 16 * survivors.max(2048) {
                table.young.shrink_to(4 * survivors);
            }
        }
        stale
    }

    /// Brings a copy up to date with a change that [`Self::checkpoint`] reported.
    pub fn replay(&mut self, change: BlockChange) {
        match change {
            BlockChange::Born(address, block) => {
                let table = &mut self.tables[block.pool.kind as usize];
                if Self::has_ranges(block.pool.kind) {
                    table.ranges.insert(address, block);
                } else {
                    table.old.insert(address, block);
                }
            }
            BlockChange::Died(kind, address) => {
                let table = &mut self.tables[kind as usize];
                table.old.remove(&address).or_else(|| table.ranges.remove(&address));
                self.numbers.remove(&(kind, address));
            }
            BlockChange::Numbered(key, number) => _ = self.numbers.insert(key, number),
        }
    }

    /// The changes that bring an empty copy up to date.
    pub fn as_changes(&self) -> impl Iterator<Item = BlockChange> + '_ {
        let numbers = self.numbers.iter().map(|(at, number)| BlockChange::Numbered(*at, *number));
        self.iter().map(|(address, block)| BlockChange::Born(address, block)).chain(numbers)
    }

    /// All live blocks, in the order of `PoolKind::ALL`.
    pub fn iter(&self) -> impl Iterator<Item = (u64, Block)> + '_ {
        PoolKind::ALL.into_iter().flat_map(|kind| self.of_kind(kind))
    }

    pub fn of_kind(&self, kind: PoolKind) -> impl Iterator<Item = (u64, Block)> + '_ {
        let table = &self.tables[kind as usize];
        let older = table.young.iter().chain(&table.old).chain(&table.ranges);
        older
            .map(|(address, block)| (*address, *block))
            .chain(table.newest.iter().flatten().copied())
    }

    /// The length of [`Self::as_changes`] as of the last checkpoint.
    pub fn count(&self) -> usize {
        self.tables.iter().map(|table| table.old.len() + table.ranges.len()).sum::<usize>()
            + self.numbers.len()
    }
}
