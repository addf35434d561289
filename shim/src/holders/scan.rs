//! Runs one holder scan: from the roots, then through cycles, then through autograd's graphs.

use std::time::{Duration, Instant};

use memshim_trace::event::{Event, Note};
use memshim_trace::holder::ScanScope;

use super::search::Search;
use super::{cycles, graphs};
use crate::abi::cpython::{Gil, collector};
use crate::contexts::pending_call;
use crate::record;
use crate::run::Process;
use crate::sys::errno;

pub fn install() {
    pending_call::install(scan_if_requested);
}

#[cold]
pub fn scan_if_requested(gil: Gil<'_>) -> Option<()> {
    // A finalizer can bring us here in the middle of a collection, when no scan may run.
    let recording = &Process::current().filter(|_| !collector::is_running())?.recording;
    let ((scope, limit_ns), began) = (recording.file.take_scan_request()?, Instant::now());
    let (_errno, is_far) = (errno::Keep::new(), scope == ScanScope::Far);
    // A quarter of the time is kept for recording what was found.
    let deadline = began + Duration::from_nanos(limit_ns / 4 * 3);
    gil.without_gc(|| {
        let mut search = Search::new(recording, gil, deadline)?;
        search.search_script_and_stacks();
        if is_far {
            search.search_libraries();
            cycles::find(&mut search);
        }
        graphs::follow(&mut search);
        search.paths.record()
    });
    let took_ns = began.elapsed().as_nanos() as u64;
    record::event(None, Event::Note(Note::HolderScanEnds { is_far, took_ns }));
    recording.publish_table_bytes();
    recording.control.wake_recorder();
    Some(())
}
