//! Swaps the driver's functions for ours as they are looked up.
//!
//! Almost nothing is linked to the driver: libraries ask `dlsym` or `cuGetProcAddress` for a
//! pointer. One name can give different pointers, by version and by kind of stream, so each
//! function has several wrappers, and each wrapper stands for one real pointer.

use std::ffi::{CStr, c_char, c_uint, c_void};
use std::ops::Range;

use memshim_trace::coverage::BlindSpot;

use super::accounting::{self, Call};
use super::caller::Caller;
use super::devices::DRIVER_LIBRARY;
use super::status::{SUCCESS, Status};
use crate::record;
use crate::sys::loader;
use crate::sys::symbols::{Lazy, Symbol};

const SLOTS: usize = 5;

pub struct Function {
    exported_name: &'static CStr,
    base_name: &'static CStr,
    versions: Range<c_uint>,
    /// The first wrapper is our export, for programs that are linked to the driver.
    wrappers: [unsafe extern "C" fn(); SLOTS],
    real: [Lazy; SLOTS],
}

impl Function {
    pub const fn new(
        exported_name: &'static CStr,
        base_name: &'static CStr,
        versions: Range<c_uint>,
        wrappers: [unsafe extern "C" fn(); SLOTS],
    ) -> Self {
        Self { exported_name, base_name, versions, wrappers, real: [const { Lazy::new() }; SLOTS] }
    }

    pub fn real(&self, slot: usize) -> Option<Symbol> {
        self.real.get(slot)?.get(|| loader::hinted(self.exported_name, DRIVER_LIBRARY))
    }

    fn wrapper_for(&self, real: Symbol) -> Option<*mut c_void> {
        let mut slots = self.wrappers.iter().zip(&self.real).skip(1);
        slots
            .find(|(_, taken)| taken.get_or_set(real) == real)
            .map(|(wrapper, _)| *wrapper as *mut c_void)
    }
}

/// Whether a look-up of `name` should get a wrapper. torch's allocator always does, since
/// expandable segments are made of nothing else.
pub fn wants_to_wrap(
    functions: &[&Function],
    name: &CStr,
    caller: impl FnOnce() -> &'static Caller,
) -> bool {
    name.to_bytes().starts_with(b"cu")
        && functions
            .iter()
            .any(|function| name == function.exported_name || name == function.base_name)
        && (accounting::records_driver_calls() || caller().is_torch())
}

/// Returns the pointer to hand out in place of `real`. `version` is `None` if `name` is an exported
/// name.
pub fn wrap(
    functions: &[&Function],
    name: &CStr,
    version: Option<c_uint>,
    real: *mut c_void,
) -> *mut c_void {
    // One look-up can pass two of our hooks.
    if real.is_null() || Symbol(real.addr()).is_ours() {
        return real;
    }
    let function = functions.iter().find(|function| match version {
        Some(version) => name == function.base_name && function.versions.contains(&version),
        None => name == function.exported_name,
    });
    let wrapper = function.and_then(|function| function.wrapper_for(Symbol(real.addr())));
    // Libraries also fetch the 32-bit functions of CUDA 3.1, and never call them.
    if wrapper.is_none() && (function.is_some() || version.is_some_and(|version| version >= 14_000))
    {
        record::blind(BlindSpot::UnknownDriver);
    }
    wrapper.unwrap_or(real)
}

/// Puts our wrapper in place of the driver's function that a look-up has found.
///
/// # Safety
/// If `status` is a success, `name` is a C string and `result` has been written.
pub unsafe fn hand_out(
    functions: &[&Function],
    call: Call,
    status: Status,
    name: *const c_char,
    result: *mut *mut c_void,
    version: Option<c_uint>,
) -> Status {
    // SAFETY: both pointers are used only after a success, when the caller vouches for them.
    unsafe {
        if status == SUCCESS && wants_to_wrap(functions, CStr::from_ptr(name), || call.caller()) {
            let version = version.or_else(|| runtime_version(call.caller()));
            *result = version.map_or(*result, |version| {
                wrap(functions, CStr::from_ptr(name), Some(version), *result)
            });
        }
    }
    status
}

fn runtime_version(caller: &Caller) -> Option<c_uint> {
    let (ask, mut version) = (caller.runtime(c"cudaRuntimeGetVersion")?, 0);
    // SAFETY: this is the function's signature, and `version` is valid to write.
    let status =
        unsafe { ask.function::<unsafe extern "C" fn(*mut c_uint) -> Status>()(&mut version) };
    (status == SUCCESS).then_some(version)
}
