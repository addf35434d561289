//! Registers for torch's scopes (`at::RecordFunction`) through `at::addGlobalCallback`.

use std::ffi::{CStr, c_char};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use memshim_trace::coverage::BlindSpot;

use super::{backward, marks, operator};
use crate::{recording, symbols};

const ADD_CALLBACK: &CStr = c"_ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE";
const NAME_OF: &CStr = c"_ZNK2at14RecordFunction4nameEv";

/// `at::RecordScope`.
pub const OPERATOR_SCOPE: u8 = 0;
pub const BACKWARD_SCOPE: u8 = 1;
const USER_SCOPE: u8 = 7;

/// The address of an `at::RecordFunction`, which lives from a scope's start to its end.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Call(pub usize);

/// `at::RecordFunctionCallback`, the same from torch 2.0 to 2.16.
#[repr(C)]
struct Callback {
    /// Returns a `unique_ptr`, which the ABI passes back through a hidden first argument.
    start: extern "C" fn(&mut usize, Call) -> &mut usize,
    end: Option<extern "C" fn(Call, usize)>,
    sampling: f64,
    scopes: [bool; 10],
    /// Whether we need inputs, outputs and ids, then padding.
    needs: [bool; 6],
}

static NAME: OnceLock<unsafe extern "C" fn(Call) -> *const c_char> = OnceLock::new();
static TRIED: AtomicBool = AtomicBool::new(false);

/// Call it whenever torch shows itself. An operator that is running at the first call goes unnamed.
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
    if register().is_none() {
        recording::blind_for_good(BlindSpot::UnknownTorch);
    }
}

fn register() -> Option<()> {
    let [add, name] = [ADD_CALLBACK, NAME_OF].map(symbols::other);
    let callback = |start, end, wanted: u8| {
        let scopes = std::array::from_fn(|scope| scope == usize::from(wanted));
        Callback { start, end, sampling: 1.0, scopes, needs: [false; 6] }
    };
    // SAFETY: the mangled names fix the signatures, and `Callback` has the layout of torch's class.
    unsafe {
        let add = add?.function::<unsafe extern "C-unwind" fn(Callback) -> u64>();
        NAME.set(name?.function()).ok()?;
        backward::look_up();
        add(callback(operator::start, Some(operator::end), OPERATOR_SCOPE));
        add(callback(backward::start, None, BACKWARD_SCOPE));
        add(callback(marks::start, Some(marks::end), USER_SCOPE));
    }
    crate::hooks::check_scopes();
    Some(())
}

/// The address of our callback for the start of an operator or of a node.
#[inline]
pub fn start_of(scope: u8) -> usize {
    (if scope == OPERATOR_SCOPE {
        operator::start as *const ()
    } else {
        backward::start as *const ()
    })
    .addr()
}

impl Call {
    /// # Safety
    /// The scope has not ended, and the result is not used after it has.
    pub unsafe fn name<'a>(self) -> &'a [u8] {
        // SAFETY: the accessor returns a C string that lives as long as the call.
        NAME.get().map_or(&[], |name| unsafe { CStr::from_ptr(name(self)).to_bytes() })
    }

    /// One that lies on the heap can end at any time, on any thread.
    #[inline(always)]
    pub fn is_on_our_stack(self) -> bool {
        let here = 0u8;
        self.0.wrapping_sub((&raw const here).addr()) < 64 << 10
    }
}
