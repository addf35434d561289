//! Small questions about a trace's programs that many analyses share.

use std::collections::HashMap;

use memshim_trace::model::{Program, Trace};
use memshim_trace::pool::Pool;
use memshim_trace::steps::StepSource;

/// Bytes that are not UTF-8 become `\xNN`.
pub fn text_of(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.push_str(&chunk.invalid().escape_ascii().to_string());
    }
    text
}

/// A key by which the better sources of steps sort first. All loops are equally good.
pub fn source_order(source: StepSource) -> StepSource {
    if matches!(source, StepSource::Loop(_)) {
        StepSource::Loop(Default::default())
    } else {
        source
    }
}

pub fn best_steps(all: impl Iterator<Item = (StepSource, u64)>) -> Option<(StepSource, u64)> {
    all.min_by_key(|(source, steps)| (source_order(*source), std::cmp::Reverse(*steps)))
}

/// The programs of each process: more than one where it called exec.
pub fn processes_of(trace: &Trace) -> Vec<Vec<&Program>> {
    let (mut processes, mut places) = (Vec::<Vec<_>>::new(), HashMap::new());
    for program in &trace.programs {
        let place = *places
            .entry((program.identity.pid, program.identity.start_ticks))
            .or_insert(processes.len());
        processes.resize_with(processes.len().max(place + 1), Vec::new);
        processes[place].push(program);
    }
    processes
}

pub fn command_of(program: &Program) -> Vec<String> {
    program.identity.arguments.iter().map(|argument| text_of(argument)).collect()
}

/// What `pool` held at the end of the last point up to `at_ns`.
pub fn live_bytes_at(program: &Program, pool: Pool, at_ns: u64) -> u64 {
    let points = program.history.points().iter().rev().skip_while(|point| point.end_ns > at_ns);
    points
        .flat_map(|point| &point.pools)
        .find(|change| change.pool == pool)
        .map_or(0, |change| change.live.bytes)
}

/// When the program ended or, if that is not known, the time of its last event or sample.
pub fn end_ns(program: &Program) -> u64 {
    let last_sample_ns = program.samples.last().map_or(0, |sample| sample.at_ns);
    program
        .ending
        .and_then(|ending| ending.at_ns)
        .unwrap_or(program.last_event_ns.max(last_sample_ns))
}
