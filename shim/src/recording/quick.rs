//! The short way into the ring, for the events that come by the million.
//!
//! Each function gives up, and returns false, at anything out of the ordinary: a thread without a
//! seat, a full chunk, a stack that has moved. The caller then takes the pen, which copes with all.

use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, compiler_fence};

use memshim_trace::context::ContextId;
use memshim_trace::event::Event;
use memshim_trace::pool::{Pool, PoolKind};

use super::seats::Desk;
use super::stamps::Timing;
use super::{LARGE, Process, SMALL_BYTES};
use crate::context::python::{Python, collector};
use crate::thread::Thread;

/// Writes the event that `find` gives. It may read Python's frames.
#[inline(always)]
fn write(
    find: impl FnOnce(&Thread, &Process, &Desk) -> Option<(Event<'static>, Timing)>,
    walks: bool,
) -> bool {
    let thread = Thread::current();
    let Some(process) = Process::current().filter(|_| !thread.busy.is_set()) else { return false };
    let _busy = thread.busy.raise();
    let Some(mut seat) = process.seats.enter_own(thread) else { return false };
    let (desk, walking): (_, &AtomicBool) = seat.parts();
    if walks {
        walking.store(true, Relaxed);
        compiler_fence(SeqCst);
    }
    let found = if process.is_quick.load(Relaxed) { find(thread, process, desk) } else { None };
    if walks {
        walking.store(false, Release);
    }
    found.is_some_and(
        #[inline(always)]
        |(event, timing)| {
            let stamp = match event {
                _ if !thread.stamps.may_count_on(&process.alone, timing) => {
                    thread.stamps.quick(&process.clock, &process.alone)
                }
                Event::Allocate { .. } | Event::Release { .. } => {
                    return desk.lane.write_next(event);
                }
                _ => Some(thread.stamps.count_on()),
            };
            stamp.is_some_and(
                #[inline(always)]
                |stamp| desk.lane.write(stamp, event),
            )
        },
    )
}

#[inline(always)]
fn block(address: usize, size: usize, context: ContextId) -> Event<'static> {
    Event::Allocate { pool: Pool::HEAP, address: address as u64, size: size as u64, context }
}

#[inline(always)]
pub fn allocated_in_operator(address: usize, size: usize) -> bool {
    write(
        #[inline(always)]
        |thread, _, desk| {
            (size < SMALL_BYTES).then_some(())?;
            // SAFETY: the teardown ends the quick way, and waits for those who are walking.
            let mut context = unsafe { thread.operators.undisturbed() }?;
            if thread.backing.is_set() {
                context = desk.cache.as_ref()?.known_backing(context)?;
            }
            Some((block(address, size, context), Timing::Any))
        },
        true,
    )
}

#[inline(always)]
pub fn allocated_outside(address: usize, size: usize) -> bool {
    write(
        #[inline(always)]
        |thread, process, desk| {
            (size < SMALL_BYTES && !thread.backing.is_set()).then_some(())?;
            let Some(python) = Python::get() else {
                return crate::context::native::passes_over(thread, size)
                    .then_some((block(address, size, ContextId::ROOT), Timing::Exact));
            };
            let context = desk.cache.as_ref()?.same_stack(python, thread.module.get())?;
            let is_plain =
                context != ContextId::ROOT && !crate::holders::needs_pending_call(process);
            is_plain.then_some((block(address, size, context), Timing::Close))
        },
        true,
    )
}

#[inline(always)]
pub fn released(address: usize, in_operator: bool) -> bool {
    write(
        #[inline(always)]
        |_, _, _| {
            is_plain_release(in_operator).then_some(())?;
            let event = Event::Release { kind: PoolKind::Heap, address: address as u64 };
            let timing = match in_operator {
                true => Timing::Any,
                false if LARGE.may_have(address) => Timing::Exact,
                false => Timing::Close,
            };
            Some((event, timing))
        },
        false,
    )
}

#[inline(always)]
pub fn tensor_released(event: Event<'static>, is_small: bool) -> bool {
    write(
        #[inline(always)]
        |thread, _, _| {
            let timing = if is_small { Timing::Close } else { Timing::Exact };
            is_plain_release(!thread.operators.is_empty()).then_some((event, timing))
        },
        false,
    )
}

/// Neither the collector's work, nor the first of the teardown.
#[inline(always)]
fn is_plain_release(in_operator: bool) -> bool {
    !collector::is_running() && (in_operator || !Python::get().is_some_and(Python::is_finalizing))
}

/// For the return of an operator.
#[inline(always)]
pub fn in_operator(event: Event<'static>) -> bool {
    write(
        #[inline(always)]
        |_, _, _| Some((event, Timing::Close)),
        false,
    )
}
