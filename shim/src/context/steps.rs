//! Counts passes through a model, which tells a loop over it from one long forward pass where no
//! optimizer does.
//!
//! A pass begins when the stack enters a module from outside any. A loop that allocates nothing
//! between its calls is never seen outside, so a pass also begins when the pass's first operator
//! is called again, from the same stack and by the same module.

use bytemuck::Zeroable;
use memshim_trace::context::ContextId;
use memshim_trace::event::Event;

use super::landmarks;
use super::python::{Frame, Position, Python};
use crate::recording::Pen;

#[derive(Zeroable)]
pub struct Passes {
    /// The context that called the outermost module, plus one. 0 outside any module.
    caller: u32,
    /// The context of the pass's first operator, or 0 before it; and the module that called it.
    first_operator: u32,
    first_module: usize,
}

impl Passes {
    /// Call it with each stack that differs from the last: its frames and their contexts.
    pub fn notice_stack(&mut self, pen: &mut Pen<'_>, frames: &[(Position, u32)]) {
        let module_call = landmarks::module_call();
        let outermost = frames.windows(2).find_map(|pair| match pair {
            [(_, caller), (callee, _)] => (callee.code == module_call).then_some(caller + 1),
            _ => None,
        });
        let caller = outermost.unwrap_or(0);
        if std::mem::replace(&mut self.caller, caller) != caller && caller != 0 {
            self.first_operator = 0;
            pen.write(Event::Pass);
        }
    }

    /// Call it once for each operator, after its stack.
    #[inline]
    pub fn notice_operator(&mut self, pen: &mut Pen<'_>, top: Option<Frame>, operator: ContextId) {
        if self.caller == 0 || ![0, operator.0].contains(&self.first_operator) {
            return;
        }
        let module = Python::get()
            .zip(top)
            .and_then(|(python, top)| python.self_of(top, landmarks::module_call()));
        match module {
            Some(module) if self.first_operator == 0 => {
                (self.first_operator, self.first_module) = (operator.0, module)
            }
            Some(module) if module == self.first_module => _ = pen.write(Event::Pass),
            _ => {}
        }
    }
}
