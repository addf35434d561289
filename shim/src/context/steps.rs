//! The step sources of a step's end that have to be inferred. The reader chooses between all step sources.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use memshim_trace::context::ContextId;
use memshim_trace::event::Event;
use memshim_trace::steps::StepSource;

use super::traits::{Node, STEPPING};
use crate::recording::Pen;

#[derive(Default)]
pub struct Steps {
    has_optimizer: AtomicBool,
    /// Since the optimizer's last step.
    backward_ran: AtomicBool,
    /// The job is at work on a batch of a DataLoader.
    has_batch: AtomicBool,
    ticks: AtomicU64,
}

pub fn tick(pen: &mut Pen<'_>, source: StepSource) -> bool {
    let written = pen.write(Event::Tick(source));
    // A short loop would be over before the recorder's next round could ask for its holders.
    if (pen.process.steps.ticks.fetch_add(1, Relaxed) + 1).is_power_of_two() {
        pen.process.run.control.wake_recorder();
    }
    written
}

pub fn backward_runs(pen: &Pen<'_>) {
    pen.process.steps.backward_ran.store(true, Relaxed);
}

pub fn optimizer_stepped(pen: &mut Pen<'_>) -> bool {
    pen.process.steps.has_optimizer.store(true, Relaxed);
    pen.process.steps.backward_ran.store(false, Relaxed);
    tick(pen, StepSource::Optimizer)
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
        tick(pen, StepSource::Loop(context));
    }
}

pub fn batch_taken(pen: &Pen<'_>) {
    pen.process.steps.has_batch.store(true, Relaxed);
}

/// The job asks for another batch, or is over.
pub fn batch_done(pen: &mut Pen<'_>) -> bool {
    !pen.process.steps.has_batch.swap(false, Relaxed) || tick(pen, StepSource::Loader)
}

pub fn script_ends(pen: &mut Pen<'_>) {
    notice_stack(pen, Node::plain(ContextId::ROOT));
    batch_done(pen);
}
