//! Follows the operators that Python calls, and not those that they are built from.

use std::cell::Cell;

use memshim_trace::context::ContextId;
use memshim_trace::coverage::BlindSpot;
use memshim_trace::event::Event;

use super::backward;
use super::scope::Call;
use crate::context::python::{Frame, Python, Watch};
use crate::context::{self, steps};
use crate::recording;
use crate::thread::Thread;

/// The operators that Python has called on this thread and that have not returned. There are
/// several when one of them has called back into Python. All zeros is none.
pub struct OpenOperators {
    open: [Open; 6],
    count: Cell<usize>,
    /// The context of the latest.
    last: Cell<ContextId>,
    /// torch had no other callback for the latest.
    pub are_ours_alone: Cell<bool>,
    /// A copy of the innermost's, for the hooks that come most often. The root if there is none.
    inner: Cell<(ContextId, Option<Watch>)>,
}

pub struct Open {
    call: Cell<Call>,
    caller: Cell<Option<Frame>>,
    watch: Cell<Option<Watch>>,
    /// The root until it is first needed.
    context: Cell<ContextId>,
    /// The thread's module when it began.
    module: Cell<ContextId>,
    /// The number of the first node of autograd's graph that it can have made.
    first_node: Cell<u64>,
    /// It is the scope in which autograd's engine runs one node.
    is_engine: Cell<bool>,
    /// Its call has been recorded, so its return must be.
    is_told: Cell<bool>,
}

impl OpenOperators {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.count.get() == 0
    }

    #[inline(always)]
    pub fn innermost(&self) -> Option<&Open> {
        self.open.get(self.count.get().wrapping_sub(1))
    }

    /// The operator that `top` is waiting for. While it does, none of its callers can move either.
    #[inline(always)]
    pub fn called_from(&self, top: Option<Frame>) -> Option<&Open> {
        self.innermost().filter(|open| open.caller.get() == top)
    }

    /// The context of the innermost, if Python has been still since that began.
    ///
    /// # Safety
    /// The interpreter has not begun to free its threads' states.
    #[inline(always)]
    pub unsafe fn undisturbed(&self) -> Option<ContextId> {
        let (context, watch) = self.inner.get();
        // SAFETY: a thread's state lasts while one of its frames waits for an operator.
        unsafe { watch?.is_still() }.then_some(context)
    }

    fn note_innermost(&self) {
        let known = self.innermost().and_then(|open| Some((open.context()?, open.watch.get())));
        self.inner.set(known.unwrap_or_default());
    }

    /// Whether an operator that began now would be called by another, and not by Python.
    #[inline(always)]
    pub fn is_inside(&self) -> bool {
        let python = Python::get();
        !self.is_empty()
            && match self.inner.get() {
                // SAFETY: the teardown has not begun.
                (_, Some(watch)) => python
                    .is_some_and(|python| !python.is_finalizing() && unsafe { watch.is_still() }),
                _ => self.called_from(python.and_then(Python::top_frame)).is_some(),
            }
    }

    /// The engine's scope, if its node has not begun yet.
    #[inline]
    pub fn awaiting_node(&self) -> Option<&Open> {
        self.innermost().filter(|open| open.is_engine.get() && !open.is_told.get())
    }

    /// The context of the innermost, or the root.
    #[inline]
    pub fn running(&self) -> ContextId {
        self.innermost()
            .filter(|open| open.is_told.get())
            .map_or(ContextId::ROOT, |open| open.context.get())
    }

    pub fn in_backward(&self) -> bool {
        self.open.iter().take(self.count.get()).any(|open| open.is_engine.get())
    }

    /// Whether this is one of autograd's own threads, at work.
    #[inline]
    pub fn is_engine_thread(&self) -> bool {
        let [first, ..] = &self.open;
        !self.is_empty() && first.is_engine.get() && first.caller.get().is_none()
    }

    /// After a fork, the contexts are the parent's.
    pub fn forget_contexts(&self) {
        for open in &self.open {
            open.context.set(ContextId::ROOT);
            open.module.set(ContextId::ROOT);
            open.is_told.set(false);
        }
        self.note_innermost();
    }
}

impl Open {
    #[inline(always)]
    pub fn context(&self) -> Option<ContextId> {
        Some(self.context.get()).filter(|context| *context != ContextId::ROOT)
    }

    pub fn set_context(&self, context: ContextId) {
        self.context.set(context);
        Thread::current().operators.note_innermost();
    }

    pub fn name(&self) -> &[u8] {
        // SAFETY: only calls that end on this thread are opened, and `end`
        // removes it before then. A hook returns before its operator does.
        unsafe { self.call.get().name() }
    }

    pub fn tell(&self, pen: &mut recording::Pen<'_>, context: ContextId) -> bool {
        self.set_context(context);
        self.is_told.set(context != ContextId::ROOT && pen.write(Event::Call(context)));
        self.is_told.get() || context == ContextId::ROOT
    }
}

pub extern "C" fn start(result: &mut usize, call: Call) -> &mut usize {
    *result = 0;
    let thread = Thread::current();
    let (top, watch) = Python::get().and_then(Python::watch).unzip();
    if thread.operators.called_from(top).is_none()
        && (call.is_on_our_stack() || is_region(thread, call))
    {
        // Python may go on within a region without being called anew.
        open(thread, call, top, watch.filter(|_| call.is_on_our_stack()));
    }
    result
}

/// Compiled code may call no operator at all, so it counts as one itself. Its scope lies on the
/// heap, but ends with its frame. Each graph break opens another inside it, and those do not count.
#[cold]
fn is_region(thread: &Thread, call: Call) -> bool {
    // SAFETY: torch is running a callback of this scope, and the name is not kept.
    thread.operators.is_empty() && unsafe { call.name() }.starts_with(b"Torch-Compiled Region")
}

#[inline(never)]
fn open(
    Thread { operators, module, .. }: &Thread,
    call: Call,
    top: Option<Frame>,
    watch: Option<Watch>,
) {
    let Some(open) = operators.open.get(operators.count.get()) else { return };
    // A scope within another lies below it on the stack, unless the thread has more than one.
    let outer = operators.innermost().filter(|outer| outer.watch.get().is_some());
    if watch.is_some() && outer.is_some_and(|outer| outer.call.get().0 <= call.0) {
        recording::blind(BlindSpot::SwitchedStacks);
    }
    open.call.set(call);
    open.caller.set(top);
    open.watch.set(watch);
    open.context.set(ContextId::ROOT);
    open.module.set(module.get());
    open.first_node.set(backward::first_node(call));
    open.is_told.set(false);
    let name = open.name();
    open.is_engine.set(name.starts_with(b"autograd::engine::"));
    operators.count.set(operators.count.get() + 1);
    operators.inner.take();
    // The engine's scope is told when its node begins. The profiler's only open and close marks.
    if let Some(node) = name.strip_prefix(b"autograd::engine::evaluate_function: ") {
        backward::engine_opens(open, node);
    } else if !open.is_engine.get() && !name.starts_with(b"profiler::") {
        recording::with_pen(None, |pen| {
            let context = context::of_operator(pen, top, name);
            // A loop of one operator never shows a frame going back.
            if operators.last.replace(context) == context {
                steps::went_back(pen, context);
            }
            open.tell(pen, context)
        });
    }
}

pub extern "C" fn end(call: Call, _: usize) {
    let thread = Thread::current();
    // Not only the innermost: a scope can be ended early by hand.
    let mut open = thread.operators.open.iter().take(thread.operators.count.get());
    if let Some(depth) = open.position(|open| open.call.get() == call) {
        close(thread, depth);
    }
}

#[inline(never)]
fn close(Thread { operators, cuda, module, .. }: &Thread, depth: usize) {
    cuda.operator_ends();
    for open in operators.open.iter().take(operators.count.replace(depth)).skip(depth).rev() {
        if open.is_told.get() {
            backward::remember(open.first_node.get(), open.context.get(), module.get());
            recording::returned(open.context.get());
        }
        module.set(open.module.get());
    }
    operators.note_innermost();
}
