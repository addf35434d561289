//! What a program's records say about each of its devices.

use std::collections::{BTreeMap, VecDeque};

use crate::context::ContextId;
use crate::gpu::{DeviceUsage, Identity, OutOfMemory, Reading};
use crate::pool::Amount;
use crate::steps::Tally;

/// Enough that the latest is still there after the last few were withdrawn.
pub const MAX_POST_MORTEMS: usize = 8;
const MAX_READINGS: usize = 4096;

#[derive(Default)]
pub struct Gpu {
    pub identity: Option<Identity>,
    pub peak: DeviceUsage,
    /// When the script ended, or else at the last event.
    pub end: DeviceUsage,
    pub readings: Vec<Reading>,
    /// Some tensors have lain in memory that was taken in a way that the shim does not see.
    pub has_unseen_segments: bool,
    /// The latest few, oldest first, and how many there were in all.
    pub post_mortems: VecDeque<PostMortem>,
    pub failures: u64,
    /// By the context that asked: how often, and the largest size.
    pub retries: BTreeMap<ContextId, (u64, u64)>,
}

pub struct PostMortem {
    pub record: OutOfMemory,
    /// Until then.
    pub ticks: Tally,
    /// The device's tensors by context, or all that was reserved if it never had a tensor.
    pub alive: Vec<(ContextId, Amount)>,
    /// The allocations on the device until then.
    pub allocations: u64,
}

impl Gpu {
    pub(super) fn add_post_mortem(&mut self, post_mortem: PostMortem) {
        self.failures += 1;
        self.post_mortems.push_back(post_mortem);
        if self.post_mortems.len() > MAX_POST_MORTEMS {
            self.post_mortems.pop_front();
        }
    }

    pub(super) fn add_retry(&mut self, context: ContextId, size: u64) {
        let (count, largest) = self.retries.entry(context).or_default();
        (*count, *largest) = (*count + 1, size.max(*largest));
    }

    /// Takes back the latest error of `context`. A retry can come from another line than the
    /// refusal did, and then it takes back the latest of all.
    pub(super) fn withdraw(&mut self, context: ContextId) {
        let is_own = |error: &PostMortem| error.record.failure.request.context == context;
        let place = self.post_mortems.iter().rposition(is_own);
        if let Some(place) = place.or(self.post_mortems.len().checked_sub(1)) {
            self.post_mortems.remove(place);
            self.failures -= 1;
        }
    }

    /// Thins the older readings, but keeps the one after the peak.
    pub(super) fn add_reading(&mut self, reading: Reading) {
        if self.readings.len() >= MAX_READINGS {
            let after_peak =
                self.readings.partition_point(|reading| reading.at_ns < self.peak.at_ns);
            let mut indices = 0..;
            self.readings.retain(|_| {
                indices.next().is_some_and(|index| index % 2 == 1 || index == after_peak)
            });
        }
        self.readings.push(reading);
    }
}
