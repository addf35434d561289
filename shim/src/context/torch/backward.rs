//! Gives the backward pass a Python stack where it has none.
//!
//! On CUDA, autograd runs on threads of its own while the caller of `backward()` waits. That
//! caller allocates as it starts the pass, so its stack is known, and the engine's threads build
//! on it. If two threads run a backward pass at once, both count under the later call.

use std::sync::atomic::Ordering::Relaxed;

use memshim_trace::context::ContextId;

use super::landmarks;
use crate::recording::Pen;

/// Call it with each stack that is found, and the code of its innermost frame.
#[inline]
pub fn notice(pen: &Pen<'_>, code: usize, stack: ContextId) {
    if landmarks::enters_autograd(code) && !is_engine_thread(pen) {
        pen.process.backward_caller.store(stack.0, Relaxed);
    }
}

/// What the calling thread's stack is to be built on.
#[inline]
pub fn base(pen: &Pen<'_>) -> ContextId {
    if is_engine_thread(pen) {
        ContextId(pen.process.backward_caller.load(Relaxed))
    } else {
        ContextId::ROOT
    }
}

#[inline]
fn is_engine_thread(pen: &Pen<'_>) -> bool {
    pen.thread
        .operators
        .outside_python()
        .is_some_and(|open| open.name().starts_with(b"autograd::engine::"))
}
