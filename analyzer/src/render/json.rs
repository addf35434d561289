//! The summary as JSON. docs/reference.md lists the fields; they are only ever added to.

use memshim_trace::model::State;
use memshim_trace::record::How;
use serde_json::{Value, json};

use super::units::seconds;
use super::words;
use crate::findings::{Contents, Frame, Leak, Place, PoolSummary, Process, Summary};

const SCHEMA: u32 = 1;

pub fn summary(summary: &Summary, top: usize) -> String {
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
        let row = |(pid, pool, row): (u32, &PoolSummary, &crate::findings::Row)| {
            let figures = json!({
                "pid": pid,
                "pool": pool.pool.kind.name(),
                "device": pool.pool.device,
                "bytes": row.amount.bytes,
                "blocks": row.amount.blocks,
            });
            with_place(figures, &row.place)
        };
        rows.into_iter().map(row).collect()
    };
    let (state, ends_at_byte) = match summary.state {
        State::Finished(_) => ("complete", None),
        State::Recording => ("recording", None),
        State::Unsealed => ("unsealed", None),
        State::Cut { at_byte } => ("cut", Some(at_byte)),
        State::Damaged { at_byte } => ("damaged", Some(at_byte)),
    };
    let document = json!({
        "schema": SCHEMA,
        "state": state,
        "ends_at_byte": ends_at_byte,
        "seconds": seconds(summary.last_event_ns),
        "lost_events": summary.lost_events,
        "warnings": words::warnings(summary),
        "steps": summary.steps,
        "processes": summary.processes.iter().map(process).collect::<Vec<_>>(),
        "pools": pools().map(|(pid, summary)| pool(pid, summary)).collect::<Vec<_>>(),
        "peak": rows(|pool| &pool.peak),
        "live": rows(|pool| &pool.live),
        "leaks": summary.leaks.iter().take(top).map(leak).collect::<Vec<_>>(),
        "diagnoses": [],
    });
    format!("{document:#}\n")
}

fn process(process: &Process) -> Value {
    let (ended, exit_code) = match process.ending {
        Some(How::Exit(code)) => (Some("exited"), Some(code)),
        Some(How::Vanished) => (Some("killed"), None),
        Some(How::Exec) | None => (None, None),
    };
    json!({
        "pid": process.pid,
        "parent": process.parent,
        "command": process.command.join(" "),
        "peak_rss_bytes": process.peak_rss_bytes,
        "ended": ended,
        "exit_code": exit_code,
    })
}

fn pool(pid: u32, pool: &PoolSummary) -> Value {
    json!({
        "pid": pid,
        "pool": pool.pool.kind.name(),
        "device": pool.pool.device,
        "estimated": pool.estimated,
        "allocations": pool.allocated.blocks,
        "allocated_bytes": pool.allocated.bytes,
        "peak_bytes": pool.peak_bytes,
        "peak_seconds": seconds(pool.peak_ns),
        "peak_step": pool.peak_step,
        "live_bytes": pool.live.total.bytes,
        "live_blocks": pool.live.total.blocks,
    })
}

fn leak(leak: &Leak) -> Value {
    let figures = json!({
        "pid": leak.pid,
        "pool": leak.pool.kind.name(),
        "device": leak.pool.device,
        "estimated": leak.estimated,
        "bytes": leak.amount.bytes,
        "blocks": leak.amount.blocks,
        "tensors": leak.tensors,
        "bytes_per_step": leak.per_step.map(|rate| rate.bytes.round() as u64),
        "tensors_per_step": leak.per_step.map(|rate| rate.tensors),
        "bytes_per_second": leak.bytes_per_second.round() as u64,
        "holder": null,
    });
    with_place(figures, &leak.place)
}

fn with_place(mut row: Value, place: &Place) -> Value {
    row["operator"] = json!(place.operator);
    row["site"] = place.site.as_ref().map_or(Value::Null, frame);
    row["source"] = json!(place.site.as_ref().and_then(|site| site.source.as_ref()));
    row["stack"] = place.stack.iter().map(frame).collect();
    row["stack_is_whole"] = json!(!place.outer_frames_left_out);
    row
}

fn frame(frame: &Frame) -> Value {
    json!({"file": frame.file, "line": frame.line, "function": frame.function})
}
