//! A line for each check, and then the findings that say where to look.

use memshim_analysis::document::Column::{Code, Figure, Path};
use memshim_analysis::document::{Cell, Document, Section, Table, Tone};
use memshim_analysis::findings::{self, Severity};
use memshim_analysis::views::gate::{self, Check, Outcome};
use memshim_analysis::{Summary, words};

const ROWS: usize = 3;

pub fn page(results: &[(Outcome, Check<'_>)], summary: &Summary) -> Document {
    let mut page = Vec::new();
    for (outcome, check) in results {
        let (tone, heading) =
            if *outcome == Outcome::Passed { (Tone::Good, "PASS") } else { (Tone::Bad, "FAIL") };
        let mut section = Section::with_tone(tone, heading, gate::sentence(*outcome, check));
        if let (Outcome::Failed, Check::Peak(_, Some((_, _, Some(pool))))) = (outcome, check) {
            let rows = pool.peak.rows.iter().take(ROWS).map(|row| {
                [
                    Cell::bytes(row.amount.bytes, pool.estimated),
                    Cell::line(&row.place, &summary.numbers),
                    words::code(&row.place).into(),
                ]
            });
            section = section.table(Table::new([("", Figure), ("", Path), ("", Code)], rows));
        }
        page.push(section);
    }
    let not_fine = summary.findings.iter().filter(|found| found.severity > Severity::Ok);
    page.extend(findings::describe(not_fine, &summary.view(ROWS)));
    page
}
