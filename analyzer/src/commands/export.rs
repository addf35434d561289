//! `memanalyze export TRACE --format F -o PATH`.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{anyhow, bail};
use memshim_trace::model::Trace;

use crate::cli::{Export, Format};
use crate::findings::stacks::{self, Moment};
use crate::findings::tensors::Subject;
use crate::findings::tensors::window::Window;
use crate::findings::{Question, Summary, Symbols, Warnings};
use crate::render::export::{csv, folded, perfetto, pprof, snapshot, tensorboard};

pub fn export(export: &Export) -> anyhow::Result<()> {
    let trace = super::open(&export.trace, export.only.pid)?;
    let mut notes = crate::render::notes::warnings(&Warnings::of(&trace));
    let bytes = super::waiting("exporting", || encode(&trace, export, &mut notes))?;
    for note in notes {
        _ = writeln!(io::stderr(), "memanalyze: note: {note}");
    }
    let mut path = export.output.clone();
    if export.format == Format::Tensorboard {
        let run = trace.run.clone().unwrap_or_default();
        path.push(format!("events.out.tfevents.{}.memshim.{:x}", run.started_unix_s, run.id));
    } else if path == Path::new("-") {
        return super::print_bytes(&bytes);
    }
    // By its content, since it may be the input under another name.
    if memshim_recorder::read_run(&path).is_some() {
        bail!("{path:?} is a trace, and is left as it is\nhelp: give -o another name");
    }
    let written = path
        .parent()
        .map_or(Ok(()), std::fs::create_dir_all)
        .and_then(|()| std::fs::write(&path, bytes));
    written.map_err(|error| {
        anyhow!("cannot write {path:?}: {error}\nhelp: give -o a place that can be written")
    })?;
    _ = writeln!(io::stderr(), "memanalyze: wrote {path:?}");
    Ok(())
}

fn encode(trace: &Trace, export: &Export, notes: &mut Vec<String>) -> anyhow::Result<Vec<u8>> {
    let question = Question { pid: export.only.pid, pool: export.only.pool, fold_imports: false };
    let (summary, stacks) =
        (|| Summary::of(trace, question), |moment| stacks::of(trace, question, moment));
    let started_unix_s = trace.run.as_ref().map_or(0, |run| run.started_unix_s);
    Ok(match export.format {
        Format::Perfetto => perfetto::write(&summary()),
        Format::Pprof => {
            pprof::write(&stacks(Moment::Peak), &stacks(Moment::End), &Warnings::of(trace))?
        }
        Format::Tensorboard => tensorboard::write(&summary(), started_unix_s),
        Format::Folded => folded::write(&stacks(export.at)),
        Format::Csv => csv::write(&summary())?,
        Format::TorchSnapshot => {
            let symbols = Symbols::of(trace);
            let subject = Subject::of(trace, &symbols, question.pid, question.pool);
            let Some(subject) = subject.as_ref().filter(|subject| subject.kind().holds_tensors())
            else {
                notes
                    .push("There are no tensors, so each block is all that one stack held.".into());
                let (pid, pool) = subject.map(|subject| (subject.pid(), subject.kind())).unzip();
                return snapshot::of_stacks(
                    &stacks::of(trace, Question { pid, pool, ..question }, export.at),
                    started_unix_s,
                );
            };
            let window = Window::of(subject);
            notes.extend((!window.is_whole_run).then(|| {
                "The run is long, so the snapshot has only the events around its peak.".into()
            }));
            snapshot::of_tensors(&window, started_unix_s)?
        }
    })
}
