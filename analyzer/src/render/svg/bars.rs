//! A panel of labelled bars, each of one or more pieces.

use plotters::prelude::*;

use super::{Area, Drawn, FAINT, INK, MARGIN, bar_axes, bold, font, middle};
use memshim_analysis::words;

const BAR_HEIGHT: u32 = 36;
const AROUND_BARS: u32 = 82;
const LABEL_WIDTH: i32 = 380;

pub struct Bar {
    pub name: String,
    /// The text in small print below the name.
    pub detail: String,
    pub pieces: Vec<(u64, RGBColor)>,
    /// The text to the right of the bar.
    pub figures: String,
}

impl Bar {
    pub fn bytes(&self) -> u64 {
        self.pieces.iter().fold(0, |sum, (bytes, _)| sum.saturating_add(*bytes))
    }
}

pub fn height(bars: &[Bar]) -> u32 {
    AROUND_BARS + BAR_HEIGHT * bars.len() as u32
}

pub fn panel(area: &Area<'_>, (caption, x_name): (&str, &str), bars: &[Bar]) -> Drawn {
    area.draw_text(&words::fit(caption, 100), &bold(16), (MARGIN, 12))?;
    let most = bars.iter().map(Bar::bytes).max().unwrap_or(0).max(1) as f64;
    // The longest bar leaves room for its figures.
    let (mut chart, unit_bytes) = bar_axes(area, LABEL_WIDTH, x_name, most * 1.6, bars.len())?;
    for (index, bar) in bars.iter().enumerate() {
        let (mut x, y) = (0.0, (bars.len() - index) as f64 - 0.5);
        for (bytes, colour) in bar.pieces.iter().filter(|(bytes, _)| *bytes > 0) {
            let end = x + *bytes as f64 / unit_bytes;
            chart.draw_series([Rectangle::new([(x, y - 0.3), (end, y + 0.3)], colour.filled())])?;
            x = end;
        }
        let figures = Text::new(bar.figures.clone(), (6, 0), font(14, &INK).pos(middle()));
        chart.draw_series([EmptyElement::at((x, y)) + figures])?;

        let y = chart.backend_coord(&(0.0, y)).1 - area.get_base_pixel().1;
        let lift = if bar.detail.is_empty() { 0 } else { 7 };
        area.draw_text(
            &words::fit_end(&bar.name, 52),
            &font(15, &INK).pos(middle()),
            (MARGIN, y - lift),
        )?;
        let small = ("monospace", 14).into_font().color(&FAINT).pos(middle());
        area.draw_text(&words::fit(&bar.detail, 54), &small, (MARGIN, y + 8))?;
    }
    Ok(())
}
