//! What has changed between two runs.

use std::path::Path;

use super::grid::Column::{self, Figure, Text};
use super::grid::grid;
use super::page::{BAD, DOUBTFUL, FAINT, GOOD, PLAIN, Page, STRONG};
use crate::findings::diff::{Change, Diff, delta};
use crate::findings::{Judged, PoolSummary};
use crate::render::tensor_words::change;
use crate::render::units::{counted, size};
use crate::render::words::{self, about};

pub fn diff(diff: &Diff<'_>, paths: [&Path; 2], rows: usize, colour: bool) -> String {
    let mut page = Page::new(colour);
    for ((name, path), process) in ["OLD", "NEW"].into_iter().zip(paths).zip(diff.processes) {
        let steps = process.steps.map(|(_, steps)| format!(", {}", counted(steps, "step")));
        let text = format!(
            "  {}   {}{}",
            path.display(),
            words::command(&process.command),
            steps.unwrap_or_default()
        );
        page.line(&[(STRONG, name), (PLAIN, &text)]);
    }
    for (name, summary) in ["old", "new"].into_iter().zip(diff.summaries) {
        for note in words::warnings(&summary.warnings) {
            page.gap();
            page.paragraph(DOUBTFUL, "NOTE", &format!("In the {name} run: {note}"));
        }
    }
    leaks(&mut page, diff, rows);

    page.gap();
    page.line(&[(STRONG, "MEMORY")]);
    let pools = diff.pools.iter().map(|(pool, both)| {
        let about = about(both.iter().flatten().any(|own| own.estimated));
        let figures = |bytes: fn(&PoolSummary) -> u64| {
            let both @ [old, new] = both.map(|own| own.map_or(0, bytes));
            [size(old), size(new), change(delta(both))].map(|text| format!("{about}{text}"))
        };
        let ([a, b, c], [d, e, f]) =
            (figures(|own| own.peak_bytes), figures(|own| own.live.total.bytes));
        [pool.to_string(), a, b, c, d, e, f]
    });
    let names = ["pool", "old peak", "new peak", "change", "old end", "new end", "change"];
    grid(&mut page, names.map(|name| (name, if name == "pool" { Text } else { Figure })), pools);

    page.gap();
    if diff.sites.is_empty() {
        page.paragraph(STRONG, "SITES", "none has changed");
        return page.finish();
    }
    page.paragraph(STRONG, "SITES", "by how much they have changed, imports apart");
    let columns = [
        ("at the peak", Figure),
        ("at the end", Figure),
        ("pool", Text),
        ("where", Column::Path),
        ("", Text),
    ];
    grid(&mut page, columns, diff.sites.iter().take(rows).map(site));
    if let Some(more @ 1..) = diff.sites.len().checked_sub(rows) {
        page.line(&[(
            FAINT,
            &format!("  and {} (--top shows more)", counted(more as u64, "smaller change")),
        )]);
    }
    page.finish()
}

fn site(site: &Change<'_>) -> [String; 5] {
    let line = match site.places.map(|place| place.map(words::line)) {
        [Some(old), Some(new)] if old == new => new,
        [Some(old), Some(new)] => {
            format!("{new} (was :{})", old.rsplit(':').next().unwrap_or_default())
        }
        [Some(old), None] => format!("{old} (old)"),
        [None, new] => format!("{} (new)", new.unwrap_or_default()),
    };
    let code = site.places.into_iter().flatten().next_back().map(words::code);
    let [peak, live] = [site.peak_bytes, site.live_bytes]
        .map(|both| format!("{}{}", about(site.estimated), change(delta(both))));
    [peak, live, site.pool.to_string(), line, code.unwrap_or_default()]
}

fn leaks(page: &mut Page, diff: &Diff<'_>, rows: usize) {
    let is_judged = diff.processes[1].judged != Judged::TooShort
        && diff.summaries[1].warnings.hiding_place().is_none();
    page.gap();
    if diff.leaks.is_empty() {
        let (heading, grounds) =
            words::no_leak(Some(diff.processes[1]), &diff.summaries[1].warnings);
        page.paragraph(
            if is_judged { GOOD } else { DOUBTFUL },
            &heading.to_uppercase(),
            &format!("in the new run, {grounds}"),
        );
    }
    for both in diff.leaks.iter().take(rows.max(1)) {
        let line = both
            .iter()
            .flatten()
            .next_back()
            .map(|leak| words::subject(&leak.place, 50))
            .unwrap_or_default();
        let (style, heading, text) = match both {
            [Some(old), Some(new)] => {
                (BAD, "STILL LEAKS", format!("{}, against {}", words::keeps(new), words::rate(old)))
            }
            [None, Some(new)] => (BAD, "NEW LEAK", words::keeps(new)),
            [Some(old), None] if is_judged => {
                (GOOD, "FIXED", format!("no longer grows. It gained {}", words::rate(old)))
            }
            [Some(old), None] => (
                DOUBTFUL,
                "UNKNOWN",
                format!("gained {}, and the new run is too short to judge", words::rate(old)),
            ),
            [None, None] => continue,
        };
        page.paragraph(style, heading, &format!("{line} {text}"));
    }
}
