//! One step against the index of its operators: memory by role, and the lifetimes of tensors.

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::{
    Area, Drawn, FAINT, GRID, INK, MARGIN, ROLE_LEGEND_HEIGHT, byte_axes, colour_of_role, document,
    font, middle, role_legend,
};
use memshim_analysis::sites::Phase;
use memshim_analysis::tensors::Role;
use memshim_analysis::tensors::step_detail::{Level, StepDetail};
use memshim_analysis::words;
use memshim_analysis::words::tensors as tensor_words;
use memshim_analysis::words::units::{count, size};

const MAX_COLUMNS: usize = 860;
const MAX_MARKS: usize = 24;
const ROW_HEIGHT: u32 = 18;

fn total((_, bytes): &Level) -> u64 {
    bytes.iter().fold(0, |sum, bytes| sum.saturating_add(*bytes))
}

fn name(step: &StepDetail) -> String {
    step.number.map_or("Memory".into(), |number| format!("Step {}", count(number)))
}

/// The highest level. The earliest wins a tie.
fn peak(step: &StepDetail) -> Level {
    step.levels.iter().rev().max_by_key(|level| total(level)).copied().unwrap_or_default()
}

fn x_range(step: &StepDetail) -> std::ops::Range<f64> {
    let [first, last] = [step.levels.first(), step.levels.last()]
        .map(|level| level.map_or(0.0, |(index, _)| *index as f64));
    first..last + 1.0
}

pub fn by_role(step: &StepDetail, subject: &str) -> Drawn<String> {
    let peak = peak(step);
    let during = step
        .calls
        .iter()
        .find(|call| call.index == peak.0)
        .map(|call| format!(", in {}", tensor_words::call(&call.place)));
    let title =
        format!("{} peaks at {}{}", name(step), size(total(&peak)), during.unwrap_or_default());
    document((&title, subject), &[400, ROLE_LEGEND_HEIGHT], |index, area| match index {
        0 => bands(area, step),
        _ => role_legend(area, peak.1),
    })
}

fn bands(area: &Area<'_>, step: &StepDetail) -> Drawn {
    let (range, peak) = (x_range(step), peak(step));
    let caption = format!("{} by role. The legend has the shares at the peak", step.kind.name());
    let (mut chart, unit) =
        byte_axes(area, &caption, ("operator index", range.clone()), total(&peak))?;
    // A column shows the highest of its operators, so that no spike is lost.
    let columns = step.levels.chunks(step.levels.len().div_ceil(MAX_COLUMNS).max(1));
    let columns: Vec<_> = columns
        .filter_map(|all| {
            Some((
                all.first()?.0..all.last()?.0 + 1,
                all.iter().max_by_key(|level| total(level))?.1,
            ))
        })
        .collect();
    for (count, role) in Role::ALL
        .into_iter()
        .enumerate()
        .rev()
        .filter(|(index, _)| columns.iter().any(|(_, bytes)| bytes[*index] > 0))
    {
        let outline = columns.iter().flat_map(|(indices, bytes)| {
            let y = bytes[..=count].iter().map(|bytes| *bytes as f64).sum::<f64>() / unit;
            [(indices.start as f64, y), (indices.end as f64, y)]
        });
        let closed: Vec<_> = outline.chain([(range.end, 0.0), (range.start, 0.0)]).collect();
        chart.draw_series([Polygon::new(closed, colour_of_role(role))])?;
    }

    let (top, width) = (chart.y_range().end, range.end - range.start);
    let mut phases = Vec::<(Phase, f64, f64)>::new();
    for (call, phase) in step.calls.iter().filter_map(|call| Some((call, call.place.phase?))) {
        match phases.last_mut() {
            Some((last, _, end)) if *last == phase => *end = call.index as f64 + 1.0,
            _ => phases.push((phase, call.index as f64, call.index as f64 + 1.0)),
        }
    }
    for &(phase, start, end) in &phases {
        chart.draw_series([Rectangle::new(
            [(start, top), (end - width / 600.0, top * 0.94)],
            GRID.filled(),
        )])?;
        let style = font(14, &INK).pos(Pos::new(HPos::Center, VPos::Center));
        // A narrow band has only its initial.
        let fits = end - start > width * phase.name().len() as f64 / 125.0;
        let name = if fits { phase.name() } else { &phase.name()[..1] };
        let label = Text::new(name, (start.midpoint(end), top * 0.97), style);
        chart.draw_series((fits || phases.len() <= MAX_MARKS).then_some(label))?;
    }

    // The optimizer's step and the loader have a band already.
    let marks = step.marks.iter().filter(|(_, name)| {
        !name.starts_with("Optimizer.step#") && !name.starts_with("enumerate(DataLoader)#")
    });
    for (number, (index, name)) in marks.take(MAX_MARKS).enumerate() {
        let name = if name.starts_with("Optimizer.zero_grad#") {
            "zero_grad".into()
        } else {
            words::fit(name, 28)
        };
        let (x, y) = (*index as f64 + 1.0, top * (0.905 - 0.05 * (number % 6) as f64));
        let (side, shift) =
            if x > range.start + 0.75 * width { (HPos::Right, -4) } else { (HPos::Left, 4) };
        chart.draw_series(LineSeries::new([(x, 0.0), (x, top * 0.94)], INK))?;
        let label = Text::new(name, (shift, 0), font(14, &INK).pos(Pos::new(side, VPos::Center)));
        chart.draw_series([EmptyElement::at((x, y)) + label])?;
    }
    chart.draw_series([Circle::new(
        (peak.0 as f64 + 0.5, total(&peak) as f64 / unit),
        4,
        INK.filled(),
    )])?;
    Ok(())
}

pub fn lifetimes(step: &StepDetail, subject: &str) -> Drawn<String> {
    let (peak, _) = peak(step);
    let at_peak = step.lifetimes.iter().filter(|life| life.is_at_peak).count();
    let title = format!(
        "{}: {at_peak} of these {} large tensors are alive at the peak",
        name(step),
        step.lifetimes.len()
    );
    let mut roles = [0u64; Role::ALL.len()];
    for life in &step.lifetimes {
        roles[Role::index(life.storage.role)] = 1;
    }
    let heights = [70 + ROW_HEIGHT * step.lifetimes.len() as u32, ROLE_LEGEND_HEIGHT];
    document((&title, subject), &heights, |index, area| match index {
        0 => rows(area, step, peak as f64 + 0.5),
        _ => {
            let shown = Role::ALL.into_iter().zip(roles).filter(|(_, count)| *count > 0);
            super::legend(
                area,
                shown.map(|(role, _)| (tensor_words::role(role).into(), colour_of_role(role))),
            )
        }
    })
}

fn rows(area: &Area<'_>, step: &StepDetail, peak: f64) -> Drawn {
    let rows = step.lifetimes.len().max(1) as f64;
    let mut chart = ChartBuilder::on(area)
        .margin_left(MARGIN + 470)
        .margin_right(MARGIN)
        .margin_top(26)
        .x_label_area_size(42)
        .build_cartesian_2d(x_range(step), 0.0..rows)?;
    super::vertical_grid(&mut chart, "operator index")?;
    for (index, life) in step.lifetimes.iter().enumerate() {
        let (y, tensor) = (rows - index as f64 - 0.5, &life.storage);
        // A bar is drawn at least two pixels wide, so that a short life stays visible.
        let [left, right] = [life.operators.start, life.operators.end]
            .map(|index| chart.backend_coord(&(index as f64, y)).0);
        let bar = Rectangle::new(
            [(0, -6), ((right - left).max(2), 6)],
            colour_of_role(tensor.role).filled(),
        );
        chart.draw_series([EmptyElement::at((life.operators.start as f64, y)) + bar])?;
        let y = chart.backend_coord(&(peak, y)).1 - area.get_base_pixel().1;
        let cells = [
            (0, size(tensor.bytes), INK),
            (62, words::fit(&tensor_words::tensor(tensor), 25), INK),
            (220, words::fit_end(&tensor_words::call(&tensor.place), 36), FAINT),
        ];
        for (x, text, colour) in cells {
            area.draw_text(&text, &font(14, &colour).pos(middle()), (MARGIN + x, y))?;
        }
    }
    chart.draw_series(LineSeries::new([(peak, 0.0), (peak, rows)], INK))?;
    let label =
        Text::new("peak", (0, -4), font(14, &INK).pos(Pos::new(HPos::Center, VPos::Bottom)));
    chart.draw_series([EmptyElement::at((peak, rows)) + label])?;
    Ok(())
}
