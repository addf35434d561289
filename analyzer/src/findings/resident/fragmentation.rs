//! Does the heap grow although what is in it does not?
//!
//! glibc gives back only the top of its heap. A small block that lands in the hole of a large one
//! keeps the next large one from fitting there, and so the heap gets more and more holes.

use memshim_trace::model::Program;
use memshim_trace::resident::Heap;

use crate::findings::Leak;
use crate::findings::leaks::steady;

const LEAST_BYTES: u64 = 32 << 20;

#[derive(Clone)]
pub struct Fragmentation {
    pub pid: u32,
    /// What the free part of the heap gained, and what the part in use did meanwhile.
    pub bytes: u64,
    pub used_bytes: u64,
    pub bytes_per_second: f64,
    pub bytes_per_step: Option<f64>,
    /// The small blocks that are kept, if a line keeps more and more of them.
    pub pins: Option<Leak>,
}

pub fn of(program: &Program) -> Option<Fragmentation> {
    let end_ns = program.script_end_ns.unwrap_or(u64::MAX);
    let heaps: Vec<_> = program.heaps.iter().filter(|(at_ns, _)| *at_ns <= end_ns).collect();
    // The test is for a series that begins with the growth, and not with the imports' small change.
    let most = heaps.iter().map(|(_, heap)| heap.free_bytes).max()?;
    let heaps =
        &heaps[heaps.iter().rposition(|(_, heap)| heap.free_bytes == most).and_then(|top| {
            heaps[..top].iter().rposition(|(_, heap)| heap.free_bytes < most / 10)
        })?..];
    let order: Vec<_> = (0..heaps.len()).map(|index| index as f64).collect();
    let seconds: Vec<_> = heaps.iter().map(|(at_ns, _)| *at_ns as f64 / 1e9).collect();
    let free: Vec<_> = heaps.iter().map(|(_, heap)| heap.free_bytes).collect();
    let growth =
        [seconds, order].iter().find_map(|progress| steady::growth(progress, &free, true))?;

    let (&(from_ns, first), &(to_ns, last)) = (heaps[growth.start], heaps[growth.end]);
    // By the last reading the job may have let go of a leak, and that is no hole.
    let span = &heaps[growth.start..=growth.end];
    let most_used =
        |heaps: &[&(u64, Heap)]| heaps.iter().map(|(_, heap)| heap.used_bytes).max().unwrap_or(0);
    let used_bytes = most_used(span) - most_used(&span[..span.len().div_ceil(5)]);
    let bytes = last
        .free_bytes
        .saturating_sub(first.free_bytes)
        .saturating_sub(most_used(span) - last.used_bytes);
    let before = program
        .samples
        .iter()
        .rfind(|sample| sample.at_ns <= from_ns)
        .map_or(0, |sample| sample.anonymous_bytes);
    let after = program
        .samples
        .iter()
        .filter(|sample| sample.at_ns > from_ns)
        .map(|sample| sample.anonymous_bytes)
        .max()?;
    let is_real = bytes >= LEAST_BYTES
        && used_bytes <= bytes / 4
        && after.saturating_sub(before) >= bytes / 4;

    let within = program
        .history
        .points()
        .iter()
        .filter(|point| (from_ns.saturating_add(1)..=to_ns).contains(&point.end_ns));
    let steps = program
        .ticks
        .best()
        .map(|signal| within.map(|point| point.ticks(signal) as f64).sum::<f64>());
    is_real.then(|| Fragmentation {
        pid: program.identity.pid,
        bytes,
        used_bytes,
        bytes_per_second: bytes as f64 / (to_ns.saturating_sub(from_ns).max(1) as f64 / 1e9),
        bytes_per_step: steps.filter(|steps| *steps > 0.0).map(|steps| bytes as f64 / steps),
        pins: None,
    })
}
