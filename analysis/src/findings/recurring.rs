//! A line's memory grows and is released repeatedly. Only the user knows whether that is intended.

use schemars::JsonSchema;
use serde::Serialize;

use super::{Kind, Severity};
use crate::document::{Document, Section};
use crate::rows::{HolderRow, PlaceFields, PoolFields, whole};
use crate::site_table::View;
use crate::words::units::{counted, duration, size};
use crate::{Facts, ProcessId, growth, words};

/// Growth that is released repeatedly. The rate and the period are both in steps or both in
/// seconds.
#[derive(Serialize, JsonSchema)]
pub struct Recurring {
    #[serde(flatten)]
    pub process: ProcessId,
    #[serde(flatten)]
    pub pool: PoolFields,
    /// The most that the line gained before a release.
    pub bytes: u64,
    pub times: usize,
    pub bytes_per_step: Option<u64>,
    pub period_steps: Option<f64>,
    pub bytes_per_second: Option<u64>,
    pub period_seconds: Option<f64>,
    pub holder: Option<HolderRow>,
    #[serde(flatten)]
    pub place: PlaceFields,
    #[serde(skip)]
    pub detail: growth::Recurring,
}

impl Kind for Recurring {
    fn find(facts: &Facts<'_>) -> Vec<Self> {
        let finding = |found: &growth::Recurring| {
            let (in_steps, in_time) = (found.counts_steps, !found.counts_steps);
            Self {
                process: facts.id_of(found.pid),
                pool: found.pool.into(),
                bytes: found.bytes,
                times: found.times,
                bytes_per_step: in_steps.then_some(whole(found.slope)),
                period_steps: in_steps.then_some(found.period),
                bytes_per_second: in_time.then_some(whole(found.slope)),
                period_seconds: in_time.then_some(found.period),
                holder: found.holder.as_ref().map(HolderRow::from),
                place: (&found.place).into(),
                detail: found.clone(),
            }
        };
        facts.growth.recurring.iter().map(finding).collect()
    }

    fn severity(&self) -> Severity {
        Severity::Warning
    }

    fn headline(&self) -> String {
        format!("{} grows and is released, again and again", words::subject(&self.detail.place, 40))
    }

    fn describe(&self, _: &View<'_>) -> Document {
        let found = &self.detail;
        let period = self
            .period_steps
            .map_or(duration(found.period), |steps| counted(steps.round() as u64, "step"));
        let holder = found.holder.as_ref().map(words::holder);
        vec![Section::note(format!(
            "{} grows at {} to {}, and is released every {period} ({}). That is no leak, but is it \
             meant?{}",
            words::subject(&found.place, 50),
            words::gain(found.counts_steps.then_some(found.slope), found.slope),
            size(found.bytes),
            counted(found.times as u64, "time"),
            holder.map(|holder| format!(" It is held by {holder}.")).unwrap_or_default()
        ))]
    }

    fn weight(&self) -> u64 {
        self.bytes
    }

    fn pid(&self) -> Option<u32> {
        Some(self.process.pid)
    }
}
