//! The lists in which torch keeps callbacks: those for one scope, and a thread's own.

use std::ops::RangeInclusive;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::names::real;
use super::scope::{ScopeKind, StartCallback};
use crate::arch::IndirectResult;

/// The start of a `std::optional<at::StepCallbacks>`.
#[repr(C)]
pub struct ScopeCallbacks {
    /// These four fields are a `SmallVector` of pairs of functions.
    begin: usize,
    count: u32,
    capacity: u32,
    pairs: [[usize; 2]; 4],
    rest: [usize; 2],
    is_some: u8,
}

type Answer = IndirectResult<ScopeCallbacks>;

static IS_LAID_OUT: AtomicBool = AtomicBool::new(false);

/// Has torch write the callbacks for a scope of this kind. With no torch, there are none.
///
/// # Safety
/// `answer` has room for a `std::optional<at::StepCallbacks>`.
#[inline(always)]
pub unsafe fn ask(answer: Answer, kind: ScopeKind) {
    type Ask = unsafe extern "C-unwind" fn(Answer, ScopeKind) -> Answer;
    // SAFETY: the mangled name fixes the signature, and there is room for the answer.
    unsafe {
        match real!(step_callbacks) {
            Some(real) => _ = real.function::<Ask>()(answer, kind),
            None => set_none(answer),
        }
    }
}

/// Marks `answer` as having no callbacks.
///
/// # Safety
/// `answer` has not been written yet, or [`has_only`] is true of it. It then needs no destructor.
#[inline(always)]
pub unsafe fn set_none(answer: Answer) {
    // SAFETY: the flag lies within the answer.
    unsafe { (*answer).is_some = 0 };
}

/// Whether `start` is the only callback. It is false until [`check_layout`] has passed.
///
/// # Safety
/// torch has just written `answer`.
#[inline(always)]
pub unsafe fn has_only(answer: Answer, start: StartCallback) -> bool {
    // SAFETY: the caller has promised that torch has written `answer`.
    IS_LAID_OUT.load(Relaxed) && unsafe { looks_like_only(answer, start) }
}

/// # Safety
/// torch has just written `answer`.
#[inline(always)]
unsafe fn looks_like_only(answer: Answer, start: StartCallback) -> bool {
    // SAFETY: the flag is always written, and the vector is if the flag is set.
    unsafe {
        (*answer).is_some == 1
            && (*answer).begin == (&raw const (*answer).pairs).addr()
            && (*answer).count == 1
            && (*answer).pairs[0][0] == start as usize
    }
}

/// Call it once `operator_start` has been registered. Returns whether the layout is as expected.
pub fn check_layout(operator_start: StartCallback) -> bool {
    let [mut some, mut none] = [[usize::MAX; 64]; 2];
    let [some, none] =
        [&mut some, &mut none].map(|words| words.as_mut_ptr().cast::<ScopeCallbacks>());
    // SAFETY: each buffer is several times as large as an answer, and all its bytes have a value.
    let fits = unsafe {
        ask(some, ScopeKind::OPERATOR);
        ask(none, ScopeKind::LITE_INTERPRETER);
        (*none).is_some == 0 && looks_like_only(some, operator_start)
    };
    IS_LAID_OUT.store(fits, Relaxed);
    fits
}

/// `at::RecordFunctionTLS`.
#[repr(C)]
pub struct ThreadCallbacks {
    /// A vector's begin, end and limit.
    own: [usize; 3],
    is_enabled: u8,
}

/// The versions of torch with that layout. No run-time check could detect an added field.
const KNOWN_VERSIONS: RangeInclusive<(u32, u32)> = (2, 0)..=(2, 16);

static CURRENT: OnceLock<unsafe extern "C" fn() -> *const ThreadCallbacks> = OnceLock::new();

/// Returns whether this version's [`ThreadCallbacks`] can be read.
pub fn check_version(version: &str) -> bool {
    let mut numbers = version.split('.').map_while(|number| number.parse().ok());
    let is_known =
        numbers.next().zip(numbers.next()).is_some_and(|own| KNOWN_VERSIONS.contains(&own));
    let current = real!(get_thread_callbacks).filter(|_| is_known);
    // SAFETY: the mangled name fixes the signature.
    current.is_some_and(|current| CURRENT.set(unsafe { current.function() }).is_ok())
}

/// Whether the thread has no callbacks of its own, and `new` has none either.
///
/// # Safety
/// `new` is torch's argument to `set_record_function_tls_`.
#[inline(always)]
pub unsafe fn would_change_nothing(new: *const ThreadCallbacks) -> bool {
    // SAFETY: both pointers lead to a live structure, which is read only in the known versions.
    unsafe {
        let is_plain = |all: *const ThreadCallbacks| {
            let ThreadCallbacks { own: [begin, end, _], is_enabled } = *all;
            begin == end && is_enabled == 1
        };
        CURRENT.get().is_some_and(|current| is_plain(new) && is_plain(current()))
    }
}
