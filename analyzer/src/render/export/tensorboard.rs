//! TensorBoard's event file: each pool's peak and level, by step or, without steps, by second.

use prost::Message;

use memshim_analysis::Summary;
use memshim_analysis::accuracy::signed;
use memshim_analysis::pools::PoolSummary;
use memshim_analysis::pools::Span;
use memshim_analysis::words;
use memshim_analysis::words::units::seconds;

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Values>,
}

#[derive(Message)]
struct Values {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Value>,
}

#[derive(Message)]
struct Value {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    number: Option<f32>,
}

/// Appends `event` as a TFRecord: its length and then its bytes, each followed by a checksum.
fn put(file: &mut Vec<u8>, event: &Event) {
    let event = event.encode_to_vec();
    for part in [&(event.len() as u64).to_le_bytes()[..], &event] {
        file.extend(part);
        file.extend(crc32c::crc32c(part).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes());
    }
}

/// The last span of each step or second, with the highest level since the one before.
fn points(pool: &PoolSummary, by_step: bool) -> Vec<(u64, Span)> {
    let (mut points, mut high_bytes) = (Vec::<(u64, Span)>::new(), 0);
    for span in &pool.timeline {
        let x = if by_step { span.steps } else { span.end_ns.div_ceil(1_000_000_000) };
        let same = points.pop_if(|(last, _)| !by_step && *last == x);
        high_bytes =
            span.high_bytes.max(high_bytes).max(same.map_or(0, |(_, span)| span.high_bytes));
        if !by_step || x > points.last().map_or(0, |(last, _)| *last) {
            points.push((x, Span { high_bytes: std::mem::take(&mut high_bytes), ..*span }));
        }
    }
    points
}

pub fn write(summary: &Summary, started_unix_s: u64) -> Vec<u8> {
    let (mut file, start) = (Vec::new(), started_unix_s as f64);
    put(
        &mut file,
        &Event { wall_time: start, file_version: Some("brain.Event:2".into()), ..Event::default() },
    );
    let main = summary.main_process().map(|main| main.pid);
    for process in
        summary.processes.iter().filter(|process| Some(process.pid) == main || !process.is_minor())
    {
        let group = if Some(process.pid) == main {
            "memory".into()
        } else {
            format!("memory of pid {}", process.pid)
        };
        let unit = if process.steps.is_some() { "MiB" } else { "MiB, by second" };
        for pool in &process.pools {
            for (x, span) in points(pool, process.steps.is_some()) {
                let values =
                    [("peak", span.high_bytes), ("live", span.end_bytes)].map(|(name, bytes)| {
                        Value {
                            tag: format!(
                                "{group}/{}{} {name} ({unit})",
                                pool.pool,
                                words::if_estimated(pool.estimated)
                            ),
                            number: Some(bytes as f32 / (1 << 20) as f32),
                        }
                    });
                let (wall_time, summary) =
                    (start + seconds(span.end_ns), Some(Values { values: values.into() }));
                put(&mut file, &Event { wall_time, step: signed(x), file_version: None, summary });
            }
        }
    }
    file
}
