//! Where the program is: the context of an allocation.
//!
//! Walking the Python stack at every malloc would cost a fifth of a small job's time. But most
//! allocations happen inside a torch operator, while the frame that called it stands still. So the
//! stack is walked as an operator begins, and its allocations reuse the answer.

mod cache;
pub mod native;
pub mod python;
pub mod steps;
pub mod table;
pub mod torch;
pub mod traits;

use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;
use std::time::{Duration, Instant};

pub use cache::Cache;
use memshim_trace::context::{ContextId, Label, NameId};
use memshim_trace::event::Event;
use python::{Frame, Python};
pub use table::Table;
use torch::operator::Open;

use crate::recording::Pen;

/// The context of the calling thread. It is the root where none could be recorded.
#[inline(always)]
pub fn current(pen: &mut Pen<'_>) -> ContextId {
    if Python::get().is_none() && pen.thread.operators.is_empty() {
        return ContextId::ROOT;
    }
    walking(pen, None, |pen, top| {
        let operator = pen.thread.operators.called_from(top);
        operator.and_then(Open::context).or_else(|| {
            cache::with(pen, |cache, pen| {
                let stack = cache.stack(pen, top)?;
                let Some(operator) = operator else { return Some(stack) };
                let context = cache.named(pen, stack, Label::Operator, operator.name())?;
                operator.set_context(context);
                Some(context)
            })
        })
    })
}

/// The context of the operator that `top` has just called.
#[inline]
fn of_operator(pen: &mut Pen<'_>, top: Option<Frame>, name: &[u8]) -> ContextId {
    walking(pen, top, |pen, top| {
        cache::with(pen, |cache, pen| {
            let stack = cache.stack(pen, top)?;
            cache.named(pen, stack, Label::Operator, name)
        })
    })
}

/// The context of a block of `size` bytes that the thread has just been given.
#[inline(always)]
pub fn of_block(pen: &mut Pen<'_>, size: usize) -> ContextId {
    let context = current(pen);
    let context = native::extend(pen, context, size);
    if pen.thread.backing.is_set() { backing(pen, context) } else { context }
}

#[inline(never)]
fn backing(pen: &mut Pen<'_>, context: ContextId) -> ContextId {
    let label =
        if pen.thread.cuda.is_for_private_pool() { Label::PrivatePool } else { Label::Backing };
    cache::with(pen, |cache, pen| cache.child(pen, context, label)).unwrap_or_default()
}

/// The context of a node of autograd's graph, which `forward` made unless that is the root.
fn of_node(pen: &mut Pen<'_>, forward: ContextId, name: &[u8]) -> ContextId {
    walking(pen, None, |pen, top| {
        cache::with(pen, |cache, pen| {
            let parent = if forward == ContextId::ROOT { cache.stack(pen, top)? } else { forward };
            cache.named(pen, parent, Label::Backward, name)
        })
    })
}

fn of_mark(pen: &mut Pen<'_>, name: &[u8]) -> Option<ContextId> {
    cache::with(pen, |cache, pen| cache.mark(pen, name))
}

/// Lends `find` the thread's innermost Python frame, which the caller may have `seen` a moment ago.
#[inline(always)]
fn walking(
    pen: &mut Pen<'_>,
    seen: Option<Frame>,
    find: impl FnOnce(&mut Pen<'_>, Option<Frame>) -> Option<ContextId>,
) -> ContextId {
    pen.walking.store(true, Relaxed);
    compiler_fence(SeqCst);
    let top = Python::get().and_then(|python| match seen {
        Some(_) if !python.is_finalizing() => seen,
        _ => python.top_frame(),
    });
    let context = find(pen, top);
    pen.walking.store(false, Release);
    context.unwrap_or(ContextId::ROOT)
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
    python::collector::forget();
    pen.process.is_quick.store(false, SeqCst);
    let began = Instant::now();
    loop {
        _ = rustix::thread::nanosleep(&rustix::thread::Timespec { tv_sec: 0, tv_nsec: 50_000 });
        if !pen.process.seats.anyone_walking() || began.elapsed() > Duration::from_secs(2) {
            break;
        }
    }
    steps::script_ends(pen);
    if !pen.write(Event::ScriptEnd) {
        pen.process.file.count_lost(None);
    }
    // Set even if the event was lost, or every free of the teardown would sleep here.
    pen.process.script_ended.store(true, Relaxed);
}
