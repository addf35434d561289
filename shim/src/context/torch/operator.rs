//! Follows torch's operators and optimizer steps through `at::addGlobalCallback`.
//!
//! Nothing is read out of torch's objects: names come from its own accessor, and scopes are told
//! apart by registering a callback for each.

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use memshim_trace::context::ContextId;
use memshim_trace::event::{BlindSpot, Event};

use super::python::{Frame, Python};
use crate::thread::Thread;
use crate::{recording, symbols};

const ADD_CALLBACK: &CStr = c"_ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE";
const NAME_OF: &CStr = c"_ZNK2at14RecordFunction4nameEv";

/// `at::RecordScope`.
const OPERATOR_SCOPE: usize = 0;
const BACKWARD_SCOPE: usize = 1;
const USER_SCOPE: usize = 7;

/// The address of an `at::RecordFunction`, which lives from a scope's start to its end.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
struct Call(usize);

/// `at::RecordFunctionCallback`, the same from torch 2.1 to 2.16.
#[repr(C)]
struct Callback {
    /// Returns a `unique_ptr`, which the ABI passes back through a hidden first argument.
    start: extern "C" fn(&mut usize, Call) -> &mut usize,
    end: extern "C" fn(Call, usize),
    sampling: f64,
    scopes: [bool; 10],
    /// Whether we need inputs, outputs and ids, then padding.
    needs: [bool; 6],
}

static NAME: OnceLock<unsafe extern "C" fn(Call) -> *const c_char> = OnceLock::new();
static TRIED: AtomicBool = AtomicBool::new(false);
static UNKNOWN: AtomicBool = AtomicBool::new(false);

/// Whether the process has a torch whose operators we cannot follow.
pub fn is_unknown() -> bool {
    UNKNOWN.load(Ordering::Relaxed)
}

/// Call it whenever torch shows itself. The operator that is running at the first call goes unnamed.
#[inline]
pub fn follow() {
    if !TRIED.load(Ordering::Relaxed) {
        first_sight();
    }
}

#[cold]
fn first_sight() {
    if recording::Process::current().is_none() || TRIED.swap(true, Ordering::Relaxed) {
        return;
    }
    // A program that embeds Python may have loaded it only now.
    Python::attach();
    if register().is_none() {
        UNKNOWN.store(true, Ordering::Relaxed);
        recording::blind(BlindSpot::UnknownTorch);
    }
}

fn register() -> Option<()> {
    let [add, name] = [ADD_CALLBACK, NAME_OF].map(|name| symbols::hinted(name, "libtorch"));
    let callback = |start, end, wanted: &[usize]| {
        let scopes = std::array::from_fn(|scope| wanted.contains(&scope));
        Callback { start, end, sampling: 1.0, scopes, needs: [false; 6] }
    };
    // SAFETY: the mangled names fix the signatures, and `Callback` has the layout of torch's class.
    unsafe {
        let add = add?.function::<unsafe extern "C-unwind" fn(Callback) -> u64>();
        NAME.set(name?.function()).ok()?;
        add(callback(operator_start, operator_end, &[OPERATOR_SCOPE, BACKWARD_SCOPE]));
        add(callback(mark_start, mark_end, &[USER_SCOPE]));
    }
    Some(())
}

impl Call {
    /// # Safety
    /// The scope has not ended, and the result is not used after it has.
    unsafe fn name<'a>(self) -> &'a [u8] {
        // SAFETY: the accessor returns a C string that lives as long as the call.
        NAME.get().map_or(&[], |name| unsafe { CStr::from_ptr(name(self)).to_bytes() })
    }
}

/// The operators that Python has called on this thread and that have not returned. There are
/// several when one of them has called back into Python. All zeros is none.
pub struct OpenOperators {
    open: [Open; 4],
    count: Cell<usize>,
    /// Only the outermost step counts: an optimizer that calls `super().step()` opens two.
    step_depth: Cell<u32>,
}

pub struct Open {
    call: Cell<Call>,
    caller: Cell<Option<Frame>>,
    /// The root until the first allocation.
    context: Cell<ContextId>,
}

impl OpenOperators {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.count.get() == 0
    }

    #[inline(always)]
    fn innermost(&self) -> Option<&Open> {
        self.open.get(self.count.get().wrapping_sub(1))
    }

    /// The operator that `top` is waiting for. While it does, none of its callers can move either.
    #[inline(always)]
    pub fn called_from(&self, top: Option<Frame>) -> Option<&Open> {
        self.innermost().filter(|open| open.caller.get() == top)
    }

    /// The outermost operator, if no Python frame called it.
    #[inline]
    pub fn outside_python(&self) -> Option<&Open> {
        self.open.first().filter(|open| !self.is_empty() && open.caller.get().is_none())
    }

    /// After a fork, the contexts are the parent's.
    pub fn forget_contexts(&self) {
        self.open.iter().for_each(|open| open.context.set(ContextId::ROOT));
    }
}

impl Open {
    #[inline(always)]
    pub fn context(&self) -> Option<ContextId> {
        Some(self.context.get()).filter(|context| *context != ContextId::ROOT)
    }

    pub fn set_context(&self, context: ContextId) {
        self.context.set(context);
    }

    pub fn name(&self) -> &[u8] {
        // SAFETY: the call lies on this thread's stack, so it ends on this thread, and
        // `operator_end` removes it before then. A hook returns before its operator does.
        unsafe { self.call.get().name() }
    }
}

extern "C" fn operator_start(result: &mut usize, call: Call) -> &mut usize {
    *result = 0;
    let operators = &Thread::current().operators;
    let top = Python::get().and_then(Python::top_frame);
    // One that lies on the heap can end at any time, on any thread.
    let on_our_stack = call.0.wrapping_sub((&raw const top).addr()) < 64 << 10;
    if operators.called_from(top).is_none()
        && let Some(open) = operators.open.get(operators.count.get()).filter(|_| on_our_stack)
    {
        open.call.set(call);
        open.caller.set(top);
        open.context.set(ContextId::ROOT);
        operators.count.set(operators.count.get() + 1);
    }
    result
}

extern "C" fn operator_end(call: Call, _: usize) {
    let Thread { operators, refused_bytes, .. } = Thread::current();
    // Not only the innermost: a scope can be ended early by hand.
    let mut open = operators.open.iter().take(operators.count.get());
    if let Some(depth) = open.position(|open| open.call.get() == call) {
        operators.count.set(depth);
        refused_bytes.set(0);
    }
}

fn is_step(call: Call) -> bool {
    // SAFETY: torch is running a callback of this scope, and the name is not kept.
    unsafe { call.name() }.starts_with(b"Optimizer.step#")
}

extern "C" fn mark_start(result: &mut usize, call: Call) -> &mut usize {
    *result = 0;
    let depth = &Thread::current().operators.step_depth;
    depth.set(depth.get() + u32::from(is_step(call)));
    result
}

extern "C" fn mark_end(call: Call, _: usize) {
    let depth = &Thread::current().operators.step_depth;
    if is_step(call) && depth.replace(depth.get().saturating_sub(1)) == 1 {
        recording::record(None, Event::Step);
    }
}
