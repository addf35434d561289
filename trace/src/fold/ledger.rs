//! One pool's counters, by context.
//!
//! Tracking the contents of the peak costs O(1) per event. A new peak only increments the pool's
//! peak number. When a context is about to change under a number that it has not seen, it first
//! saves what it holds. It has not changed since that peak, so that is what it held then.

use crate::context::ContextId;
use crate::pool::{Amount, Pool};
use crate::record::{ContextChange, PoolChange};

const MIN_CLIMB_BYTES: u64 = 1 << 20;

pub struct Ledger {
    pool: Pool,
    live: Amount,
    peak_bytes: u64,
    peak_number: u64,
    climb_bytes: u64,
    /// By context: what it held when the interval began, and its place in `touched`.
    accounts: Vec<Account>,
    /// The contexts that had events in the open interval, stored together for cache locality.
    touched: Vec<Touched>,
    allocated: Amount,
    missed_releases: u64,
    low_bytes: u64,
    high_bytes: u64,
    peak_ns: Option<u64>,
}

#[derive(Clone, Copy, Default)]
struct Account {
    opening: Amount,
    /// Valid only while that entry of `touched` names this context.
    place: u32,
}

struct Touched {
    context: ContextId,
    live: Amount,
    floor: Amount,
    at_peak: Amount,
    peak_number: u64,
}

impl Ledger {
    pub fn new(pool: Pool) -> Self {
        Self {
            pool,
            live: Amount::ZERO,
            peak_bytes: 0,
            peak_number: 0,
            climb_bytes: MIN_CLIMB_BYTES,
            accounts: Vec::new(),
            touched: Vec::new(),
            allocated: Amount::ZERO,
            missed_releases: 0,
            low_bytes: 0,
            high_bytes: 0,
            peak_ns: None,
        }
    }

    #[inline]
    pub fn pool(&self) -> Pool {
        self.pool
    }

    pub fn inherit_peak(&mut self, bytes: u64) {
        self.peak_bytes = bytes;
    }

    /// Counts a block that was already live when this ledger was opened.
    pub fn inherit(&mut self, context: ContextId, size: u64) {
        self.account(context).opening += Amount::block(size);
        self.live += Amount::block(size);
        (self.low_bytes, self.high_bytes) = (self.live.bytes, self.live.bytes);
    }

    #[inline(always)]
    pub fn count_allocation(&mut self, size: u64) {
        self.allocated += Amount::block(size);
    }

    #[inline(always)]
    pub fn add(&mut self, context: ContextId, size: u64, now_ns: u64) {
        self.touch(context).live += Amount::block(size);
        self.live += Amount::block(size);
        self.high_bytes = self.high_bytes.max(self.live.bytes);
        if self.live.bytes > self.peak_bytes {
            self.peak_bytes = self.live.bytes;
            self.peak_number += 1;
            self.peak_ns = Some(now_ns);
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, context: ContextId, size: u64) {
        self.trim(context, size, 0);
    }

    pub fn count_missed_release(&mut self) {
        self.missed_releases += 1;
    }

    /// Whether the open interval has raised the peak by more than a 32nd, and by more than 1 MiB.
    /// The fold then closes it, so that the history has detail wherever memory climbs, however
    /// fast.
    #[inline(always)]
    pub fn is_climbing(&self) -> bool {
        self.peak_bytes > self.climb_bytes
    }

    /// Takes `bytes` out of a block, which leaves `remains` blocks in its place.
    #[inline(always)]
    pub fn trim(&mut self, context: ContextId, bytes: u64, remains: u64) {
        let after =
            |live: Amount| live - Amount::block(bytes) + Amount { bytes: 0, blocks: remains };
        let touched = self.touch(context);
        touched.live = after(touched.live);
        touched.floor = touched.floor.floor(touched.live);
        self.live = after(self.live);
        self.low_bytes = self.low_bytes.min(self.live.bytes);
    }

    /// The contexts that have had events in the open interval.
    pub fn touched(&self) -> impl Iterator<Item = ContextId> + '_ {
        self.touched.iter().map(|touched| touched.context)
    }

    /// Ends the interval. `None` if the pool had no event in it.
    pub fn close(&mut self) -> Option<PoolChange> {
        if self.touched.is_empty() {
            return None;
        }
        self.climb_bytes =
            self.peak_bytes.saturating_add(MIN_CLIMB_BYTES.max(self.peak_bytes / 32));
        let mut contexts = Vec::new();
        for touched in self.touched.drain(..) {
            let Touched { context, live, floor, at_peak, peak_number } = touched;
            let opening = std::mem::replace(&mut self.accounts[context.0 as usize].opening, live);
            let changed_since_peak = self.peak_ns.is_some() && peak_number == self.peak_number;
            let at_peak = if changed_since_peak { at_peak } else { live };
            contexts.extend(ContextChange::between(context, (opening, floor, live), at_peak));
        }
        contexts.sort_unstable_by_key(|change| change.context);
        Some(PoolChange {
            pool: self.pool,
            allocated: std::mem::take(&mut self.allocated),
            missed_releases: std::mem::take(&mut self.missed_releases),
            low_bytes: std::mem::replace(&mut self.low_bytes, self.live.bytes),
            high_bytes: std::mem::replace(&mut self.high_bytes, self.live.bytes),
            live: self.live,
            peak_ns: self.peak_ns.take(),
            contexts,
        })
    }

    #[inline(always)]
    fn account(&mut self, context: ContextId) -> &mut Account {
        let index = context.0 as usize;
        if index >= self.accounts.len() {
            self.accounts.resize(index + 1, Account::default());
        }
        &mut self.accounts[index]
    }

    #[inline(always)]
    fn touch(&mut self, context: ContextId) -> &mut Touched {
        let peak_number = self.peak_number;
        let Account { opening, place } = *self.account(context);
        let mut place = place as usize;
        if self.touched.get(place).is_none_or(|touched| touched.context != context) {
            place = self.touched.len();
            self.accounts[context.0 as usize].place = place as u32;
            let (live, floor, at_peak) = (opening, opening, opening);
            self.touched.push(Touched { context, live, floor, at_peak, peak_number });
        }
        let touched = &mut self.touched[place];
        if touched.peak_number != peak_number {
            (touched.at_peak, touched.peak_number) = (touched.live, peak_number);
        }
        touched
    }
}
