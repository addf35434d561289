//! Records marks: the user's own `record_function` scopes, and those around an optimizer's work.

use std::cell::Cell;

use memshim_trace::context::ContextId;
use memshim_trace::event::Event;

use crate::abi::torch::names::OPTIMIZER_SCOPE;
use crate::contexts::{Locator, steps};
use crate::record;
use crate::sys::thread_state::thread_state;

thread_state! {
    /// An optimizer that calls `super().step()` opens two scopes, and only the outer ends a step.
    fn open_step_scopes() -> &Cell<u32> = "memshim_marks"
}

fn write(locator: &mut Locator<'_>, name: &[u8], event: fn(ContextId) -> Event<'static>) -> bool {
    locator.of_mark(name).is_none_or(|mark| locator.writer.write(event(mark)))
}

pub fn enter(name: &[u8]) {
    record::with_locator(None, |locator| {
        let depth = open_step_scopes();
        depth.set(depth.get() + u32::from(name.starts_with(OPTIMIZER_SCOPE)));
        write(locator, name, Event::Call)
    });
}

pub fn exit(name: &[u8]) {
    record::with_locator(None, |locator| {
        let depth = open_step_scopes();
        let ends_step =
            name.starts_with(OPTIMIZER_SCOPE) && depth.replace(depth.get().saturating_sub(1)) == 1;
        write(locator, name, Event::Return)
            & (!ends_step || steps::optimizer_stepped(&mut locator.writer))
    });
}
