//! What each peak was made of: a bar for each site.

use memshim_trace::pool::Amount;
use plotters::prelude::*;

use super::{Area, Drawn, FAINT, INK, MARGIN, NEUTRAL, bar_axes, bold, colour_of, document, font};
use crate::findings::{PoolSummary, Process};
use crate::render::units::{counted, size};
use crate::render::words;

const BAR_HEIGHT: u32 = 36;
const AROUND_BARS: u32 = 82;
const LABEL_WIDTH: i32 = 380;

struct Bar {
    name: String,
    code: String,
    amount: Amount,
    colour: RGBColor,
}

pub fn draw(process: &Process, subject: &str, rows: usize) -> Drawn<String> {
    let pools = process.telling_pools();
    let bars: Vec<_> = pools.iter().map(|pool| bars(pool, rows)).collect();
    let largest = bars.first().and_then(|bars| bars.iter().rev().max_by_key(|bar| bar.amount));
    let title = match pools.first().zip(largest) {
        Some((pool, bar)) => {
            let about = words::about(pool.estimated);
            let (share, whole) = (size(bar.amount.bytes), size(pool.peak_bytes));
            format!(
                "{about}{share} of the {about}{whole} peak of {} is from {}",
                pool.pool, bar.name
            )
        }
        None => "No pool held anything".into(),
    };
    let heights: Vec<_> =
        bars.iter().map(|bars| AROUND_BARS + BAR_HEIGHT * bars.len() as u32).collect();
    document((&title, subject), &heights, |index, area| panel(area, pools[index], &bars[index]))
}

fn bars(pool: &PoolSummary, rows: usize) -> Vec<Bar> {
    // A bar thinner than a pixel is only a label.
    let visible = pool
        .peak
        .rows
        .iter()
        .take(rows)
        .take_while(|row| row.amount.bytes >= pool.peak_bytes / 500)
        .count();
    let (shown, others, others_amount) = pool.peak.split(visible);
    let sites = shown.iter().map(|row| Bar {
        name: words::fit_end(&words::line(&row.place), 36),
        code: words::fit(&words::code(&row.place), 54),
        amount: row.amount,
        colour: colour_of(&row.place),
    });
    let folded = [
        (counted(others as u64, "smaller site"), others_amount),
        ("imports".into(), pool.peak.imports),
    ];
    let folded = folded.into_iter().filter(|(_, amount)| *amount != Amount::ZERO);
    sites
        .chain(folded.map(|(name, amount)| Bar {
            name,
            code: String::new(),
            amount,
            colour: NEUTRAL,
        }))
        .collect()
}

fn panel(area: &Area<'_>, pool: &PoolSummary, bars: &[Bar]) -> Drawn {
    area.draw_text(&format!("{}: {}", pool.pool, words::peak(pool)), &bold(16), (MARGIN, 12))?;
    let most = bars.iter().map(|bar| bar.amount.bytes).max().unwrap_or(0).max(1) as f64;
    let rows = bars.len() as f64;
    // The longest bar leaves room for its figures.
    let (mut chart, unit_bytes) =
        bar_axes(area, LABEL_WIDTH, "live at the peak", most * 1.6, bars.len())?;

    let noun = if pool.pool.kind.holds_tensors() { "tensor" } else { "block" };
    let middle = super::middle();
    for (index, bar) in bars.iter().enumerate() {
        let (y, length) = (rows - index as f64 - 0.5, bar.amount.bytes as f64 / unit_bytes);
        chart.draw_series([Rectangle::new(
            [(0.0, y - 0.3), (length, y + 0.3)],
            bar.colour.filled(),
        )])?;
        let figures = format!(
            "{}{} in {}",
            words::about(pool.estimated),
            size(bar.amount.bytes),
            counted(bar.amount.blocks, noun)
        );
        chart
            .draw_series([EmptyElement::at((length, y))
                + Text::new(figures, (6, 0), font(14, &INK).pos(middle))])?;

        let y = chart.backend_coord(&(0.0, y)).1 - area.get_base_pixel().1;
        let lift = if bar.code.is_empty() { 0 } else { 7 };
        area.draw_text(&bar.name, &font(15, &INK).pos(middle), (MARGIN, y - lift))?;
        area.draw_text(
            &bar.code,
            &("monospace", 14).into_font().color(&FAINT).pos(middle),
            (MARGIN, y + 8),
        )?;
    }
    Ok(())
}
