//! The few Python functions of torch's that tell us what the program is doing.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::python::{Position, Python};

/// Files and names. First the two ways into a module, then the three into autograd's engine. In
/// each group, only newer versions of torch have the first.
const LANDMARKS: [(&str, &str); 5] = [
    ("torch/nn/modules/module.py", "_wrapped_call_impl"),
    ("torch/nn/modules/module.py", "_call_impl"),
    ("torch/autograd/graph.py", "_engine_run_backward"),
    ("torch/autograd/__init__.py", "backward"),
    ("torch/autograd/__init__.py", "grad"),
];

/// Their code objects, once seen.
static CODES: [AtomicUsize; 5] = [const { AtomicUsize::new(0) }; 5];

/// Call it for each new code object.
pub fn learn(python: &Python, at: Position) {
    let [in_file, is_named, _] = python.names(at, |text| {
        LANDMARKS.map(|(file, name)| text.ends_with(file.as_bytes()) || text == name.as_bytes())
    });
    for ((in_file, is_named), known) in in_file.into_iter().zip(is_named).zip(&CODES) {
        if in_file && is_named {
            known.store(at.code, Relaxed);
        }
    }
}

/// The code that calls a module, or 0 before any module was called.
#[inline]
pub fn module_call() -> usize {
    match CODES[0].load(Relaxed) {
        0 => CODES[1].load(Relaxed),
        wrapper => wrapper,
    }
}

#[inline]
pub fn enters_autograd(code: usize) -> bool {
    CODES.iter().skip(2).any(|known| known.load(Relaxed) == code)
}
