//! Memory over time: a panel for each pool, with its peak marked.

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::{Area, BLUE, Drawn, INK, VERMILION, byte_axes, document, font};
use crate::findings::{PoolSummary, Process};
use crate::render::units::{seconds, size};
use crate::render::words;

pub const PANEL_HEIGHT: u32 = 210;

pub fn draw(process: &Process, subject: &str) -> Drawn<String> {
    let telling = process.telling_pools();
    let title = match telling.first() {
        Some(pool) => format!("{} peaked at {}", pool.pool, words::peak(pool)),
        None => "Memory over time".into(),
    };
    document((&title, subject), &vec![PANEL_HEIGHT; process.pools.len()], |index, area| {
        panel(area, &process.pools[index])
    })
}

/// The outline follows each span's highest value, and the darker area its lowest. However many
/// events share a pixel, a spike reaches its true height.
pub fn panel(area: &Area<'_>, pool: &PoolSummary) -> Drawn {
    let ends = pool.timeline.first().zip(pool.timeline.last());
    let (start, end) =
        ends.map_or((0.0, 0.0), |(first, last)| (seconds(first.start_ns), seconds(last.end_ns)));
    let (x_name, x_unit) = super::time_unit(end);
    let caption = format!(
        "{}{}",
        pool.pool,
        pool.inside.map(|outer| format!(" (part of {outer})")).unwrap_or_default()
    );
    let (mut chart, y_unit) =
        byte_axes(area, &caption, (x_name, start / x_unit..end / x_unit), pool.peak_bytes)?;
    let at = |ns: u64, bytes: u64| (seconds(ns) / x_unit, bytes as f64 / y_unit);

    let (mut highs, mut lows, mut level) = (Vec::new(), Vec::new(), 0);
    for span in &pool.timeline {
        for (outline, bytes) in [(&mut highs, span.high_bytes), (&mut lows, span.low_bytes)] {
            let corners = [
                (span.start_ns, level),
                (span.start_ns, bytes),
                (span.end_ns, bytes),
                (span.end_ns, span.end_bytes),
            ];
            outline.extend(corners.map(|(ns, bytes)| at(ns, bytes)));
        }
        level = span.end_bytes;
    }
    for outline in [&mut highs, &mut lows] {
        outline.dedup_by_key(|corner| chart.backend_coord(corner));
        let closed: Vec<_> = outline.iter().copied().chain([(end / x_unit, 0.0)]).collect();
        chart.draw_series([Polygon::new(closed, BLUE.mix(0.2))])?;
    }
    chart.draw_series(LineSeries::new(highs, BLUE))?;

    let peak = at(pool.peak_ns, pool.peak_bytes);
    let (side, shift) = if seconds(pool.peak_ns) > start.midpoint(end) {
        (HPos::Right, -7)
    } else {
        (HPos::Left, 7)
    };
    let label = format!("peak {}{}", words::about(pool.estimated), size(pool.peak_bytes));
    let label = Text::new(label, (shift, -4), font(14, &INK).pos(Pos::new(side, VPos::Bottom)));
    chart.draw_series([EmptyElement::at(peak)
        + Circle::new((0, 0), 4, VERMILION.filled())
        + label])?;
    Ok(())
}
