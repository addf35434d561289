//! `memanalyze live`, `ops`, `modules` and `steps`.

use std::path::Path;

use anyhow::{anyhow, bail};
use serde_json::Value;

use crate::cli::Table;
use crate::findings::tensors::alive::{Alive, OutOfRange, When};
use crate::findings::tensors::step::Step;
use crate::findings::tensors::{Subject, modules, operators, step, steps};
use crate::findings::{Symbols, Warnings};
use crate::render::json::tensors as json;
use crate::render::svg::{self, Charts};
use crate::render::text::Sheet;

const DEFAULT_ROWS: usize = 20;

/// Without `--depth`, the text has as many levels as fit in so many rows.
const MOST_MODULES: usize = 40;

pub enum Question {
    Live(When),
    Operators { step: Option<u64> },
    Modules { depth: Option<usize> },
    Steps,
}

pub fn answer(path: &Path, question: &Question, table: &Table) -> anyhow::Result<()> {
    if let Some(kind) =
        table.pool.filter(|kind| !kind.holds_tensors() && !matches!(question, Question::Steps))
    {
        bail!(
            "{} holds no tensors\nhelp: the summary and `memanalyze steps` take any pool",
            kind.name()
        );
    }
    let trace = super::open(path, table.pid)?;
    let (symbols, mut warnings) = (Symbols::of(&trace), Warnings::of(&trace));
    let subject = Subject::of(&trace, &symbols, table.pid, table.pool);
    let subject = subject
        .ok_or_else(|| anyhow!("{path:?} has no process\nhelp: it was cut short; record again"))?;
    if matches!(question, Question::Operators { step: None } | Question::Modules { .. }) {
        warnings.caveats.extend(subject.caveat());
    }
    let sheet = Sheet { subject: &subject, warnings: &warnings, colour: super::wants_colour() };
    let print = |rows: &dyn Fn() -> Vec<Value>, text: &dyn Fn() -> String| {
        super::print(&if table.json {
            crate::render::json::table(rows(), &warnings)
        } else {
            text()
        })
    };
    let top = table.top.unwrap_or(usize::MAX);
    let rows = table.top.unwrap_or(DEFAULT_ROWS);
    let out_of_range = |noun: &str, number: u64, range| match range {
        OutOfRange::Beyond(0) => anyhow!(
            "{path:?} has no {noun}s\nhelp: `memanalyze live --at` also takes peak, end or a time"
        ),
        OutOfRange::Beyond(count) => {
            anyhow!("{path:?} has no {noun} {number}\nhelp: its {noun}s are 1 to {count}")
        }
        OutOfRange::Thinned => anyhow!(
            "{path:?} no longer has the tensors of that moment: it was thinned to its size limit\n\
             help: it keeps the first steps, the peak's and the latest; for more, raise MEMSHIM_MAX_SIZE"
        ),
    };

    let mut charts = Charts::new(subject.command(), &warnings, table.svg.is_some());
    let chart_of = |number| table.svg.as_ref().and_then(|_| Step::of(&subject, number));
    match *question {
        Question::Live(when) => {
            let pools = subject.pools().into_iter().filter(|pool| pool.kind.holds_tensors());
            let pools: Result<Vec<_>, _> = super::waiting("replaying", || {
                pools.map(|pool| Alive::of(&subject.sites, pool, when)).collect()
            });
            let pools = pools.map_err(|range| match when {
                When::Step(number) => out_of_range("step", number, range),
                When::Operator(number) => out_of_range("operator", number, range),
                _ => out_of_range("moment", 0, range),
            })?;
            print(&|| json::live(&subject, &pools, top), &|| sheet.live(&pools, rows))?;
            charts.alive(pools.first(), rows)?;
        }
        Question::Operators { step: None } => {
            let all = super::waiting("replaying", || operators::of(&subject));
            print(&|| json::operators(&subject, &all, top), &|| {
                sheet.operators(&all, table.top.unwrap_or(DEFAULT_ROWS / 2))
            })?;
            charts.operators(&all, rows.min(svg::MOST_BARS))?;
        }
        Question::Operators { step: Some(number) } => {
            let mut calls = super::waiting("replaying", || step::calls(&subject, number))
                .map_err(|range| out_of_range("step", number, range))?;
            calls.truncate(top);
            print(&|| json::calls(&subject, &calls), &|| sheet.calls(number, &calls))?;
            charts.step(chart_of(Some(number)).as_ref())?;
        }
        Question::Modules { depth } => {
            let all = super::waiting("replaying", || modules::of(&subject));
            let fitting = || modules::depth_for(&all, table.top.unwrap_or(MOST_MODULES));
            let depth = depth.unwrap_or_else(|| if table.json { usize::MAX } else { fitting() });
            let shown: Vec<_> =
                all.iter().filter(|module| module.depth <= depth).take(top).collect();
            print(&|| json::modules(&subject, &shown), &|| {
                sheet.modules(&shown, all.len() - shown.len())
            })?;
            charts.modules(&all, depth)?;
        }
        Question::Steps => {
            let pools = super::waiting("replaying", || steps::of(&subject));
            print(&|| json::steps(&subject, &pools, top), &|| sheet.steps(&pools, rows))?;
            charts.step(chart_of(None).as_ref())?;
        }
    }
    table.svg.as_ref().map_or(Ok(()), |folder| super::write_files(folder, &charts.files))
}
