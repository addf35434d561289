//! A line for each check, and below one that failed, where to look.

use super::page::{BAD, DOUBTFUL, FAINT, GOOD, Page};
use super::verdict;
use crate::findings::Warnings;
use crate::findings::gate::{Check, Outcome};
use crate::render::units::size;
use crate::render::{gate_words, words};

const ROWS: usize = 3;

pub fn checks(results: &[(Outcome, Check<'_>)], warnings: &Warnings, colour: bool) -> String {
    let mut page = Page::new(colour);
    for (outcome, check) in results {
        let (style, heading) =
            if *outcome == Outcome::Passed { (GOOD, "PASS") } else { (BAD, "FAIL") };
        page.paragraph(style, heading, &gate_words::sentence(*outcome, check));
        match check {
            Check::Peak(_, Some((_, _, Some(pool)))) if *outcome == Outcome::Failed => {
                for row in pool.peak.rows.iter().take(ROWS) {
                    let bytes =
                        format!("{}{}", words::about(pool.estimated), size(row.amount.bytes));
                    page.line(&[(
                        FAINT,
                        &format!(
                            "{bytes:>14}  {}  {}",
                            words::line(&row.place),
                            words::code(&row.place)
                        ),
                    )]);
                }
            }
            Check::Leaks(leaks) => {
                leaks.iter().take(ROWS).for_each(|leak| verdict::in_full(&mut page, leak, false))
            }
            Check::Peak(..) => {}
        }
    }
    for note in words::warnings(warnings) {
        page.gap();
        page.paragraph(DOUBTFUL, "NOTE", &note);
    }
    page.finish()
}
