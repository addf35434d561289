//! The report: one page that needs nothing else, and the same in Markdown.

mod data;
mod markdown;
mod tables;

use askama::Template;
pub use markdown::markdown;
use tables::Table;

use super::text::{self, Passage, Tone};
use super::{cause_words, words};
use crate::findings::dossier::Dossier;

/// Tells our own files from the user's, in a folder that is written again.
pub const MARK: &str = "Made by memshim";

const MOST_BYTES: usize = 4_500_000;

/// A finding, as the summary words it.
struct Card {
    tone: &'static str,
    heading: String,
    text: String,
    /// One with no name is lines whose spacing matters.
    details: Vec<(String, String)>,
}

/// The worst finding, or else the peak.
fn title(dossier: &Dossier<'_>) -> String {
    let headline = cause_words::headline(dossier.summary);
    let pool = dossier.main.and_then(|main| main.telling_pools().first().copied());
    match pool.filter(|_| headline == words::no_leak(dossier.main, &dossier.summary.warnings).0) {
        Some(pool) => {
            let more = match headline.as_str() {
                "Too short" => " to find leaks",
                "Unknown" => " whether it leaks",
                _ => "",
            };
            format!(
                "{headline}{more}. The peak of {} is {}{}",
                pool.pool,
                words::about(pool.estimated),
                super::units::size(pool.peak_bytes)
            )
        }
        None => headline,
    }
}

fn cards(dossier: &Dossier<'_>) -> Vec<Card> {
    let mut cards = Vec::<Card>::new();
    for Passage { tone, heading, text } in text::passages(dossier.summary, 10).into_iter().take(200)
    {
        let text = words::fit(&text, 600);
        let tone = tone.map(|tone| match tone {
            Tone::Bad => "bad",
            Tone::Good => "good",
            Tone::Doubtful => "doubtful",
        });
        match (tone, cards.last_mut()) {
            (None, Some(card)) => match card.details.last_mut() {
                Some((name, lines)) if name.is_empty() && heading.is_empty() => {
                    *lines += &format!("\n{text}")
                }
                _ => card.details.push((heading, text)),
            },
            (tone, _) => cards.push(Card {
                tone: tone.unwrap_or("doubtful"),
                heading,
                text,
                details: Vec::new(),
            }),
        }
    }
    for (_, lines) in cards.iter_mut().flat_map(|card| &mut card.details) {
        *lines = textwrap::dedent(lines);
    }
    let caveat = dossier
        .caveat
        .as_ref()
        .map(|caveat| format!("On operators and modules: {}", words::caveat(caveat)));
    cards.extend(caveat.map(|text| Card {
        tone: "doubtful",
        heading: "NOTE".into(),
        text,
        details: Vec::new(),
    }));
    cards
}

#[derive(Template)]
#[template(path = "index.html")]
struct Page<'a> {
    title: String,
    command: String,
    facts: String,
    cards: &'a [Card],
    /// Each file's name, and its content if there is room.
    charts: Vec<(&'a str, Option<&'a str>)>,
    tables: Vec<Table>,
    /// JSON in which no tag can begin.
    data: String,
}

/// The fullest page that is not too large.
pub fn page(dossier: &Dossier<'_>, charts: &[(&str, String)]) -> anyhow::Result<String> {
    let (summary, cards, mut halvings) = (dossier.summary, cards(dossier), 0);
    loop {
        let mut room_bytes = (MOST_BYTES / 2) >> halvings;
        // With no leak, that chart repeats the next.
        let charts = charts
            .iter()
            .filter(|(name, _)| *name != "leaks.svg" || !summary.leaks.is_empty())
            .map(|(name, svg)| {
                let left = room_bytes.checked_sub(svg.len()).inspect(|left| room_bytes = *left);
                (*name, left.map(|_| svg.as_str()))
            });
        let page = Page {
            title: words::fit(&title(dossier), 200),
            command: words::fit(&words::command(&summary.command), 300),
            facts: words::facts(summary),
            cards: &cards,
            charts: charts.collect(),
            tables: tables::all(dossier, 256 >> halvings),
            data: data::all(dossier, halvings).to_string().replace('<', "\\u003c"),
        };
        let page = page.render()?;
        if page.len() <= MOST_BYTES || halvings == 8 {
            return Ok(page);
        }
        halvings += 1;
    }
}
