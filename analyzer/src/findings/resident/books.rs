//! What is resident memory made of, at its highest sample?

use memshim_trace::model::Program;
use memshim_trace::pool::Pool;

use crate::findings::signed;

/// The parts add up to `rss_bytes`. They were measured at slightly different moments.
#[derive(Clone, Copy)]
pub struct Books {
    pub at_ns: u64,
    pub rss_bytes: u64,
    /// Libraries, mapped files and shared memory.
    pub file_bytes: u64,
    /// With the allocator's overhead, if it said. For a fork child, also what it inherited.
    pub heap_bytes: u64,
    pub heap_free_bytes: Option<u64>,
    pub python_bytes: u64,
    /// Other mappings and stacks. Below zero where memory was allocated and never touched.
    pub unexplained_bytes: i64,
}

pub fn of(program: &Program) -> Option<Books> {
    let sample = program.samples.iter().rev().max_by_key(|sample| sample.rss_bytes)?;
    let heap = program
        .heaps
        .iter()
        .min_by_key(|(at_ns, _)| at_ns.abs_diff(sample.at_ns))
        .map(|(_, heap)| heap);
    let [requested_bytes, python_bytes] =
        [Pool::HEAP, Pool::PYTHON].map(|pool| super::live_bytes_at(program, pool, sample.at_ns));
    let (heap_bytes, heap_free_bytes) =
        (heap.map_or(requested_bytes, |heap| heap.used_bytes), heap.map(|heap| heap.free_bytes));
    let explained =
        heap_bytes.saturating_add(heap_free_bytes.unwrap_or(0)).saturating_add(python_bytes);
    let anonymous_bytes = sample.anonymous_bytes.min(sample.rss_bytes);
    Some(Books {
        at_ns: sample.at_ns,
        rss_bytes: sample.rss_bytes,
        file_bytes: sample.rss_bytes - anonymous_bytes,
        heap_bytes,
        heap_free_bytes,
        python_bytes,
        unexplained_bytes: signed(anonymous_bytes) - signed(explained),
    })
}
