//! The signals of a step's end that have to be inferred. The reader chooses between all signals.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use memshim_trace::context::ContextId;
use memshim_trace::event::Event;
use memshim_trace::steps::Signal;

use super::traits::{Node, STEPPING};
use crate::recording::Pen;

#[derive(Default)]
pub struct Steps {
    has_optimizer: AtomicBool,
    /// Since the optimizer's last step.
    backward_ran: AtomicBool,
    /// The job is at work on a batch of a DataLoader.
    has_batch: AtomicBool,
}

pub fn backward_runs(pen: &Pen<'_>) {
    pen.process.steps.backward_ran.store(true, Relaxed);
}

pub fn optimizer_stepped(pen: &mut Pen<'_>) -> bool {
    pen.process.steps.has_optimizer.store(true, Relaxed);
    pen.process.steps.backward_ran.store(false, Relaxed);
    pen.write(Event::Tick(Signal::Optimizer))
}

/// Call it with each stack. A compiled optimizer opens no scope, nor does a step that a gradient
/// scaler skips; those steps end when their frames are gone.
#[inline]
pub fn notice_stack(pen: &mut Pen<'_>, stack: Node) {
    if pen.thread.stepping.replace(stack.is(STEPPING))
        && !stack.is(STEPPING)
        && pen.process.steps.backward_ran.load(Relaxed)
    {
        optimizer_stepped(pen);
    }
}

/// The program has come round to `context` again.
#[inline]
pub fn went_back(pen: &mut Pen<'_>, context: ContextId) {
    let has_better = pen.process.steps.has_optimizer.load(Relaxed)
        || pen.thread.module.get() != ContextId::ROOT
        || pen.thread.loading.get();
    if !has_better {
        pen.write(Event::Tick(Signal::Loop(context)));
    }
}

pub fn batch_taken(pen: &Pen<'_>) {
    pen.process.steps.has_batch.store(true, Relaxed);
}

/// The job asks for another batch, or is over.
pub fn batch_done(pen: &mut Pen<'_>) -> bool {
    !pen.process.steps.has_batch.swap(false, Relaxed) || pen.write(Event::Tick(Signal::Loader))
}

pub fn script_ends(pen: &mut Pen<'_>) {
    notice_stack(pen, Node::plain(ContextId::ROOT));
    batch_done(pen);
}
