//! Spares torch most of the work that our callbacks would cause it. No hook here records anything.
//!
//! Two in three operators are called by other operators. We would ignore those, but only after
//! torch had built a scope for each. So where ours is the only callback, the hook answers that
//! there is none.
//!
//! Around each backward node, torch sets the thread's own callbacks and sorts all callbacks anew.
//! Nearly always it replaces an empty list with an empty list, and the hook skips that call.
//!
//! To name a node's scope, torch demangles its class, which for half of all nodes is
//! `AccumulateGrad`. The hook has that answer ready.

use std::cell::Cell;
use std::ffi::{CStr, c_char};

use super::record_function::{node_start, operator_start};
use crate::abi::torch::callbacks::{self, ScopeCallbacks, ThreadCallbacks};
use crate::abi::torch::names::{ACCUMULATE_GRAD, mangled, real};
use crate::abi::torch::scope::ScopeKind;
use crate::abi::torch::types::CxxString;
use crate::arch::IndirectResult;
use crate::contexts::operators;
use crate::sys::thread_state::thread_state;

type Answer = IndirectResult<ScopeCallbacks>;

thread_state! {
    /// Whether ours was the only callback for the thread's latest operator.
    fn is_only_callback() -> &Cell<bool> = "memshim_shortcuts"
}

/// `at::getStepCallbacksUnlessEmpty`, which torch calls before it builds a scope.
#[unsafe(export_name = mangled!(step_callbacks))]
pub unsafe extern "C-unwind" fn step_callbacks(answer: Answer, kind: ScopeKind) -> Answer {
    // SAFETY: the caller has room for an answer. Its layout has been checked, or ours would not be
    // known to be the only callback.
    unsafe {
        if kind == ScopeKind::OPERATOR && is_only_callback().get() && operators::state().is_inside()
        {
            callbacks::set_none(answer);
            return answer;
        }
        ask_torch(answer, kind)
    }
}

/// # Safety
/// These are the arguments of [`step_callbacks`].
#[inline(never)]
unsafe extern "C-unwind" fn ask_torch(answer: Answer, kind: ScopeKind) -> Answer {
    // SAFETY: the answer is read after torch has written it, and dropped only if ours is its only
    // callback.
    unsafe {
        callbacks::ask(answer, kind);
        if kind == ScopeKind::OPERATOR {
            is_only_callback().set(callbacks::has_only(answer, operator_start));
        } else if kind == ScopeKind::BACKWARD
            && operators::state().awaiting_node().is_none()
            && callbacks::has_only(answer, node_start)
        {
            callbacks::set_none(answer);
        }
    }
    answer
}

/// `at::set_record_function_tls_`.
#[unsafe(export_name = mangled!(set_thread_callbacks))]
pub unsafe extern "C-unwind" fn set_thread_callbacks(new: *const ThreadCallbacks) {
    // SAFETY: the mangled name fixes the signature, and the argument is the caller's.
    unsafe {
        if !callbacks::would_change_nothing(new)
            && let Some(real) = real!(set_thread_callbacks)
        {
            real.function::<unsafe extern "C-unwind" fn(*const ThreadCallbacks)>()(new);
        }
    }
}

/// `c10::demangle`.
#[unsafe(export_name = mangled!(demangle))]
pub unsafe extern "C-unwind" fn demangle(
    result: IndirectResult<CxxString>,
    name: *const c_char,
) -> IndirectResult<CxxString> {
    type Real = unsafe extern "C-unwind" fn(
        IndirectResult<CxxString>,
        *const c_char,
    ) -> IndirectResult<CxxString>;
    let [mangled, plain] = ACCUMULATE_GRAD;
    // SAFETY: the mangled name fixes the signature, and the caller gives a C string and room for
    // the result.
    unsafe {
        let text = if name.is_null() { c"" } else { CStr::from_ptr(name) };
        if let Some(real) = real!(demangle).filter(|_| text != mangled) {
            return real.function::<Real>()(result, name);
        }
        // With no torch, the name stays as it is, which is also what torch does where it fails.
        result.write(CxxString::new(if text == mangled { plain } else { text }));
        result
    }
}
