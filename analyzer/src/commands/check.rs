//! `memanalyze check TRACE`.

use crate::cli::Check;
use crate::findings::gate::{self, Outcome};
use crate::findings::{Question, Summary};
use crate::render;

/// Returns whether every check has passed.
pub fn check(check: &Check) -> anyhow::Result<bool> {
    let trace = super::open(&check.trace, check.pid)?;
    let question = Question { pid: check.pid, pool: None, fold_imports: true };
    let summary = super::waiting("judging", || Summary::of(&trace, question));
    let peaks = check.max_peak.iter().map(|budget| gate::peak(&summary, *budget));
    let results: Vec<_> = peaks.chain(check.no_leaks.then(|| gate::no_leaks(&summary))).collect();
    super::print(&match check.json {
        true => render::json::checks(&results, &summary.warnings),
        false => render::text::checks(&results, &summary.warnings, super::wants_colour()),
    })?;
    Ok(results.iter().all(|(outcome, _)| *outcome == Outcome::Passed))
}
