//! Infers where the steps of a training loop end.
//!
//! Each sign of a step's end is recorded as a *tick* with its source: an optimizer, a data loader,
//! a model or a loop. The analysis chooses the best source that the job has.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use bytemuck::Zeroable;
use memshim_trace::context::ContextId;
use memshim_trace::event::Event;
use memshim_trace::steps::StepSource;

use super::frame_flags::{Node, STEPPING};
use super::operators;
use crate::sys::thread_state::thread_state;
use crate::writer::{EventWriter, ProcessLocal};

#[derive(Default)]
struct Steps {
    has_optimizer: AtomicBool,
    /// A backward pass has run since the optimizer's last step.
    backward_ran: AtomicBool,
    /// The job is at work on a batch of a DataLoader.
    has_batch: AtomicBool,
    ticks: AtomicU64,
}

static STEPS: ProcessLocal<Steps> = ProcessLocal::new();

#[derive(Zeroable)]
pub struct StepThread {
    /// A DataLoader is fetching a batch.
    pub is_loading: Cell<bool>,
    /// The thread's latest stack was inside an optimizer's step.
    is_stepping: Cell<bool>,
}

thread_state!(pub fn state() -> &StepThread = "memshim_steps");

pub fn tick(writer: &mut EventWriter<'_>, source: StepSource) -> bool {
    let written = writer.write(Event::Tick(source));
    // A short loop would be over before the recorder's next round could ask for its holders.
    if (STEPS.get(writer.recording).ticks.fetch_add(1, Relaxed) + 1).is_power_of_two() {
        writer.recording.control.wake_recorder();
    }
    written
}

pub fn backward_runs(writer: &EventWriter<'_>) {
    STEPS.get(writer.recording).backward_ran.store(true, Relaxed);
}

pub fn optimizer_stepped(writer: &mut EventWriter<'_>) -> bool {
    STEPS.get(writer.recording).has_optimizer.store(true, Relaxed);
    STEPS.get(writer.recording).backward_ran.store(false, Relaxed);
    tick(writer, StepSource::Optimizer)
}

/// Ends a step when the stack has left an optimizer's `step`. Call it with each stack. A compiled
/// optimizer opens no scope, nor does a step that a gradient scaler skips; those steps end when
/// their frames are gone.
#[inline]
pub(super) fn notice_stack(writer: &mut EventWriter<'_>, stack: Node) {
    if state().is_stepping.replace(stack.is(STEPPING))
        && !stack.is(STEPPING)
        && STEPS.get(writer.recording).backward_ran.load(Relaxed)
    {
        optimizer_stepped(writer);
    }
}

/// Records a loop's tick, because the program has jumped back to `context`. It records none if
/// there is a better source of steps.
#[inline]
pub fn went_back(writer: &mut EventWriter<'_>, context: ContextId) {
    let has_better = STEPS.get(writer.recording).has_optimizer.load(Relaxed)
        || operators::state().module() != ContextId::ROOT
        || state().is_loading.get();
    if !has_better {
        tick(writer, StepSource::Loop(context));
    }
}

pub fn batch_taken(writer: &EventWriter<'_>) {
    STEPS.get(writer.recording).has_batch.store(true, Relaxed);
}

/// Ends the current batch, if there is one. Call it when the job asks for another batch, or ends.
pub fn batch_done(writer: &mut EventWriter<'_>) -> bool {
    !STEPS.get(writer.recording).has_batch.swap(false, Relaxed) || tick(writer, StepSource::Loader)
}

pub fn script_ends(writer: &mut EventWriter<'_>) {
    notice_stack(writer, Node::plain(ContextId::ROOT));
    batch_done(writer);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::writer::Recording;

    #[test]
    fn a_step_without_a_scope_ends_with_its_frames_and_then_loops_no_longer_count() {
        let writer = &mut EventWriter::for_test(Recording::for_test());
        let (outside, line) = (Node::plain(ContextId(1)), ContextId(2));
        went_back(writer, line);
        for has_backward in [false, true] {
            if has_backward {
                backward_runs(writer);
            }
            notice_stack(writer, outside.callee(line, STEPPING));
            notice_stack(writer, outside);
        }
        went_back(writer, line);
        let ticks = [StepSource::Loop(line), StepSource::Optimizer];
        assert_eq!(
            writer.recording.events(),
            ticks.map(|source| format!("{:?}", Event::Tick(source)))
        );
    }
}
