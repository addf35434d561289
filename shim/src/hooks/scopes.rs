//! Spares torch most of the work that our callbacks would cause it. No hook here records anything.
//!
//! Two in three operators are called by other operators. We would pass over those, but only after
//! torch had built a scope for each. So where the callback is ours alone, torch is told of none.
//!
//! Around each backward node, torch sets the thread's own callbacks and sorts all callbacks anew.
//! Nearly always it sets none in place of none.
//!
//! To name a node's scope, torch demangles its class, which for half of all nodes is the same one.

use std::ffi::{CStr, c_char};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::context::torch::scope::{self, BACKWARD_SCOPE, OPERATOR_SCOPE};
use crate::symbols::{self, Lazy};
use crate::thread::Thread;

/// The start of a `std::optional<at::StepCallbacks>`.
#[repr(C)]
pub struct Answer {
    /// A `SmallVector` of pairs of functions.
    begin: usize,
    count: u32,
    capacity: u32,
    pairs: [[usize; 2]; 4],
    rest: [usize; 2],
    is_some: u8,
}

type Ask = unsafe extern "C-unwind" fn(*mut Answer, u8) -> *mut Answer;

static IS_LAID_OUT: AtomicBool = AtomicBool::new(false);

fn real() -> Option<Ask> {
    static REAL: Lazy = Lazy::new();
    let name = c"_ZN2at27getStepCallbacksUnlessEmptyENS_11RecordScopeE";
    // SAFETY: the mangled name fixes the signature.
    REAL.get(|| symbols::other(name)).map(|real| unsafe { real.function() })
}

/// Call it once our callbacks are registered. Until it has passed, every answer is torch's own.
pub fn check_layout() -> Option<()> {
    /// `LITE_INTERPRETER`, for which we have no callback.
    const OTHER_SCOPE: u8 = 6;
    let [mut some, mut none] = [[usize::MAX; 64]; 2];
    let [some, none] = [&mut some, &mut none].map(|words| words.as_mut_ptr().cast::<Answer>());
    // SAFETY: each buffer is several times as large as an answer, and all its bytes have a value.
    let fits = unsafe {
        real()?(some, OPERATOR_SCOPE);
        real()?(none, OTHER_SCOPE);
        (*none).is_some == 0 && has_only(some, scope::start_of(OPERATOR_SCOPE))
    };
    IS_LAID_OUT.store(fits, Relaxed);
    Some(())
}

/// # Safety
/// torch has just written `answer`.
#[inline(always)]
unsafe fn has_only(answer: *const Answer, start: usize) -> bool {
    // SAFETY: the flag is always written, and the vector is if the flag is set.
    unsafe {
        (*answer).is_some == 1
            && (*answer).begin == (&raw const (*answer).pairs).addr()
            && (*answer).count == 1
            && (*answer).pairs[0][0] == start
    }
}

#[unsafe(export_name = "_ZN2at27getStepCallbacksUnlessEmptyENS_11RecordScopeE")]
pub unsafe extern "C-unwind" fn step_callbacks(answer: *mut Answer, scope: u8) -> *mut Answer {
    let operators = &Thread::current().operators;
    if scope == OPERATOR_SCOPE && operators.are_ours_alone.get() && operators.is_inside() {
        // SAFETY: the caller has room for an answer, whose layout has been checked.
        unsafe { (*answer).is_some = 0 };
        return answer;
    }
    // SAFETY: the caller's arguments.
    unsafe { ask(answer, scope) }
}

#[inline(never)]
unsafe extern "C-unwind" fn ask(answer: *mut Answer, scope: u8) -> *mut Answer {
    let Some(real) = real() else {
        // SAFETY: the caller has room for an answer. With no torch, there are no callbacks.
        unsafe { (*answer).is_some = 0 };
        return answer;
    };
    let operators = &Thread::current().operators;
    // SAFETY: the caller's arguments, passed on unchanged. The layout has been checked before the
    // answer is touched, and a vector that lies in place needs no destructor.
    unsafe {
        real(answer, scope);
        let is_ours = || IS_LAID_OUT.load(Relaxed) && has_only(answer, scope::start_of(scope));
        match scope {
            OPERATOR_SCOPE => operators.are_ours_alone.set(is_ours()),
            BACKWARD_SCOPE if operators.awaiting_node().is_none() && is_ours() => {
                (*answer).is_some = 0
            }
            _ => {}
        }
    }
    answer
}

/// `at::RecordFunctionTLS`.
#[repr(C)]
pub struct ThreadCallbacks {
    /// A vector's begin, end and limit.
    own: [usize; 3],
    is_enabled: u8,
}

/// No check could show that a later torch has added no field, so this goes by the version.
const KNOWN_VERSIONS: std::ops::RangeInclusive<(u32, u32)> = (2, 0)..=(2, 16);
static CURRENT: OnceLock<unsafe extern "C" fn() -> *const ThreadCallbacks> = OnceLock::new();

pub fn note_version(version: &str) -> Option<()> {
    let mut numbers = version.split('.').map(|number| number.parse().ok());
    KNOWN_VERSIONS.contains(&(numbers.next()??, numbers.next()??)).then_some(())?;
    let current = symbols::other(c"_ZN2at24get_record_function_tls_Ev")?;
    // SAFETY: the mangled name fixes the signature.
    CURRENT.set(unsafe { current.function() }).ok()
}

#[unsafe(export_name = "_ZN2at24set_record_function_tls_ERKNS_17RecordFunctionTLSE")]
pub unsafe extern "C-unwind" fn set_thread_callbacks(new: *const ThreadCallbacks) {
    static REAL: Lazy = Lazy::new();
    let name = c"_ZN2at24set_record_function_tls_ERKNS_17RecordFunctionTLSE";
    // SAFETY: the mangled name fixes the signature. Both pointers lead to a live structure, which
    // is read only in the versions that are known to lay it out so.
    unsafe {
        let plain = |all: *const ThreadCallbacks| {
            let ThreadCallbacks { own: [begin, end, _], is_enabled } = *all;
            begin == end && is_enabled == 1
        };
        if CURRENT.get().is_none_or(|current| !plain(new) || !plain(current()))
            && let Some(real) = REAL.get(|| symbols::other(name))
        {
            real.function::<unsafe extern "C-unwind" fn(*const ThreadCallbacks)>()(new);
        }
    }
}

/// `std::string`, with its text on the heap. The function's `cxx11` tag fixes this layout.
#[repr(C)]
pub struct Text {
    bytes: *mut u8,
    length: usize,
    capacity: usize,
}

/// `c10::demangle`.
#[unsafe(export_name = "_ZN3c108demangleB5cxx11EPKc")]
pub unsafe extern "C-unwind" fn demangle(result: *mut Text, name: *const c_char) -> *mut Text {
    const COMMON: [&CStr; 2] =
        [c"N5torch8autograd14AccumulateGradE", c"torch::autograd::AccumulateGrad"];
    type New = unsafe extern "C-unwind" fn(usize) -> *mut std::ffi::c_void;
    static NEW: Lazy = Lazy::new();
    static REAL: Lazy = Lazy::new();
    let [mangled, plain] = COMMON;
    // SAFETY: the mangled names fix the signatures, and the caller gives a C string and room for the
    // result. The text comes from the `new` whose `delete` the string will call, with its 0.
    unsafe {
        let real = REAL.get(|| symbols::other(c"_ZN3c108demangleB5cxx11EPKc"));
        let name_text = if name.is_null() { c"" } else { CStr::from_ptr(name) };
        // With no torch, the name stays as it is, which is also what torch does where it fails.
        let Some(real) = real.filter(|_| name_text != mangled) else {
            let text = if name_text == mangled { plain } else { name_text };
            let length = text.count_bytes();
            let new = NEW
                .get(|| symbols::global(c"_Znwm"))
                .map_or(super::new::_Znwm as New, |new| new.function());
            let bytes = new(length + 1).cast::<u8>();
            bytes.copy_from_nonoverlapping(text.as_ptr().cast(), length + 1);
            result.write(Text { bytes, length, capacity: length });
            return result;
        };
        real.function::<unsafe extern "C-unwind" fn(*mut Text, *const c_char) -> *mut Text>()(
            result, name,
        )
    }
}
