//! The growth of the leak suspects: a panel for each, since their sizes differ by far.

use plotters::prelude::*;

use super::{Area, Drawn, byte_axes, colour_of, document, timeline};
use crate::findings::{Leak, Process, Summary};
use crate::render::words;

const MOST_PANELS: usize = 6;

pub fn draw(summary: &Summary, main: &Process, subject: &str) -> Drawn<String> {
    let Some(worst) = summary.leaks.first() else {
        // Show what did not grow.
        let ((heading, grounds), pools) = (words::no_leak(Some(main)), main.telling_pools());
        let heights = vec![timeline::PANEL_HEIGHT; pools.len()];
        return document((&format!("{heading}: {grounds}"), subject), &heights, |index, area| {
            timeline::panel(area, pools[index])
        });
    };
    let title =
        format!("{} {}", words::fit_end(&words::line(&worst.place), 30), words::keeps(worst));
    let panels = summary.leaks.len().min(MOST_PANELS);
    let heights = vec![if panels == 1 { 320 } else { timeline::PANEL_HEIGHT }; panels];
    document((&title, subject), &heights, |index, area| panel(area, &summary.leaks[index]))
}

fn panel(area: &Area<'_>, leak: &Leak) -> Drawn {
    let Some((&(start, _), &(end, most))) = leak.floor.first().zip(leak.floor.last()) else {
        return Ok(());
    };
    let line = words::fit_end(&words::line(&leak.place), 30);
    let caption = format!("{line}, {}:  {}", words::rate(leak), words::code(&leak.place));
    let x_name = if leak.per_step.is_some() { "step" } else { "time (s)" };
    let (mut chart, unit) = byte_axes(area, &caption, (x_name, start..end), most)?;

    let treads = leak.floor.windows(2).flat_map(|pair| [pair[0], (pair[1].0, pair[0].1)]);
    let stairs: Vec<_> =
        treads.chain([(end, most)]).map(|(x, bytes)| (x, bytes as f64 / unit)).collect();
    let colour = colour_of(&leak.place);
    let closed: Vec<_> = stairs.iter().copied().chain([(end, 0.0), (start, 0.0)]).collect();
    chart.draw_series([Polygon::new(closed, colour.mix(0.2))])?;
    chart.draw_series(LineSeries::new(stairs, colour.stroke_width(2)))?;
    Ok(())
}
