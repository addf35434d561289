//! Records the events that are neither allocations nor releases.

use memshim_trace::context::ContextId;
use memshim_trace::coverage::{BlindSpot, TorchCheck};
use memshim_trace::event::{Event, Note};
use memshim_trace::gpu;
use memshim_trace::pool::PoolKind;

use super::fast_path;
use crate::contexts::Locator;
use crate::run::{self, Process};

/// Calls `write` with this thread's locator, and begins the recording first if that is due. If
/// `write` returns false, an event of the pool `kind` is counted as lost.
#[inline(always)]
pub fn with_locator(kind: Option<PoolKind>, write: impl FnOnce(&mut Locator<'_>) -> bool) {
    if let Some(process) = Process::current().or_else(|| run::begin(kind)) {
        process.write(kind, write);
    }
}

/// Records an event that needs no context. `kind` is the pool whose figures are wrong if it is
/// lost.
#[inline(always)]
pub fn event(kind: Option<PoolKind>, event: Event<'_>) {
    with_locator(
        kind,
        #[inline(always)]
        |locator| locator.writer.write(event),
    );
}

/// Records that an operator has returned.
#[inline]
pub fn returned(context: ContextId) {
    if !fast_path::in_operator(Event::Return(context)) {
        event(None, Event::Return(context));
    }
}

/// Records the note that `make` builds from the thread's current context.
pub fn note(make: impl FnOnce(ContextId) -> Note) {
    with_locator(None, |locator| {
        let note = make(locator.current());
        locator.writer.write(Event::Note(note))
    });
}

/// Records the result of one check of our knowledge of torch, and returns it.
pub fn self_test(check: TorchCheck, has_passed: bool) -> bool {
    event(None, Event::Note(Note::SelfTest(check, has_passed)));
    has_passed
}

/// Records, once for each process, that something cannot be seen.
pub fn blind(spot: BlindSpot) {
    if let Some(process) = Process::current() {
        process.blind(spot);
    }
}

/// Records a blind spot of this process and of those that it forks. Recording need not have begun.
pub fn blind_for_good(spot: BlindSpot) {
    run::inherit_blind_spot(spot);
    blind(spot);
}

pub fn identify_gpu(device: u8, uuid: [u8; 16], name: &[u8]) {
    with_locator(None, |locator| {
        let identity = locator.name(name).map(|name| gpu::Identity { device, uuid, name });
        identity.is_some_and(|identity| locator.writer.write(Event::Note(Note::Gpu(identity))))
    });
}
