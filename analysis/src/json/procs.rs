//! The JSON of `procs`.

use memshim_trace::model::Trace;
use schemars::JsonSchema;
use serde::Serialize;

use super::Table;
use crate::ProcessId;
use crate::caveats::Warnings;
use crate::resident::tree::{Member, Total};
use crate::words::units::seconds;

#[derive(Serialize, JsonSchema)]
pub struct Processes {
    #[serde(flatten)]
    pub table: Table<MemberRow>,
    /// The total at the moment when the processes together used the most memory.
    pub total: Option<TotalRow>,
}

/// A process at its own highest sample.
#[derive(Serialize, JsonSchema)]
pub struct MemberRow {
    #[serde(flatten)]
    pub process: ProcessId,
    pub parent: Option<u32>,
    /// Such as "rank 1" or "DataLoader worker 3".
    pub name: Option<String>,
    pub command: String,
    pub seconds: Option<f64>,
    pub rss_bytes: Option<u64>,
    pub pss_bytes: Option<u64>,
    pub private_bytes: Option<u64>,
}

#[derive(Serialize, JsonSchema)]
pub struct TotalRow {
    pub seconds: f64,
    pub pss_bytes: u64,
    pub rss_bytes: u64,
}

impl Processes {
    pub fn of(trace: &Trace, shown: &[&Member], peak: Option<Total>, warnings: &Warnings) -> Self {
        let rows = shown.iter().map(|member| {
            let shares = member.highest.and_then(|sample| sample.shares);
            MemberRow {
                process: ProcessId::find(trace, 0, member.pid),
                parent: member.parent,
                name: member.name.clone(),
                command: member.command.join(" "),
                seconds: member.highest.map(|sample| seconds(sample.at_ns)),
                rss_bytes: member.highest.map(|sample| sample.rss_bytes),
                pss_bytes: shares.map(|shares| shares.pss_bytes),
                private_bytes: shares.map(|shares| shares.private_bytes),
            }
        });
        let total = peak.map(|Total { at_ns, pss_bytes, rss_bytes }| TotalRow {
            seconds: seconds(at_ns),
            pss_bytes,
            rss_bytes,
        });
        Self { table: Table::new(rows.collect(), warnings), total }
    }
}
