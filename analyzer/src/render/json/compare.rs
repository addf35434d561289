//! `diff` and `check`.

use serde_json::{Value, json};

use super::{SCHEMA, frame, leak, with_site};
use crate::findings::diff::{Change, Diff, delta};
use crate::findings::gate::{Check, Outcome};
use crate::findings::{Place, Warnings};
use crate::render::{gate_words, words};

fn with_figures(mut row: Value, peak: [u64; 2], live: [u64; 2]) -> Value {
    for (name, both @ [old, new]) in [("peak", peak), ("live", live)] {
        row[format!("old_{name}_bytes")] = json!(old);
        row[format!("new_{name}_bytes")] = json!(new);
        row[format!("{name}_change_bytes")] = json!(delta(both));
    }
    row
}

fn site(change: &Change<'_>) -> Value {
    let [old, new] =
        change.places.map(|place| place.and_then(|place| place.site.as_ref()).map(frame));
    let row = json!({
        "pool": change.pool.kind.name(),
        "device": change.pool.device,
        "estimated": change.estimated,
        "old_site": old,
        "new_site": new,
    });
    let latest = change.places.into_iter().flatten().next_back();
    with_site(
        with_figures(row, change.peak_bytes, change.live_bytes),
        latest.unwrap_or(&Place::default()),
    )
}

pub fn diff(diff: &Diff<'_>, top: usize) -> String {
    let pools = diff.pools.iter().map(|(pool, both)| {
        let estimated = both.iter().flatten().any(|own| own.estimated);
        with_figures(
            json!({"pool": pool.kind.name(), "device": pool.device, "estimated": estimated}),
            both.map(|own| own.map_or(0, |own| own.peak_bytes)),
            both.map(|own| own.map_or(0, |own| own.live.total.bytes)),
        )
    });
    let leaks =
        diff.leaks.iter().map(|[old, new]| json!({"old": old.map(leak), "new": new.map(leak)}));
    let document = json!({
        "schema": SCHEMA,
        "warnings": diff.summaries.iter().flat_map(|summary| words::warnings(&summary.warnings)).collect::<Vec<_>>(),
        "pools": pools.collect::<Vec<_>>(),
        "leaks": leaks.collect::<Vec<_>>(),
        "rows": diff.sites.iter().take(top).map(site).collect::<Vec<_>>(),
    });
    format!("{document:#}\n")
}

pub fn checks(results: &[(Outcome, Check<'_>)], warnings: &Warnings) -> String {
    let rows = results.iter().map(|(outcome, check)| {
        let mut row = match check {
            Check::Peak(budget, highest) => json!({
                "check": "max-peak",
                "pool": gate_words::subject(budget),
                "budget_bytes": budget.bytes,
                "pid": highest.map(|(process, ..)| process.pid),
                "peak_bytes": highest.map(|(_, bytes, _)| bytes),
            }),
            Check::Leaks(leaks) => {
                json!({"check": "no-leaks", "leaks": leaks.iter().map(leak).collect::<Vec<_>>()})
            }
        };
        row["outcome"] = json!(gate_words::outcome(*outcome));
        row["message"] = json!(gate_words::sentence(*outcome, check));
        row
    });
    super::table(rows.collect(), warnings)
}
