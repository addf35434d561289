//! The questions that the kernel's figures answer: about memory that no allocation explains.

pub mod books;
pub mod copies;
pub mod fragmentation;
pub mod kill;
pub mod limits;
pub mod tree;

use memshim_trace::model::Program;
use memshim_trace::pool::Pool;

/// What `pool` held at the end of the last point up to `at_ns`.
fn live_bytes_at(program: &Program, pool: Pool, at_ns: u64) -> u64 {
    let points = program.history.points().iter().rev().skip_while(|point| point.end_ns > at_ns);
    points
        .flat_map(|point| &point.pools)
        .find(|change| change.pool == pool)
        .map_or(0, |change| change.live.bytes)
}

/// When the program ended, or else when it last showed life.
fn end_ns(program: &Program) -> u64 {
    let last_sample_ns = program.samples.last().map_or(0, |sample| sample.at_ns);
    program
        .ending
        .and_then(|ending| ending.at_ns)
        .unwrap_or(program.last_event_ns.max(last_sample_ns))
}
