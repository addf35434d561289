//! The charts, and the look that they share. Each title states a finding.

mod bars;
mod charts;
mod diff;
mod flame;
mod gpus;
mod leaks;
mod peak;
mod processes;
mod segments;
mod step;
mod tensors;
mod timeline;

pub use charts::Charts;
use plotters::coord::Shift;
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use memshim_analysis::sites::{Place, SiteNumbers};
use memshim_analysis::tensors::Role;
use memshim_analysis::words::units::{size, unit_for};
use memshim_analysis::words::{self, tensors as tensor_words};

/// Every file of a report has this text, so that a later report can tell it from the user's files.
pub const MARK: &str = "Made by memshim";

pub const MAX_BARS: usize = 12;

const WIDTH: u32 = 960;
const HEADING_HEIGHT: u32 = 62;
const LEGEND_HEIGHT: u32 = 70;
const ROLE_LEGEND_HEIGHT: u32 = 64;
const MARGIN: i32 = 20;

const INK: RGBColor = RGBColor(0x1f, 0x23, 0x28);
const FAINT: RGBColor = RGBColor(0x59, 0x63, 0x6e);
const GRID: RGBColor = RGBColor(0xe6, 0xe9, 0xec);
const NEUTRAL: RGBColor = RGBColor(0xa8, 0xb0, 0xb8);
const BLUE: RGBColor = RGBColor(0x00, 0x72, 0xb2);
const VERMILION: RGBColor = RGBColor(0xd5, 0x5e, 0x00);

/// The styles for a dark theme. They replace white, `INK`, `FAINT`, `GRID` and the `BLUE` of lines.
const DARK: &str = "@media (prefers-color-scheme: dark) { \
    .chart [fill='#FFFFFF'] { fill: #161b22 } \
    .chart [fill='#1F2328'] { fill: #e6edf3 } .chart [stroke='#1F2328'] { stroke: #e6edf3 } \
    .chart [fill='#59636E'] { fill: #a2abb5 } .chart [stroke='#59636E'] { stroke: #a2abb5 } \
    .chart [fill='#E6E9EC'] { fill: #30363d } .chart [stroke='#E6E9EC'] { stroke: #30363d } \
    .chart [stroke='#0072B2'] { stroke: #58a6e0 } }";

/// From Okabe and Ito's palette, which the colour-blind can tell apart.
const SITE_COLOURS: [RGBColor; 6] = [
    VERMILION,
    BLUE,
    RGBColor(0x00, 0x9e, 0x73),
    RGBColor(0xcc, 0x79, 0xa7),
    RGBColor(0xe6, 0x9f, 0x00),
    RGBColor(0x56, 0xb4, 0xe9),
];

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Chart<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;
type Drawn<T = ()> = Result<T, DrawingAreaErrorKind<std::io::Error>>;

/// A chart with a heading, and a panel of each of `heights` below it.
fn document(
    (title, subject): (&str, &str),
    heights: &[u32],
    mut panel: impl FnMut(usize, &Area<'_>) -> Drawn,
) -> Drawn<String> {
    let mut svg = String::new();
    {
        let size = (WIDTH, HEADING_HEIGHT + heights.iter().sum::<u32>() + 8);
        let root = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        root.fill(&WHITE)?;
        root.draw_text(&words::fit(title, 92), &bold(20), (MARGIN, 16))?;
        root.draw_text(subject, &font(15, &FAINT), (MARGIN, 42))?;
        let mut rest = root.split_vertically(HEADING_HEIGHT).1;
        for (index, height) in heights.iter().enumerate() {
            let area;
            (area, rest) = rest.split_vertically(*height);
            panel(index, &area)?;
        }
        root.present()?;
    }
    let title = askama::filters::escape(words::clean(title), askama::filters::Html)
        .map(|title| title.to_string());
    let head = format!(
        "><title>{}</title><!-- {MARK} --><style>{DARK}</style>",
        title.unwrap_or_default()
    );
    Ok(svg.replacen('>', &format!(" class=\"chart\" role=\"img\"{head}"), 1))
}

/// Thins a line to at most four corners in each column of pixels: the first, the lowest, the
/// highest and the last.
fn by_pixel(chart: &Chart<'_, '_>, corners: &[(f64, f64)]) -> Vec<(f64, f64)> {
    let (x, mut corners) = (chart.x_range(), corners.to_vec());
    // Corners beyond the left or right edge are dropped, except the nearest, which moves onto the
    // edge.
    corners
        .truncate(corners.iter().position(|(own, _)| *own > x.end).map_or(usize::MAX, |at| at + 1));
    corners.drain(..corners.iter().rposition(|(own, _)| *own < x.start).unwrap_or(0));
    corners.iter_mut().for_each(|(own, _)| *own = own.max(x.start).min(x.end));
    let columns = corners.chunk_by(|a, b| chart.backend_coord(a).0 == chart.backend_coord(b).0);
    let mut kept: Vec<_> = columns
        .flat_map(|column| {
            let by_height = |a: &usize, b: &usize| column[*a].1.total_cmp(&column[*b].1);
            let [low, high] =
                [(0..column.len()).min_by(by_height), (0..column.len()).max_by(by_height)]
                    .map(Option::unwrap_or_default);
            [0, low.min(high), low.max(high), column.len() - 1].map(|at| column[at])
        })
        .collect();
    kept.dedup_by_key(|corner| chart.backend_coord(corner));
    kept
}

fn font(size: u32, colour: &RGBColor) -> TextStyle<'static> {
    ("sans-serif", size).into_font().color(colour)
}

fn bold(size: u32) -> TextStyle<'static> {
    ("sans-serif", size, FontStyle::Bold).into_font().color(&INK)
}

/// A site has one colour in every chart.
fn colour_of(place: &Place, numbers: &SiteNumbers) -> RGBColor {
    colour_of_site(numbers.get(place))
}

fn colour_of_site(number: usize) -> RGBColor {
    SITE_COLOURS.get(number.wrapping_sub(1)).copied().unwrap_or(NEUTRAL)
}

/// A site's colour as CSS, or `None` for a site that has no colour of its own.
pub fn css_colour(number: usize) -> Option<String> {
    let RGBColor(red, green, blue) = SITE_COLOURS.get(number.wrapping_sub(1))?;
    Some(format!("#{red:02X}{green:02X}{blue:02X}"))
}

fn colour_of_role(role: Option<Role>) -> RGBColor {
    role.map_or(NEUTRAL, |role| SITE_COLOURS[[1, 5, 2, 3, 4, 0][role as usize]])
}

/// Draws a legend of the roles that have any bytes.
fn role_legend(area: &Area<'_>, bytes: [u64; Role::ALL.len()]) -> Drawn {
    let shares = Role::ALL.into_iter().zip(bytes).filter(|(_, bytes)| *bytes > 0);
    legend(
        area,
        shares.map(|(role, bytes)| {
            (format!("{}: {}", tensor_words::role(role), size(bytes)), colour_of_role(role))
        }),
    )
}

/// A captioned pair of axes with bytes upwards, from zero to a little above `max_bytes`. Also
/// returns the bytes in a unit of that axis.
fn byte_axes<'a, 'b>(
    area: &'a Area<'b>,
    caption: &str,
    (x_name, x_range): (&str, std::ops::Range<f64>),
    max_bytes: u64,
) -> Drawn<(Chart<'a, 'b>, f64)> {
    axes(area, caption, (x_name, x_range), unit_for(max_bytes as f64), max_bytes)
}

/// As [`byte_axes`], for any unit.
fn axes<'a, 'b>(
    area: &'a Area<'b>,
    caption: &str,
    (x_name, x_range): (&str, std::ops::Range<f64>),
    (unit, unit_bytes): (&str, f64),
    max_bytes: u64,
) -> Drawn<(Chart<'a, 'b>, f64)> {
    let columns = area.dim_in_pixel().0 as usize * 100 / WIDTH as usize;
    area.draw_text(&words::fit(caption, columns), &bold(16), (MARGIN, 12))?;
    let x_range = x_range.start..x_range.end.max(x_range.start + 1e-3);
    let mut chart = ChartBuilder::on(area)
        .margin(MARGIN)
        .margin_top(48)
        .margin_bottom(2)
        .x_label_area_size(42)
        .y_label_area_size(58)
        .build_cartesian_2d(x_range, 0.0..max_bytes.max(1) as f64 / unit_bytes * 1.17)?;
    chart
        .configure_mesh()
        .disable_x_mesh()
        .max_light_lines(0)
        .bold_line_style(GRID)
        .axis_style(FAINT)
        .label_style(font(14, &FAINT))
        .x_desc(x_name)
        .y_desc(unit)
        .y_labels(6)
        .x_labels(columns / 10)
        .x_label_formatter(&tick)
        .y_label_formatter(&tick)
        .draw()?;
    Ok((chart, unit_bytes))
}

/// Axes for `rows` bars of up to `max_bytes`, with `label_width` kept free on their left. The top
/// bar lies at `rows - 0.5`. Also returns the bytes in a unit.
fn bar_axes<'a, 'b>(
    area: &'a Area<'b>,
    label_width: i32,
    x_name: &str,
    max_bytes: f64,
    rows: usize,
) -> Drawn<(Chart<'a, 'b>, f64)> {
    let (unit, unit_bytes) = unit_for(max_bytes);
    let mut chart = ChartBuilder::on(area)
        .margin_left(MARGIN + label_width)
        .margin_right(MARGIN)
        .margin_top(38)
        .x_label_area_size(42)
        .build_cartesian_2d(0.0..max_bytes.max(1.0) / unit_bytes, 0.0..rows.max(1) as f64)?;
    vertical_grid(&mut chart, &format!("{x_name} ({unit})"))?;
    Ok((chart, unit_bytes))
}

fn vertical_grid(chart: &mut Chart<'_, '_>, x_name: &str) -> Drawn {
    chart
        .configure_mesh()
        .disable_y_mesh()
        .max_light_lines(0)
        .bold_line_style(GRID)
        .axis_style(FAINT)
        .label_style(font(14, &FAINT))
        .x_desc(x_name)
        .x_labels(8)
        .x_label_formatter(&tick)
        .draw()
}

/// The name of a time axis that runs to `end` seconds, and the seconds in its unit.
fn time_unit(end: f64) -> (&'static str, f64) {
    match end {
        ..600.0 => ("time (s)", 1.0),
        ..18_000.0 => ("time (min)", 60.0),
        _ => ("time (h)", 3600.0),
    }
}

/// Anchors a text at its left end, halfway up.
fn middle() -> Pos {
    Pos::new(HPos::Left, VPos::Center)
}

/// Swatches with their meaning, three to a line.
fn legend(area: &Area<'_>, entries: impl Iterator<Item = (String, RGBColor)>) -> Drawn {
    for ((text, colour), index) in entries.zip(0..) {
        let (x, y) = (MARGIN + index % 3 * 305, 16 + index / 3 * 20);
        area.draw(&Rectangle::new([(x, y - 6), (x + 12, y + 6)], colour.filled()))?;
        area.draw_text(&text, &font(15, &INK).pos(middle()), (x + 18, y))?;
    }
    Ok(())
}

/// Formats the label of a tick with no more decimals than it needs.
fn tick(value: &f64) -> String {
    format!("{}", (value * 1e6).round() / 1e6)
}
