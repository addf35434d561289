//! Findings as JSON. docs/reference.md lists the fields; they are only ever added to.

mod causes;
mod compare;
pub mod tensors;

use std::path::Path;

pub use compare::{checks, diff};
use memshim_trace::model::State;
use serde_json::{Value, json};

use super::units::seconds;
use super::{cause_words, gpu_words, tensor_words, words};
use crate::findings::gpus::{GpuBooks, Split};
use crate::findings::resident::tree::{Member, Total};
use crate::findings::{
    Cause, Contents, Ending, Frame, Leak, OutOfMemory, Outcome, Phase, Place, PoolSummary, Process,
    Retries, Row, SIGINT, Summary, Warnings, gate, sampling_error,
};

const SCHEMA: u32 = 1;

/// The rows of all, each with the index of its trace.
pub fn summaries(all: &[(&Path, Summary)], top: usize) -> String {
    let mut documents: Vec<_> = all.iter().map(|(_, one)| summary(one, top)).collect();
    let traces = all.iter().zip(&documents).map(|((path, one), document)| {
        let mut row = json!({"path": path.to_string_lossy(), "host": one.host});
        for name in ["state", "ends_at_byte", "seconds", "lost_events", "steps", "warnings"] {
            row[name] = document[name].clone();
        }
        row
    });
    let traces: Vec<_> = traces.collect();
    for (index, document) in documents.iter_mut().enumerate() {
        for field in document.as_object_mut().into_iter().flat_map(|fields| fields.values_mut()) {
            let rows = match field {
                Value::Array(rows) => &mut rows[..],
                one => std::slice::from_mut(one),
            };
            rows.iter_mut()
                .filter(|row| row.is_object())
                .for_each(|row| row["trace"] = json!(index));
        }
    }
    let mut whole = documents.into_iter().reduce(join).unwrap_or_default();
    for (name, key) in [("peak", "bytes"), ("live", "bytes"), ("leaks", "bytes_per_second")] {
        if let Some(rows) = whole[name].as_array_mut() {
            rows.sort_by_key(|row| std::cmp::Reverse(row[key].as_u64()));
        }
    }
    whole["traces"] = traces.into();
    format!("{whole:#}\n")
}

fn join(mut whole: Value, more: Value) -> Value {
    let Value::Object(more) = more else { return whole };
    for (name, more) in more {
        match (&mut whole[&name], more) {
            (Value::Array(rows), Value::Array(more)) => rows.extend(more),
            (own, more) if name == "lost_events" => {
                *own = json!(own.as_u64().zip(more.as_u64()).map(|(a, b)| a.saturating_add(b)));
            }
            (own, more) if name == "leak_verdict" => {
                // A leak anywhere is a leak, and no leak must hold for every trace.
                let is_worse = more == "leak" || *own == "no-leak";
                *own = if is_worse { more } else { own.take() };
            }
            (own, more) if own.is_null() || *own == "complete" || own.as_f64() < more.as_f64() => {
                *own = more
            }
            _ => {}
        }
    }
    whole
}

fn summary(summary: &Summary, top: usize) -> Value {
    let pools = || {
        summary
            .processes
            .iter()
            .flat_map(|process| process.pools.iter().map(|pool| (process.pid, pool)))
    };
    let rows = |moment: fn(&PoolSummary) -> &Contents| -> Vec<_> {
        let mut rows: Vec<_> = pools()
            .flat_map(|(pid, pool)| {
                moment(pool).rows.iter().take(top).map(move |row| (pid, pool, row))
            })
            .collect();
        rows.sort_by_key(|(_, _, row)| std::cmp::Reverse(row.amount));
        let row = |(pid, pool, row): (u32, &PoolSummary, &Row)| {
            let figures = json!({
                "pid": pid,
                "pool": pool.pool.kind.name(),
                "device": pool.pool.device,
                "bytes": row.amount.bytes,
                "error_bytes": pool.is_sampled.then(|| sampling_error(row.amount)),
                "blocks": words::blocks(pool.is_sampled, row.amount.blocks),
            });
            with_place(figures, &row.place)
        };
        rows.into_iter().map(row).collect()
    };
    let (state, ends_at_byte) = match summary.warnings.state {
        State::Finished(_) => ("complete", None),
        State::Recording => ("recording", None),
        State::Unsealed => ("unsealed", None),
        State::Cut { at_byte } => ("cut", Some(at_byte)),
        State::Damaged { at_byte } => ("damaged", Some(at_byte)),
    };
    json!({
        "schema": SCHEMA,
        "state": state,
        "ends_at_byte": ends_at_byte,
        "seconds": seconds(summary.warnings.last_event_ns),
        "lost_events": summary.warnings.lost_events,
        "warnings": words::warnings(&summary.warnings),
        "steps": summary.steps.map(|(_, steps)| steps),
        "step_signal": summary.steps.map(|(signal, _)| tensor_words::signal(signal).0),
        "processes": summary.processes.iter().map(process).collect::<Vec<_>>(),
        "pools": pools().map(|(pid, summary)| pool(pid, summary)).collect::<Vec<_>>(),
        "peak": rows(|pool| &pool.peak),
        "live": rows(|pool| &pool.live),
        "leak_verdict": leak_verdict(summary),
        "leaks": summary.leaks.iter().take(top).map(leak).collect::<Vec<_>>(),
        "diagnoses": summary.out_of_memory.iter().flat_map(|error| diagnoses(error, top)).chain(causes::diagnoses(summary)).collect::<Vec<_>>(),
        "recurring": summary.recurring.iter().take(top).map(causes::recurring).collect::<Vec<_>>(),
        "kill": summary.kill.as_ref().map(causes::kill),
        "retries": summary.retries.iter().take(top).map(retries).collect::<Vec<_>>(),
    })
}

fn leak_verdict(summary: &Summary) -> &'static str {
    match gate::no_leaks(summary).0 {
        gate::Outcome::Failed => "leak",
        gate::Outcome::Passed => "no-leak",
        gate::Outcome::Unknown(_) => "unknown",
    }
}

pub fn gpus(gpus: &[GpuBooks], warnings: &Warnings) -> String {
    let with_split = |mut row: Value, split: &Split| {
        row["seconds"] = json!(seconds(split.at_ns));
        row["used_bytes"] = json!(split.used);
        row["reserved_bytes"] = json!(split.reserved);
        for part in &gpu_words::PARTS {
            row[part.json_name] = json!((part.bytes)(split));
        }
        row["free_bytes"] = json!(split.free);
        row["adjusted"] = json!(split.is_adjusted);
        row
    };
    let row = |gpu: &GpuBooks| {
        let identity = json!({
            "device": gpu.device,
            "pid": gpu.pid,
            "index": gpu.index,
            "uuid": gpu.uuid.as_ref().map(memshim_recorder::nvml::format_uuid),
            "name": gpu.name,
            "estimated": gpu.estimated,
        });
        let mut row = with_split(identity, &gpu.peak);
        row["end"] = with_split(json!({}), &gpu.end);
        row
    };
    table(gpus.iter().map(row).collect(), warnings)
}

pub fn procs(members: &[&Member], peak: Option<Total>, warnings: &Warnings) -> String {
    let rows: Vec<_> = members.iter().map(|member| causes::member(member)).collect();
    let total = peak.map(causes::total);
    format!(
        "{:#}\n",
        json!({"schema": SCHEMA, "warnings": words::warnings(warnings), "total": total, "rows": rows})
    )
}

pub fn table(rows: Vec<Value>, warnings: &Warnings) -> String {
    format!(
        "{:#}\n",
        json!({"schema": SCHEMA, "warnings": words::warnings(warnings), "rows": rows})
    )
}

/// The error, and after it the fragmentation if that was its cause.
fn diagnoses(error: &OutOfMemory, top: usize) -> Vec<Value> {
    let diagnosis = |kind: &str, bytes: Option<u64>| {
        let advice = gpu_words::advice(error);
        with_place(
            json!({"kind": kind, "pid": error.pid, "device": error.device, "bytes": bytes, "advice": advice}),
            &error.place,
        )
    };
    let alive = |row: &Row| {
        with_place(json!({"bytes": row.amount.bytes, "blocks": row.amount.blocks}), &row.place)
    };
    let mut full = diagnosis("out-of-memory", error.asked_bytes);
    for (name, value) in [
        ("cause", json!(gpu_words::cause_name(&error.cause))),
        ("evidence", json!(gpu_words::cause(error).1)),
        (
            "fatal",
            json!((error.outcome != Outcome::Open).then_some(error.outcome == Outcome::Fatal)),
        ),
        ("segment_bytes", json!(error.segment_bytes)),
        ("count", json!(error.count)),
        ("seconds", json!(seconds(error.split.at_ns))),
        ("step", json!(error.step)),
        ("tensor_bytes", json!(error.split.tensors)),
        ("reserved_bytes", json!(error.split.reserved)),
        ("reserved_free_bytes", json!(error.reserved_free_bytes)),
        ("largest_gap_bytes", json!(error.largest_gap_bytes)),
        ("free_bytes", json!(error.split.free)),
        ("alive", error.alive.rows.iter().take(top).map(alive).collect()),
    ] {
        full[name] = value;
    }
    let is_fragmented = matches!(error.cause, Cause::Fragmentation);
    [full]
        .into_iter()
        .chain(is_fragmented.then(|| diagnosis("cuda-fragmentation", error.reserved_free_bytes)))
        .collect()
}

fn retries(retries: &Retries) -> Value {
    let Retries { pid, device, count, largest_bytes, place } = retries;
    with_place(
        json!({"pid": pid, "device": device, "count": count, "largest_bytes": largest_bytes}),
        place,
    )
}

fn process(process: &Process) -> Value {
    let (ended, exit_code, signal) = match process.ending {
        Some(Ending::Exited(code)) => (Some("exited"), Some(code), None),
        Some(Ending::Interrupted) => (Some("interrupted"), None, Some(SIGINT)),
        Some(Ending::Killed(signal)) => (Some("killed"), None, signal),
        Some(Ending::Unknown) => (Some("unknown"), None, None),
        None => (None, None, None),
    };
    json!({
        "pid": process.pid,
        "parent": process.parent,
        "command": process.command.join(" "),
        "peak_rss_bytes": process.peak_rss_bytes,
        "resident": process.books.as_ref().map(causes::books),
        "ended": ended,
        "exit_code": exit_code,
        "signal": signal.map(words::signal),
    })
}

fn pool(pid: u32, pool: &PoolSummary) -> Value {
    let cause =
        pool.peak_tensors.as_ref().and_then(|alive| alive.cause.as_ref()).map(|(_, place)| place);
    json!({
        "pid": pid,
        "pool": pool.pool.kind.name(),
        "device": pool.pool.device,
        "estimated": pool.estimated,
        "allocations": words::blocks(pool.is_sampled, pool.allocated.blocks),
        "allocated_bytes": pool.allocated.bytes,
        "peak_bytes": pool.peak_bytes,
        "peak_error_bytes": pool.is_sampled.then(|| sampling_error(pool.peak.total)),
        "peak_seconds": seconds(pool.peak_ns),
        "peak_step": pool.peak_step,
        "peak_phase": cause.and_then(|place| place.phase).map(Phase::name),
        "peak_operator": cause.and_then(|place| place.operator.as_ref()),
        "peak_module": cause.and_then(|place| place.module.as_ref()),
        "peak_roles": pool.peak_tensors.as_ref().map(tensors::roles),
        "live_bytes": pool.live.total.bytes,
        "live_error_bytes": pool.is_sampled.then(|| sampling_error(pool.live.total)),
        "live_blocks": words::blocks(pool.is_sampled, pool.live.total.blocks),
    })
}

fn leak(leak: &Leak) -> Value {
    let figures = json!({
        "pid": leak.pid,
        "pool": leak.pool.kind.name(),
        "device": leak.pool.device,
        "estimated": leak.estimated,
        "bytes": leak.amount.bytes,
        "error_bytes": leak.error_bytes(),
        "blocks": words::blocks(leak.is_sampled(leak.pool), leak.amount.blocks),
        "tensors": leak.tensors,
        "bytes_per_step": leak.per_step.map(|rate| rate.bytes.round() as u64),
        "tensors_per_step": leak.per_step.map(|rate| rate.tensors),
        "bytes_per_second": leak.bytes_per_second.round() as u64,
        "site_is_sampled": leak.place.is_sampled,
        "holder": causes::holder(leak.holder.as_ref()),
        "advice": cause_words::leak_advice(leak),
        "outlook": causes::outlook(leak.outlook.as_ref()),
        "others": leak.others.iter().map(self::leak).collect::<Vec<_>>(),
    });
    with_place(figures, &leak.place)
}

fn with_site(mut row: Value, place: &Place) -> Value {
    row["operator"] = json!(place.operator);
    row["module"] = json!(place.module);
    row["phase"] = json!(place.phase.map(Phase::name));
    row["site"] = place.site.as_ref().map_or(Value::Null, frame);
    row["source"] = json!(place.site.as_ref().and_then(|site| site.source.as_ref()));
    row
}

fn with_place(row: Value, place: &Place) -> Value {
    let mut row = with_site(row, place);
    row["stack"] = place.stack.iter().map(frame).collect();
    row["stack_is_whole"] = json!(!place.outer_frames_left_out);
    row
}

fn frame(frame: &Frame) -> Value {
    let mut fields = json!({"file": frame.file, "line": frame.line, "function": frame.function});
    if let Some((library, offset)) = &frame.native {
        fields["line"] = json!(Some(frame.line).filter(|line| *line > 0));
        (fields["library"], fields["offset"]) = (json!(library), json!(offset));
    }
    fields
}
