//! The growth of the leaks. Each has its own panel, since their sizes can differ widely.

use plotters::prelude::*;

use super::{
    Area, Chart, Drawn, MARGIN, WIDTH, axes, bold, by_pixel, byte_axes, colour_of, document,
    timeline,
};
use memshim_analysis::Process;
use memshim_analysis::Summary;
use memshim_analysis::growth::Leak;
use memshim_analysis::words;

const MAX_PANELS: usize = 6;

pub fn draw(summary: &Summary, main: &Process, subject: &str) -> Drawn<String> {
    let leaks: Vec<_> = summary.leaks().map(|leak| &leak.detail).collect();
    let Some(worst) = leaks.first() else {
        // Without a leak, the chart shows the primary pools over time.
        let verdict =
            summary.no_leak().map(|found| format!("{}: {}", found.heading, found.grounds));
        let pools = main.primary_pools();
        let heights = vec![timeline::PANEL_HEIGHT; pools.len()];
        return document((&verdict.unwrap_or_default(), subject), &heights, |index, area| {
            timeline::panel(area, summary, main, pools[index])
        });
    };
    let title =
        format!("{} {}", words::fit_end(&words::line(&worst.place), 30), words::keeps(worst));
    let panels = leaks.len().min(MAX_PANELS);
    let heights = vec![if panels == 1 { 320 } else { timeline::PANEL_HEIGHT }; panels];
    document((&title, subject), &heights, |index, area| {
        panel(area, leaks[index], colour_of(&leaks[index].place, &summary.numbers))
    })
}

fn panel(area: &Area<'_>, leak: &Leak, colour: RGBColor) -> Drawn {
    let Some((&(start, _), &(end, most))) = leak.floor.first().zip(leak.floor.last()) else {
        return Ok(());
    };
    let line = words::fit_end(&words::line(&leak.place), 30);
    let caption = format!("{line}, {}:  {}", words::rate(leak), words::code(&leak.place));
    area.draw_text(&words::fit(&caption, 100), &bold(16), (MARGIN, 12))?;
    let x_axis = (if leak.per_step.is_some() { "step" } else { "time (s)" }, start..end);
    let most_count = leak.floor_counts.last().copied().unwrap_or(0);
    let (left, right) = area.split_horizontally(if most_count > 0 { WIDTH * 3 / 5 } else { WIDTH });

    let (mut chart, unit) = byte_axes(&left, "", x_axis.clone(), most)?;
    stairs(&mut chart, leak, colour, leak.floor.iter().map(|(_, bytes)| *bytes as f64 / unit))?;
    if most_count > 0 {
        let noun = if leak.tensors > 0 { "tensors" } else { "blocks" };
        let (name, unit) = if most_count < 100_000 {
            (noun.into(), 1.0)
        } else {
            (format!("thousands of {noun}"), 1e3)
        };
        let (mut chart, _) = axes(&right, "", x_axis, (&name, unit), most_count)?;
        stairs(
            &mut chart,
            leak,
            colour,
            leak.floor_counts.iter().map(|count| *count as f64 / unit),
        )?;
    }
    Ok(())
}

fn stairs(
    chart: &mut Chart<'_, '_>,
    leak: &Leak,
    colour: RGBColor,
    heights: impl Iterator<Item = f64>,
) -> Drawn {
    let points: Vec<_> = leak.floor.iter().map(|(x, _)| *x).zip(heights).collect();
    let treads = points.windows(2).flat_map(|pair| [pair[0], (pair[1].0, pair[0].1)]);
    let stairs = by_pixel(chart, &treads.chain(points.last().copied()).collect::<Vec<_>>());
    let x = chart.x_range();
    let closed: Vec<_> = stairs.iter().copied().chain([(x.end, 0.0), (x.start, 0.0)]).collect();
    chart.draw_series([Polygon::new(closed, colour.mix(0.2))])?;
    chart.draw_series(LineSeries::new(stairs, colour.stroke_width(2))).map(drop)
}
