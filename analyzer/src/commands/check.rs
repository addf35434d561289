//! `memanalyze check TRACE`.

use memshim_analysis::Filter;
use memshim_analysis::json::check::Checks;
use memshim_analysis::views::gate::{self, Outcome};

use super::{input, output};
use crate::cli::Check;
use crate::pages;

/// Returns whether every check has passed.
pub fn check(check: &Check) -> anyhow::Result<bool> {
    let filter = Filter { pid: check.pid, fold_imports: true, ..Filter::default() };
    let job = input::job(&[&check.trace], filter)?;
    let (_, summary, _) = job.worst();
    let peaks = check.max_peak.iter().map(|budget| gate::peak(summary, *budget));
    let results: Vec<_> = peaks.chain(check.no_leaks.then(|| gate::no_leaks(summary))).collect();
    if check.json {
        output::print_json(&Checks::of(&results, summary))?;
    } else {
        output::print_page(&pages::check::page(&results, summary))?;
    }
    Ok(results.iter().all(|(outcome, _)| *outcome == Outcome::Passed))
}
