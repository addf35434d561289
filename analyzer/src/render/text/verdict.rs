//! The verdict.

use memshim_trace::pool::{Amount, Pool};

use super::page::{BAD, DOUBTFUL, FAINT, GOOD, PLACE, PLAIN, Page};
use crate::findings::{Holder, Judged, Leak, Place, Summary};
use crate::render::units::{count, counted, duration, size};
use crate::render::{cause_words, words};

/// Later suspects get one line each.
const SHOWN_IN_FULL: usize = 3;

pub fn verdict(page: &mut Page, summary: &Summary, rows: usize) {
    if summary.leaks.is_empty() {
        let main = summary.main_process();
        let is_sure = main.is_some_and(|main| main.judged != Judged::TooShort)
            && summary.warnings.lost_events == 0
            && summary.warnings.hiding_place().is_none();
        let (heading, mut grounds) = words::no_leak(main, &summary.warnings);
        if summary.fragmentation.iter().any(|holes| holes.pins.is_some()) {
            grounds += ", apart from the one that is named above";
        }
        page.gap();
        page.paragraph(if is_sure { GOOD } else { DOUBTFUL }, &heading.to_uppercase(), &grounds);
    }
    let (shown, others) = summary.leaks.split_at(summary.leaks.len().min(rows.max(1)));
    for (rank, leak) in shown.iter().enumerate() {
        if rank < SHOWN_IN_FULL {
            in_full(page, leak, summary.processes.len() > 1);
            continue;
        }
        if rank == SHOWN_IN_FULL {
            page.gap();
        }
        let figures = format!("  {}, holds {}", words::rate(leak), size(leak.amount.bytes));
        let site = format!("  (site {}, pid {})", leak.place.number, leak.pid);
        page.line(&[
            (BAD, "LEAK  "),
            (PLACE, &words::fit_end(&words::line(&leak.place), 34)),
            (PLAIN, &figures),
            (FAINT, &site),
        ]);
    }
    if !others.is_empty() {
        page.line(&[(
            FAINT,
            &format!(
                "      and {} (--top shows more)",
                counted(others.len() as u64, "slower suspect")
            ),
        )]);
    }
}

pub fn in_full(page: &mut Page, leak: &Leak, name_process: bool) {
    let (place, about) = (&leak.place, words::about(leak.estimated));
    let subject = words::subject(place, 50);
    page.gap();
    page.paragraph(
        BAD,
        "LEAK",
        &format!("{subject} {} and holds {about}{}", words::keeps(leak), size(leak.amount.bytes)),
    );
    page.gap();

    made_at(page, place, name_process.then_some(leak.pid));
    held_by(page, leak.holder.as_ref());

    let part = |(pool, amount): &(Pool, Amount)| match words::blocks(
        leak.is_sampled(*pool),
        amount.blocks,
    ) {
        Some(blocks) => format!(
            "{}{} of {pool} in {}",
            words::about(leak.is_doubtful),
            size(amount.bytes),
            counted(blocks, words::block(pool.kind))
        ),
        None => {
            let what =
                if *pool == Pool::PYTHON { "Python objects".into() } else { pool.to_string() };
            format!("~{} {} of {what}", size(amount.bytes), words::error(*amount))
        }
    };
    page.paragraph(
        FAINT,
        "  what    ",
        &leak.parts.iter().map(part).collect::<Vec<_>>().join(", "),
    );

    let [from, to] =
        [leak.floor.first(), leak.floor.last()].map(|end| end.map_or(0.0, |(x, _)| *x));
    let span = match leak.per_step {
        Some(_) => format!("steps {}-{}", count(from as u64), count(to as u64)),
        None => format!("{} to {}", duration(from), duration(to)),
    };
    let evidence = format!(
        "its floor rose in {} of {} samples, {span}   {}",
        count(leak.rises as u64),
        count(leak.floor.len() as u64 - 1),
        sparkline(&leak.floor)
    );
    page.paragraph(FAINT, "  evidence", &evidence);
    if !leak.others.is_empty() {
        let line = |other: &Leak| {
            format!("{} ({})", words::fit_end(&words::line(&other.place), 30), words::rate(other))
        };
        let more = leak
            .others
            .len()
            .checked_sub(SHOWN_IN_FULL)
            .filter(|more| *more > 0)
            .map(|more| counted(more as u64, "more line"));
        let lines: Vec<_> = leak.others.iter().take(SHOWN_IN_FULL).map(line).chain(more).collect();
        page.paragraph(FAINT, "  with it ", &lines.join(", "));
    }
    if let Some(outlook) = &leak.outlook {
        page.paragraph(FAINT, "  outlook ", &cause_words::outlook(outlook));
    }
    page.paragraph(FAINT, "  try     ", cause_words::leak_advice(leak));
}

pub fn made_at(page: &mut Page, place: &Place, pid: Option<u32>) {
    page.paragraph(FAINT, "  made at ", &words::whereabouts(place, pid));
    if let Some(source) = place.site.as_ref().and_then(|site| site.source.as_ref()) {
        page.line(&[(PLACE, &format!("              {source}"))]);
    }
}

pub fn held_by(page: &mut Page, holder: Option<&Holder>) {
    page.paragraph(FAINT, "  held by ", &holder.map_or("unknown".into(), cause_words::holder));
}

fn sparkline(floor: &[(f64, u64)]) -> String {
    const WIDTH: u8 = 12;
    let [from, to] = [floor.first(), floor.last()].map(|end| end.map_or(0.0, |(x, _)| *x));
    // The samples of a thinned trace lie closer together towards its end.
    let columns = (0..WIDTH).filter_map(|column| {
        let x = from + (to - from) * f64::from(column) / f64::from(WIDTH - 1);
        floor.get(floor.partition_point(|(own, _)| *own < x)).or(floor.last())
    });
    crate::render::units::sparkline(&columns.map(|(_, bytes)| *bytes).collect::<Vec<_>>())
}
