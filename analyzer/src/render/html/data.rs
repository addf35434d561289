//! What the page's script draws: timelines and flame graphs.

use serde_json::{Value, json};

use crate::render::svg::css_colour;
use memshim_analysis::Process;
use memshim_analysis::Summary;
use memshim_analysis::pools::PoolSummary;
use memshim_analysis::sites::{Place, SiteNumbers};
use memshim_analysis::views::flame::{Flame, Part};
use memshim_analysis::views::report_data::ReportData;
use memshim_analysis::views::stacks::Moment;
use memshim_analysis::views::timeline::Timeline;
use memshim_analysis::words;

/// The data for the page's script. The more `halvings`, the fewer timelines and flame graphs there
/// are, and the less detail each has.
pub fn all(data: &ReportData<'_>, halvings: u32) -> Value {
    let count = (12 >> (halvings / 2)).max(1);
    let timelines = data.timelines(2100 >> halvings).take(count);
    let flames = data.flames.iter().take(count).map(|(moment, PoolSummary { pool, estimated, .. }, root)| {
        let name =
            format!("{pool} at {}", if *moment == Moment::Peak { "its peak" } else { "the end" });
        json!({"name": name, "about": words::about(*estimated), "root": flame(root, root.bytes / (400 >> halvings))})
    });
    json!({
        "timelines": timelines.map(|(process, pool, found)| timeline(data.summary, process, pool, &found)).collect::<Vec<_>>(),
        "flames": flames.collect::<Vec<_>>(),
    })
}

fn site(place: Option<&Place>, numbers: &SiteNumbers) -> Value {
    json!({
        "line": place.map_or("imports".into(), |place| words::fit_end(&words::line(place), 60)),
        "code": place.map(|place| words::fit(&words::code(place), 160)),
        "colour": place.and_then(|place| css_colour(numbers.get(place))),
    })
}

fn timeline(
    summary: &Summary,
    process: &Process,
    pool: &PoolSummary,
    timeline: &Timeline,
) -> Value {
    let with = |place, name: &str, value: Value| {
        let mut row = site(place, &summary.numbers);
        row[name] = value;
        row
    };
    let spans = timeline
        .spans
        .iter()
        .map(|span| [span.end_ns / 1000, span.steps, span.end_bytes, span.high_bytes]);
    let at_peak = pool.peak.rows.iter().take(20).map(|row| (Some(&row.place), row.amount.bytes));
    let at_peak = at_peak.chain([(None, pool.peak.imports.bytes)]);
    json!({
        "name": if summary.processes.len() == 1 { pool.pool.to_string() } else { format!("{} of pid {}", pool.pool, process.pid) },
        "about": words::about(pool.estimated),
        "busy": [pool.busy_ns().start / 1000, pool.busy_ns().end / 1000],
        "spans": spans.collect::<Vec<_>>(),
        "sites": timeline.sites.iter().map(|track| with(track.place.as_ref(), "changes", json!(track.changes))).collect::<Vec<_>>(),
        "peak": {
            "span": timeline.spans.iter().position(|span| span.high_bytes == pool.peak_bytes),
            "text": words::peak(pool),
            "bytes": pool.peak_bytes,
            "sites": at_peak.map(|(place, bytes)| with(place, "bytes", json!(bytes))).collect::<Vec<_>>(),
        },
    })
}

fn flame(node: &Flame, min_bytes: u64) -> Value {
    let own = if let Part::Frame(frame) = &node.part { Some(frame) } else { None };
    let children = node.children.iter().filter(|child| child.bytes >= min_bytes);
    json!({
        "name": words::fit(&node.part.label(), 100),
        "code": own.map(|frame| words::fit(frame.source.as_deref().unwrap_or_default(), 160)),
        "colour": css_colour(node.site),
        "bytes": node.bytes,
        "children": children.map(|child| flame(child, min_bytes)).collect::<Vec<_>>(),
    })
}
