//! Gives the backward pass a Python stack where it has none.
//!
//! On CUDA, autograd runs on threads of its own while the caller of `backward()` waits. That
//! caller allocates as it starts the pass, so its stack is known, and the engine's threads build
//! on it. If two threads run a backward pass at once, both count under the later call.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use memshim_trace::context::ContextId;

use super::python::{Position, Python};
use crate::recording::Pen;

/// The functions that enter the engine: the first from torch 2.3 on, the others before.
const ENTRIES: [(&str, &str); 3] = [
    ("torch/autograd/graph.py", "_engine_run_backward"),
    ("torch/autograd/__init__.py", "backward"),
    ("torch/autograd/__init__.py", "grad"),
];

/// Their code objects, once seen.
static CODES: [AtomicUsize; 3] = [const { AtomicUsize::new(0) }; 3];

/// Call it for each new code object.
pub fn learn(python: &Python, at: Position) {
    let [in_file, is_named, _] = python.names(at, |text| {
        ENTRIES.map(|(file, name)| text.ends_with(file.as_bytes()) || text == name.as_bytes())
    });
    for ((in_file, is_named), known) in in_file.into_iter().zip(is_named).zip(&CODES) {
        if in_file && is_named {
            known.store(at.code, Relaxed);
        }
    }
}

/// Call it with each stack that is found, and the code of its innermost frame.
#[inline]
pub fn notice(pen: &Pen<'_>, code: usize, stack: ContextId) {
    if CODES.iter().any(|known| known.load(Relaxed) == code) && !is_engine_thread(pen) {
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
