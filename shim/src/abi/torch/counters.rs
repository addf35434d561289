//! The counters by which torch numbers the nodes of autograd's graph, and the threads that make
//! them.

use std::sync::OnceLock;

use super::names::real;

type Counter = unsafe extern "C" fn() -> u64;

pub struct Counters {
    next_node: Counter,
    thread_number: Counter,
}

static COUNTERS: OnceLock<Counters> = OnceLock::new();

impl Counters {
    pub fn look_up() -> Option<()> {
        let (node, thread) = (real!(next_node)?, real!(thread_number)?);
        // SAFETY: the mangled names fix the signatures.
        COUNTERS
            .set(unsafe { Self { next_node: node.function(), thread_number: thread.function() } })
            .ok()
    }

    #[inline(always)]
    pub fn get() -> Option<&'static Self> {
        COUNTERS.get()
    }

    /// The number that the calling thread's next node will get.
    #[inline(always)]
    pub fn next_node(&self) -> u64 {
        // SAFETY: the function only reads a counter.
        unsafe { (self.next_node)() }
    }

    /// torch's number for the calling thread.
    #[inline(always)]
    pub fn thread_number(&self) -> u64 {
        // SAFETY: the function only reads a counter, or takes its first value.
        unsafe { (self.thread_number)() }
    }
}
