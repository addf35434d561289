//! Decides when the job should look for holders, and sums up what it finds.

use super::Block;
use crate::Map;
use crate::context::ContextId;
use crate::holder::{Found, HolderScan, Holding, ScanScope};
use crate::pool::{Amount, Pool, PoolKind};
use crate::record::{ContextChange, PoolChange};

/// A context is growing once its floor has had so many new highs, and holds so much.
const MIN_RISES: u32 = 4;
const MIN_BYTES: u64 = 64 << 10;
const MIN_TENSORS: u64 = 16;

/// It is looked at again when it has grown by this factor.
const FACTOR: u64 = 3;

/// What is held from C is never found, so only so many far looks are spent on one context.
const MAX_FAR_SCANS: u8 = 3;

/// Looks may take this long in all, or a hundredth of the program's age if that is more.
const ALLOWANCE_NS: u64 = 2_000_000_000;
const MIN_NS: u64 = 20_000_000;

#[derive(Default)]
pub struct HolderScans {
    trends: Map<(Pool, ContextId), Trend>,
    /// The growing contexts that the next look is for, and how far it must reach.
    unexplained: Vec<(Pool, ContextId)>,
    request_scan: Option<ScanScope>,
    spent_ns: u64,
    rest_until_ns: u64,
    /// The look in progress: by address, the first path to it, its block and the bytes in use.
    finds: Map<u64, (ContextId, Block, u64)>,
}

#[derive(Default)]
struct Trend {
    live: Amount,
    floor_bytes: u64,
    rises: u32,
    looked_at_bytes: u64,
    far_scans: u8,
}

impl HolderScans {
    /// Call it with each interval's changes. Python can hold only what was made under its frames.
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
            let is_much = floor.bytes >= MIN_BYTES
                || pool.kind.holds_tensors() && floor.blocks >= MIN_TENSORS;
            if trend.rises >= MIN_RISES && is_much && floor.bytes / FACTOR >= trend.looked_at_bytes
            {
                trend.looked_at_bytes = floor.bytes;
                self.unexplained.push((pool, context));
                self.request_scan = self.request_scan.max(Some(ScanScope::Near));
            }
        }
    }

    /// How far the job should look now, if at all, and for how many nanoseconds at the most.
    pub fn take_scan_request(&mut self, now_ns: u64, age_ns: u64) -> Option<(ScanScope, u64)> {
        let limit_ns = ALLOWANCE_NS.max(age_ns / 100).saturating_sub(self.spent_ns) / 2;
        Some((
            self.request_scan.take_if(|_| now_ns >= self.rest_until_ns && limit_ns >= MIN_NS)?,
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
            // What has no trend is an import's.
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

        self.request_scan = None;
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
                self.request_scan = Some(ScanScope::Far);
            }
        }
        HolderScan { at_ns, took_ns, rows }
    }
}
