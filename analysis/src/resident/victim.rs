//! Which of a trace's kills is the one to explain, and what was growing before it?

use memshim_trace::model::Trace;

use super::ending::Ending;
use super::kill::{Growing, Kill};
use crate::growth::leaks;
use crate::programs::end_ns;
use crate::sites::{Sites, Symbols};

/// The largest process that was killed for memory, or else the root if it was killed at all.
pub fn of(trace: &Trace, symbols: &Symbols) -> Option<Kill> {
    let kills = trace.programs.iter().filter_map(|program| match Ending::of(trace, program)? {
        Ending::Killed(signal) => Some(Kill::examine(trace, program, signal)),
        _ => None,
    });
    let root = trace.programs.first()?.identity.pid;
    let kills = kills.filter(|kill| kill.pid == root || kill.is_likely_for_memory());
    // The kernel picks the largest, and the others are often killed by their parent afterwards.
    let kill = kills.max_by_key(|kill| {
        let bytes = kill.last_sample.map(|sample| sample.anonymous_bytes);
        (kill.is_for_memory() == Some(true), kill.is_likely_for_memory(), bytes)
    })?;

    let since_ns = kill.at_ns - (kill.at_ns / 4).min(600_000_000_000);
    let then_alive = trace.programs.iter().filter(|program| end_ns(program) > since_ns);
    let growing = then_alive.filter_map(|program| {
        let sites = Sites::of(program, symbols);
        let (pool, context, bytes) = leaks::most_gained(&sites, since_ns..kill.at_ns)?;
        Some(Growing {
            pid: program.identity.pid,
            pool,
            place: sites.place_of_sample(context),
            bytes,
            since_ns,
        })
    });
    Some(Kill { growing: growing.max_by_key(|growing| growing.bytes), ..kill })
}
