//! The wording of `check`.

use super::units::{count, size};
use super::words;
use crate::findings::gate::{Budget, Check, Doubt, Outcome};

pub fn outcome(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Passed => "passed",
        Outcome::Failed => "failed",
        Outcome::Unknown(_) => "unknown",
    }
}

pub fn subject(budget: &Budget) -> String {
    let device = budget.device.map(|device| format!(":{device}")).unwrap_or_default();
    format!("{}{device}", budget.kind.map_or("rss", |kind| kind.name()))
}

pub fn sentence(outcome: Outcome, check: &Check<'_>) -> String {
    let found = match check {
        Check::Peak(budget, None) => format!(
            "{} has no recorded use, and a budget of {}",
            subject(budget),
            size(budget.bytes)
        ),
        Check::Peak(budget, Some((process, bytes, pool))) => {
            let name = pool.map_or(subject(budget), |pool| pool.pool.to_string());
            let about = words::about(pool.is_some_and(|pool| pool.estimated));
            // Rounded, a peak just over its budget would read the same.
            let show = |own: u64| {
                if size(*bytes) == size(budget.bytes) {
                    format!("{} B", count(own))
                } else {
                    size(own)
                }
            };
            format!(
                "{name} peaked at {about}{} in pid {}, against a budget of {}",
                show(*bytes),
                process.pid,
                show(budget.bytes)
            )
        }
        Check::Leaks([]) => "no leak was found".into(),
        Check::Leaks([worst, ..]) => {
            format!("{} {}", words::subject(&worst.place, 50), words::keeps(worst))
        }
    };
    let Outcome::Unknown(doubt) = outcome else { return found };
    let doubt = match doubt {
        Doubt::Unfinished => "the trace does not reach the job's end. Check a whole one",
        Doubt::Lost => "a part of the run was not recorded. Record it again",
        Doubt::NotRecorded => {
            "not all of that memory was recorded. Give the budget to another pool"
        }
        Doubt::TooShort => "the run is too short to tell a leak from warm-up. Give it more steps",
        Doubt::Blind(_) => "one could hide in what was not seen. See the notes",
        Doubt::TooClose => "the sampling's error is larger than the difference. Leave more room",
    };
    format!("{found}, but {doubt}")
}
