//! Decides when the job should scan for holders, and sums up what each scan finds.
//!
//! A scan pauses the job, so one is requested only for a context whose floor keeps rising, and
//! again each time that floor has tripled. A near scan comes first. If it explains too little of a
//! growing context, a far scan follows.
//!
//! All scans share one time budget. Each may use half of what is left, and the next is not
//! requested until the job has run for twice as long as the scan took.

use super::Block;
use crate::Map;
use crate::context::ContextId;
use crate::holder::{Found, HolderScan, Holding, ScanScope};
use crate::pool::{Amount, Pool, PoolKind};
use crate::record::{ContextChange, PoolChange};

/// A context counts as growing once its floor has reached this many new highs, and holds at least
/// `MIN_BYTES` or `MIN_TENSORS`.
const MIN_RISES: u32 = 4;
const MIN_BYTES: u64 = 64 << 10;
const MIN_TENSORS: u64 = 16;

/// A context is scanned again when its floor has grown by this factor.
const RESCAN_FACTOR: u64 = 3;

/// A scan never finds blocks that only C code holds, so each context gets few far scans.
const MAX_FAR_SCANS: u8 = 3;

/// Scans may take this long in all, or a hundredth of the program's age if that is more.
const ALLOWANCE_NS: u64 = 2_000_000_000;
/// No scan is requested with a shorter time limit than this.
const MIN_SCAN_NS: u64 = 20_000_000;

#[derive(Default)]
pub struct HolderScans {
    trends: Map<(Pool, ContextId), Trend>,
    /// The growing contexts that the next scan should explain.
    unexplained: Vec<(Pool, ContextId)>,
    scan_request: Option<ScanScope>,
    spent_ns: u64,
    rest_until_ns: u64,
    /// What the current scan has found, by address: the first path, the block and the bytes in use.
    finds: Map<u64, (ContextId, Block, u64)>,
}

#[derive(Default)]
struct Trend {
    live: Amount,
    floor_bytes: u64,
    rises: u32,
    scanned_at_bytes: u64,
    far_scans: u8,
}

impl HolderScans {
    /// Updates the trends with one interval's changes. Only contexts that pass `is_pythons` are
    /// watched, because Python objects can hold only what was allocated under a Python frame.
    pub fn watch(&mut self, change: &PoolChange, is_pythons: impl Fn(ContextId) -> bool) {
        let pool = change.pool;
        if !pool.kind.holds_tensors() && !matches!(pool.kind, PoolKind::Heap | PoolKind::Python) {
            return;
        }
        for &ContextChange { context, live, dip, .. } in
            change.contexts.iter().filter(|change| is_pythons(change.context))
        {
            let trend = self.trends.entry((pool, context)).or_default();
            let floor = dip.unwrap_or(std::mem::take(&mut trend.live).floor(live));
            trend.live = live;
            if floor.bytes <= trend.floor_bytes {
                continue;
            }
            (trend.floor_bytes, trend.rises) = (floor.bytes, trend.rises + 1);
            let is_large = floor.bytes >= MIN_BYTES
                || pool.kind.holds_tensors() && floor.blocks >= MIN_TENSORS;
            if trend.rises >= MIN_RISES
                && is_large
                && floor.bytes / RESCAN_FACTOR >= trend.scanned_at_bytes
            {
                trend.scanned_at_bytes = floor.bytes;
                self.unexplained.push((pool, context));
                self.scan_request = self.scan_request.max(Some(ScanScope::Near));
            }
        }
    }

    /// The scope and the time limit in nanoseconds of the scan that is due, if one is.
    pub fn take_scan_request(&mut self, now_ns: u64, age_ns: u64) -> Option<(ScanScope, u64)> {
        let limit_ns = ALLOWANCE_NS.max(age_ns / 100).saturating_sub(self.spent_ns) / 2;
        Some((
            self.scan_request
                .take_if(|_| now_ns >= self.rest_until_ns && limit_ns >= MIN_SCAN_NS)?,
            limit_ns,
        ))
    }

    pub fn find(&mut self, address: u64, block: Block, path: ContextId, used_bytes: u64) {
        let (_, _, used) = self.finds.entry(address).or_insert((path, block, 0));
        *used = used.saturating_add(used_bytes).min(block.size);
    }

    pub fn end(&mut self, scope: ScanScope, took_ns: u64, at_ns: u64) -> HolderScan {
        self.spent_ns = self.spent_ns.saturating_add(took_ns);
        self.rest_until_ns = at_ns.saturating_add(took_ns.saturating_mul(2));
        let mut finds: Vec<_> = std::mem::take(&mut self.finds).into_values().collect();
        finds.sort_unstable_by_key(|(path, block, _)| (block.pool, block.context, *path));
        let mut rows = Vec::<Found>::new();
        for (path, Block { pool, context, size }, used_bytes) in finds {
            // `watch` keeps no trend for the blocks of imports and other contexts that fail
            // `is_pythons`, so they are left out of the result.
            let Some(Trend { live, .. }) = self.trends.get(&(pool, context)) else { continue };
            if rows.last().is_none_or(|row| (row.pool, row.context) != (pool, context)) {
                rows.push(Found { pool, context, live: *live, paths: Vec::new() });
            }
            let Some(Found { paths, .. }) = rows.last_mut() else { continue };
            match paths.last_mut().filter(|last| last.path == path) {
                Some(last) => {
                    last.amount += Amount::block(size);
                    last.used_bytes = last.used_bytes.saturating_add(used_bytes);
                }
                None => paths.push(Holding { path, amount: Amount::block(size), used_bytes }),
            }
        }

        self.scan_request = None;
        for key in std::mem::take(&mut self.unexplained) {
            let row =
                rows.binary_search_by_key(&key, |row| (row.pool, row.context)).map(|at| &rows[at]);
            let found: Amount =
                row.iter().flat_map(|row| &row.paths).map(|holding| holding.amount).sum();
            let Some(trend) = self.trends.get_mut(&key) else { continue };
            let share = if key.0.kind.holds_tensors() { 2 } else { 10 };
            if scope == ScanScope::Near
                && found.bytes < trend.live.bytes / share
                && trend.far_scans < MAX_FAR_SCANS
            {
                trend.far_scans += 1;
                self.scan_request = Some(ScanScope::Far);
            }
        }
        HolderScan { at_ns, took_ns, rows }
    }
}
