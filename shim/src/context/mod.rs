//! Where the program is: the context of an allocation.
//!
//! Walking the Python stack at every malloc would cost a fifth of a small job's time. But most
//! allocations happen inside a torch operator, while the frame that called it stands still. So the
//! stack is walked at an operator's first allocation, and the others reuse the answer.

mod backward;
mod cache;
mod landmarks;
mod layout;
pub mod operator;
mod passes;
pub mod python;
mod table;

use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;
use std::time::{Duration, Instant};

pub use cache::Cache;
use memshim_trace::context::{ContextId, NameId};
use memshim_trace::event::Event;
use python::{Frame, Python};
pub use table::Table;

use crate::recording::Pen;

/// The context of the calling thread. It is the root where none could be recorded.
#[inline(always)]
pub fn current(pen: &mut Pen<'_>) -> ContextId {
    let python = Python::get();
    if python.is_none() && pen.thread.operators.is_empty() && !pen.thread.backing.is_set() {
        return ContextId::ROOT;
    }
    pen.walking.store(true, Relaxed);
    compiler_fence(SeqCst);
    let context = find(pen, python.and_then(Python::top_frame));
    pen.walking.store(false, Release);
    context.unwrap_or(ContextId::ROOT)
}

#[inline]
fn find(pen: &mut Pen<'_>, top: Option<Frame>) -> Option<ContextId> {
    let operator = pen.thread.operators.called_from(top);
    let context = match operator.and_then(operator::Open::context) {
        Some(context) => context,
        None => cache::with(pen, |cache, pen| {
            let stack = cache.stack(pen, top)?;
            let Some(operator) = operator else { return Some(stack) };
            let context = cache.operator(pen, stack, operator.name())?;
            operator.set_context(context);
            cache.passes.notice_operator(pen, top, context);
            Some(context)
        })?,
    };
    if pen.thread.backing.is_set() {
        return cache::with(pen, |cache, pen| cache.backing(pen, context));
    }
    Some(context)
}

pub fn name(pen: &mut Pen<'_>, text: &[u8]) -> Option<NameId> {
    table::with(pen, |table, pen| table.name(pen, text))
}

/// Marks the end of the script, at the first event after the interpreter has begun to finalize.
///
/// That comes after the `atexit` functions and before anything is torn down. It needs nothing
/// registered with Python, and works in static builds, where `Py_FinalizeEx` cannot be hooked.
#[inline(always)]
pub fn notice_script_end(pen: &mut Pen<'_>) {
    if Python::get().is_some_and(Python::is_finalizing) && !pen.process.script_ended.load(Relaxed) {
        end_script(pen);
    }
}

#[cold]
#[inline(never)]
fn end_script(pen: &mut Pen<'_>) {
    // The event behind this call may free the frames of a daemon thread that began to walk them
    // just before. No new walk can begin, so wait for those. The first sleep lets their flags
    // reach us, which spares every walk a fence.
    let began = Instant::now();
    loop {
        _ = rustix::thread::nanosleep(&rustix::thread::Timespec { tv_sec: 0, tv_nsec: 50_000 });
        if !pen.process.seats.anyone_walking() || began.elapsed() > Duration::from_secs(2) {
            break;
        }
    }
    if pen.write(Event::ScriptEnd) {
        pen.process.script_ended.store(true, Relaxed);
    }
}
