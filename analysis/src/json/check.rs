//! The JSON of `check`.

use schemars::JsonSchema;
use serde::Serialize;

use super::Table;
use crate::Summary;
use crate::findings::{Finding, Leak};
use crate::views::gate::{self, Check, Outcome};

/// The outcome of each check, and the findings behind those that failed.
#[derive(Serialize, JsonSchema)]
pub struct Checks<'a> {
    #[serde(flatten)]
    pub table: Table<CheckRow<'a>>,
    /// All the findings, worst first, whether or not a check is about them.
    pub findings: &'a [Finding],
}

#[derive(Serialize, JsonSchema)]
pub struct CheckRow<'a> {
    #[serde(flatten)]
    pub check: CheckFields<'a>,
    /// `passed`, `failed` or `unknown`.
    pub outcome: &'static str,
    pub message: String,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "check", rename_all = "kebab-case")]
pub enum CheckFields<'a> {
    /// A budget for a peak. `pid` and `rank` are those of the process with the highest peak.
    MaxPeak {
        pool: String,
        budget_bytes: u64,
        pid: Option<u32>,
        rank: Option<u32>,
        peak_bytes: Option<u64>,
    },
    NoLeaks {
        leaks: &'a [&'a Leak],
    },
}

impl<'a> Checks<'a> {
    pub fn of(results: &'a [(Outcome, Check<'a>)], summary: &'a Summary) -> Self {
        let rows = results.iter().map(|(outcome, check)| CheckRow {
            check: match check {
                Check::Peak(budget, highest) => CheckFields::MaxPeak {
                    pool: gate::budget_name(budget),
                    budget_bytes: budget.bytes,
                    pid: highest.map(|(process, ..)| process.pid),
                    rank: highest.and_then(|(process, ..)| process.rank),
                    peak_bytes: highest.map(|(_, bytes, _)| bytes),
                },
                Check::Leaks(leaks) => CheckFields::NoLeaks { leaks },
            },
            outcome: gate::outcome_name(*outcome),
            message: gate::sentence(*outcome, check),
        });
        Self { table: Table::new(rows.collect(), &summary.warnings), findings: &summary.findings }
    }
}
