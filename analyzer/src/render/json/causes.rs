//! Holders, kills, processes, and the causes that look like leaks.

use serde_json::{Value, json};

use super::with_place;
use crate::findings::resident::books::Books;
use crate::findings::resident::copies::Source;
use crate::findings::resident::kill::Kill;
use crate::findings::resident::limits::Outlook;
use crate::findings::resident::tree::{Member, Total};
use crate::findings::{Holder, Place, Recurring, Summary};
use crate::render::units::seconds;
use crate::render::{cause_words, words};

fn whole(bytes: f64) -> u64 {
    bytes.round() as u64
}

pub fn holder(holder: Option<&Holder>) -> Value {
    json!(holder.map(|holder| json!({"path": holder.path, "kind": cause_words::kind(holder), "function": holder.function})))
}

pub fn outlook(outlook: Option<&Outlook>) -> Value {
    json!(outlook.map(|Outlook { room, seconds, step }| {
        json!({"limit": cause_words::limit_name(room.limit), "limit_bytes": room.limit_bytes, "seconds": seconds, "step": step})
    }))
}

fn diagnosis(
    (kind, pid, bytes): (&str, u32, Option<u64>),
    advice: &str,
    place: Option<&Place>,
    more: Value,
) -> Value {
    let mut fields =
        json!({"kind": kind, "pid": pid, "device": null, "bytes": bytes, "advice": advice});
    more.as_object().into_iter().flatten().for_each(|(name, value)| fields[name] = value.clone());
    with_place(fields, place.unwrap_or(&Place::default()))
}

pub fn diagnoses(summary: &Summary) -> impl Iterator<Item = Value> {
    let kill = summary.kill.iter().filter(|kill| kill.is_likely_for_memory()).map(|kill| {
        let head = ("out-of-memory", kill.pid, kill.last_sample.map(|sample| sample.rss_bytes));
        let more = json!({"cause": "killed", "evidence": cause_words::kill(kill), "fatal": true, "seconds": seconds(kill.at_ns)});
        diagnosis(head, cause_words::KILL_ADVICE, kill.growing.as_ref().map(|growing| &growing.place), more)
    });
    let copies = summary.copies.iter().map(|worker| {
        let line = match &worker.source {
            Some(Source::Line(place, bytes)) => Some((&**place, bytes)),
            _ => None,
        };
        let (place, site_bytes) = line.unzip();
        let advice = cause_words::copies_advice(worker.source.as_ref());
        diagnosis(
            ("copy-on-write", worker.pid, Some(worker.bytes)),
            advice,
            place,
            json!({"parent": worker.parent, "site_bytes": site_bytes}),
        )
    });
    let holes = summary.fragmentation.iter().map(|found| {
        let pins = found.pins.as_ref();
        let more = json!({
            "bytes_per_step": found.bytes_per_step.map(whole),
            "bytes_per_second": whole(found.bytes_per_second),
            "site_bytes_per_step": pins.and_then(|pins| pins.per_step).map(|rate| whole(rate.bytes)),
            "holder": holder(pins.and_then(|pins| pins.holder.as_ref())),
        });
        diagnosis(("heap-fragmentation", found.pid, Some(found.bytes)), cause_words::FRAGMENTATION_ADVICE, pins.map(|pins| &pins.place), more)
    });
    let cycles = summary.cycles.iter().map(|cycle| {
        let more = json!({
            "pool": cycle.pool.kind.name(),
            "device": cycle.pool.device,
            "collections": cycle.collections,
            "bytes_per_step": cycle.bytes_per_step.map(whole),
            "bytes_per_second": whole(cycle.bytes_per_second),
            "holder": holder(cycle.holder.as_ref()),
        });
        diagnosis(
            ("reference-cycle", cycle.pid, Some(cycle.most.bytes)),
            cause_words::CYCLE_ADVICE,
            Some(&cycle.place),
            more,
        )
    });
    kill.chain(copies).chain(holes).chain(cycles)
}

pub fn recurring(found: &Recurring) -> Value {
    let (steps, time) = (found.counts_steps, !found.counts_steps);
    let figures = json!({
        "pid": found.pid,
        "pool": found.pool.kind.name(),
        "device": found.pool.device,
        "bytes": found.bytes,
        "times": found.times,
        "bytes_per_step": steps.then(|| whole(found.slope)),
        "period_steps": steps.then_some(found.period),
        "bytes_per_second": time.then(|| whole(found.slope)),
        "period_seconds": time.then_some(found.period),
        "holder": holder(found.holder.as_ref()),
    });
    with_place(figures, &found.place)
}

pub fn kill(kill: &Kill) -> Value {
    let growing = kill.growing.as_ref().map(|growing| {
        with_place(
            json!({"pid": growing.pid, "pool": growing.pool.kind.name(), "bytes": growing.bytes}),
            &growing.place,
        )
    });
    json!({
        "pid": kill.pid,
        "seconds": seconds(kill.at_ns),
        "signal": kill.signal.map(words::signal),
        "out_of_memory": kill.is_for_memory(),
        "rss_bytes": kill.last_sample.map(|sample| sample.rss_bytes),
        "limit": kill.room.map(|room| cause_words::limit_name(room.limit)),
        "limit_bytes": kill.room.map(|room| room.limit_bytes),
        "free_bytes": kill.room.map(|room| room.free_bytes),
        "growing": growing,
    })
}

pub fn books(books: &Books) -> Value {
    // Scripts add up the other five parts, so ours has to lie within one of them.
    let unexplained_bytes =
        books.unexplained_bytes.saturating_add_unsigned(books.memshim_bytes.unwrap_or(0));
    json!({
        "seconds": seconds(books.at_ns),
        "rss_bytes": books.rss_bytes,
        "file_bytes": books.file_bytes,
        "heap_bytes": books.heap_bytes,
        "heap_free_bytes": books.heap_free_bytes,
        "python_bytes": books.python_bytes,
        "memshim_bytes": books.memshim_bytes,
        "unexplained_bytes": unexplained_bytes,
    })
}

pub fn member(member: &Member) -> Value {
    let shares = member.highest.and_then(|sample| sample.shares);
    json!({
        "pid": member.pid,
        "parent": member.parent,
        "name": member.name,
        "command": member.command.join(" "),
        "seconds": member.highest.map(|sample| seconds(sample.at_ns)),
        "rss_bytes": member.highest.map(|sample| sample.rss_bytes),
        "pss_bytes": shares.map(|shares| shares.pss_bytes),
        "private_bytes": shares.map(|shares| shares.private_bytes),
    })
}

pub fn total(total: Total) -> Value {
    json!({"seconds": seconds(total.at_ns), "pss_bytes": total.pss_bytes, "rss_bytes": total.rss_bytes})
}
