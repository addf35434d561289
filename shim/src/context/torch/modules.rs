//! Follows the calls of modules, by standing in front of `nn.Module.__call__`.
//!
//! A forward hook would do as much, but the job would see it, and it changes what torch compiles.

use std::hash::BuildHasher;
use std::sync::{MutexGuard, OnceLock, PoisonError};

use memshim_trace::context::ContextId;
use memshim_trace::coverage::BlindSpot;
use memshim_trace::event::{Event, Note};
use memshim_trace::module::ModuleInfo;
use memshim_trace::shape::Shape;
use memshim_trace::steps::StepSource;

pub use super::census::Models;
use super::tensor::Tensor;
use crate::context::python::objects::{Object, Objects, Vectorcall};
use crate::context::steps;
use crate::copier::Probed;
use crate::recording::{self, Process};
use crate::thread::Thread;

/// How deep in tuples, lists and dicts a tensor is looked for, and how far along each.
const DEEPEST: u32 = 3;
const WIDEST: usize = 16;

static REAL: OnceLock<Vectorcall> = OnceLock::new();

pub fn wrap(objects: Objects, module: Object) -> Option<()> {
    objects.wrap(objects.attribute(module, c"__call__")?, call, |real| _ = REAL.set(real))
}

/// A call in progress. It has no destructor, since a thread may be ended inside the call.
#[derive(Clone, Copy)]
struct Entered {
    process: &'static Process,
    part: ContextId,
    outer: ContextId,
    /// It is called by no other module, nor by the backward pass.
    is_pass: bool,
    /// In the module's first pass: the shape of its input.
    input: Option<Option<Shape>>,
}

unsafe extern "C-unwind" fn call(
    function: Object,
    arguments: *const Object,
    count: usize,
    keywords: Option<Object>,
) -> Option<Object> {
    // SAFETY: Python calls with the GIL, and with that many live arguments and one more for each
    // keyword. The highest bit of the count is a flag. The call is passed on as it came.
    unsafe {
        let entered = Objects::get().filter(|_| !arguments.is_null()).and_then(|objects| {
            let named = keywords.map_or(0, |names| objects.elements(names).count());
            enter(objects, std::slice::from_raw_parts(arguments, (count << 1 >> 1) + named))
        });
        let (real, open_calls) = (REAL.get()?, &Thread::current().module_depth);
        let depth = open_calls.replace(open_calls.get().wrapping_add(1));
        let output = real(function, arguments, count, keywords);
        // Calls end in the reverse of their order, unless the thread has more than one stack.
        if open_calls.replace(depth) != depth.wrapping_add(1) {
            recording::blind(BlindSpot::SwitchedStacks);
        }
        if let Some(entered) = entered {
            leave(entered, Objects::get().zip(output));
        }
        output
    }
}

/// The GIL is held, so there is never a wait.
fn models(process: &Process) -> MutexGuard<'_, Models> {
    process.models.lock().unwrap_or_else(PoisonError::into_inner)
}

#[inline(never)]
fn enter(objects: Objects, arguments: &[Object]) -> Option<Entered> {
    let (thread, process, (module, inputs)) =
        (Thread::current(), Process::current()?, arguments.split_first()?);
    let (outer, mut models) = (thread.module.get(), models(process));
    let is_pass = outer == ContextId::ROOT && !thread.operators.in_backward();
    if is_pass {
        models.passes += 1;
        models.take_census(objects, *module);
    }
    // One that is no part of any model counts as its caller.
    let part = models.part_of(*module).filter(|part| *part != outer)?;
    let pass = models.passes;
    let is_first_pass = *models.told(part)?.first_pass.get_or_insert(pass) == pass;
    drop(models);

    let input = is_first_pass.then(|| first_shape(objects, inputs.iter().copied()));
    recording::with_pen(None, |pen| {
        let mut all_written = pen.write(Event::Call(part));
        for input in inputs.iter().take(if is_pass { WIDEST } else { 0 }) {
            any_tensor(objects, *input, DEEPEST, &mut |object| {
                let tensor = Tensor::of(objects, object);
                let memory = &mut Probed;
                let extent =
                    |tensor: Tensor| tensor.data(memory).zip(tensor.shape(memory)?.bytes());
                if let Some((data, bytes)) = tensor.and_then(extent) {
                    all_written &= pen.write(Event::Input { address: data as u64, bytes });
                }
                false
            });
        }
        all_written
    });
    thread.module.set(part);
    Some(Entered { process, part, outer, is_pass, input })
}

/// There is no output if the call raised an exception.
#[inline(never)]
fn leave(entered: Entered, output: Option<(Objects, Object)>) -> Option<()> {
    let Entered { process, part, outer, is_pass, input } = entered;
    // After a fork, these contexts are the parent's.
    Process::current().filter(|now| std::ptr::eq(*now, process))?;
    Thread::current().module.set(outer);
    recording::record(None, Event::Return(part));
    let (objects, output) = output?;
    if let Some(input) = input {
        let shapes = [input, first_shape(objects, [output])];
        let hash = foldhash::fast::FixedState::default().hash_one(shapes);
        if models(process).told(part)?.shapes.replace(hash) != Some(hash) {
            let [input, output] = shapes;
            recording::record(
                None,
                Event::Note(Note::Module(part, ModuleInfo::Shapes { input, output })),
            );
        }
    }
    if is_pass && models(process).ends_a_round(part)? {
        recording::with_pen(None, |pen| steps::tick(pen, StepSource::Model));
    }
    Some(())
}

fn first_shape(objects: Objects, values: impl IntoIterator<Item = Object>) -> Option<Shape> {
    let mut first = None;
    let mut keep = |tensor| first.replace(tensor).is_none();
    values.into_iter().any(|value| any_tensor(objects, value, DEEPEST, &mut keep));
    Tensor::of(objects, first?)?.shape(&mut Probed)
}

/// Passes the tensors in `value` to `found` until that returns true.
fn any_tensor(
    objects: Objects,
    value: Object,
    depth: u32,
    found: &mut dyn FnMut(Object) -> bool,
) -> bool {
    if Tensor::is_one(objects, value) {
        return found(value);
    }
    let inner = objects.elements(value).chain(objects.entries(value).map(|(_, value)| value));
    depth > 0 && inner.take(WIDEST).any(|value| any_tensor(objects, value, depth - 1, found))
}
