//! The report for a pull request or a ticket.

use super::{MARK, cards, tables};
use crate::findings::dossier::Dossier;
use crate::render::words;

const ROWS: usize = 12;

/// Clean text that no flavour of Markdown takes for markup, a link or a mention.
fn plain(text: &str) -> String {
    let escaped = words::clean(text)
        .chars()
        .map(|c| match c {
            '<' | '>' | '&' | '@' | '$' => format!("&#{};", u32::from(c)),
            '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '#' | '~' | '!' => format!("\\{c}"),
            _ => c.into(),
        })
        .collect::<String>();
    escaped.replace("://", "\\://").replace("www.", "www\\.")
}

fn row(cells: impl Iterator<Item = String>) -> String {
    format!("| {} |\n", cells.collect::<Vec<_>>().join(" | "))
}

pub fn markdown(dossier: &Dossier<'_>, charts: &[(&str, String)]) -> String {
    let summary = dossier.summary;
    let [title, command, facts] =
        [super::title(dossier), words::command(&summary.command), words::facts(summary)]
            .map(|text| plain(&text));
    let mut page = format!("# {title}\n\nCommand: {command}\n\n{facts}\n");
    for card in cards(dossier) {
        page += &format!("\n**{}** {}\n", plain(&card.heading), plain(&card.text));
        for (name, text) in &card.details {
            // No line of a trace's text can end a fence that is longer than all of it.
            let fence = "`".repeat(3 + text.matches('`').count());
            page += &match name.is_empty() {
                true => format!("\n{fence}text\n{text}\n{fence}\n"),
                false => format!("\n- *{}:* {}\n", plain(name), plain(text)),
            };
        }
    }
    if !charts.is_empty() {
        page += "\n## Charts\n";
    }
    page.extend(charts.iter().map(|(name, _)| format!("\n![{name}]({name})\n")));
    for table in tables::all(dossier, ROWS) {
        page += &format!("\n## {}\n\n", table.title);
        page += &row(table.columns.iter().map(|name| (*name).into()));
        page += &row((0..table.columns.len())
            .map(|at| if table.holds_figures(at) { "--:" } else { "---" }.into()));
        page.extend(table.rows.iter().map(|cells| row(cells.iter().map(|cell| plain(&cell.text)))));
        page.extend((table.more > 0).then(|| format!("\nAnd {} more.\n", table.more)));
    }
    page + &format!("\n{MARK} {}.\n", env!("CARGO_PKG_VERSION"))
}
