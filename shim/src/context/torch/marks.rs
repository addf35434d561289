//! `record_function` scopes: the user's own, and those around an optimizer's work.

use memshim_trace::event::Event;

use super::scope::Call;
use crate::context::{self, steps};
use crate::recording::{self, Pen};

fn is_step(name: &[u8]) -> bool {
    name.starts_with(b"Optimizer.step#")
}

fn tell(
    pen: &mut Pen<'_>,
    name: &[u8],
    event: fn(memshim_trace::context::ContextId) -> Event<'static>,
) -> bool {
    context::of_mark(pen, name).is_none_or(|mark| pen.write(event(mark)))
}

pub extern "C" fn start(result: &mut usize, call: Call) -> &mut usize {
    *result = 0;
    // SAFETY: torch is running a callback of this scope, and the name is not kept.
    let name = unsafe { call.name() };
    recording::with_pen(None, |pen| {
        let depth = &pen.thread.step_depth;
        depth.set(depth.get() + u32::from(is_step(name)));
        tell(pen, name, Event::Call)
    });
    result
}

pub extern "C" fn end(call: Call, _: usize) {
    // SAFETY: torch is running a callback of this scope, and the name is not kept.
    let name = unsafe { call.name() };
    recording::with_pen(None, |pen| {
        let depth = &pen.thread.step_depth;
        // An optimizer that calls `super().step()` opens two scopes.
        let ends_step = is_step(name) && depth.replace(depth.get().saturating_sub(1)) == 1;
        tell(pen, name, Event::Return) & (!ends_step || steps::optimizer_stepped(pen))
    });
}
