//! Tracks when torch's allocator serves a private pool: that of a CUDA graph, or a `MemPool`.
//!
//! torch keeps such a pool's segments even when they are empty, so they must not count as its
//! cache. Its allocator has no function to hook for this. A graph's pool is in use while a stream
//! is being captured, and any other between two calls that Python makes into `torch._C`.

use std::cell::Cell;
use std::ffi::CStr;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::status::{SUCCESS, Status};
use crate::abi::cpython::{Builtin, Gil};
use crate::run::Process;
use crate::sys::thread_state::thread_state;
use crate::writer::ProcessLocal;

#[derive(Clone, Copy)]
enum Effect {
    /// The scope may take the requests of any thread.
    Opens,
    OpensForThread,
    Closes,
}

/// The functions of `torch._C` that open or close a scope. No version of torch has all of them.
const FUNCTIONS: [(&CStr, Effect, Builtin); 5] = [
    (c"_cuda_beginAllocateToPool", Effect::Opens, wrapper::<0>),
    (c"_cuda_beginAllocateCurrentStreamToPool", Effect::Opens, wrapper::<1>),
    (c"_cuda_beginAllocateCurrentThreadToPool", Effect::OpensForThread, wrapper::<2>),
    (c"_cuda_endAllocateToPool", Effect::Closes, wrapper::<3>),
    (c"_cuda_endAllocateCurrentStreamToPool", Effect::Closes, wrapper::<4>),
];

static REAL: [OnceLock<Builtin>; FUNCTIONS.len()] = [const { OnceLock::new() }; _];

/// How many scopes are open that may send any thread's tensors to a private pool.
static SHARED_SCOPES: ProcessLocal<AtomicU32> = ProcessLocal::new();

thread_state! {
    /// How many scopes are open that send only this thread's tensors to a private pool.
    fn own_scopes() -> &Cell<u32> = "memshim_private_pools"
}

/// Call it once, when `torch._C` has been imported.
pub fn install_in_python(gil: Gil<'_>) {
    let Some(module) = gil.module(c"torch._C") else { return };
    for ((name, _, wrapper), real) in FUNCTIONS.into_iter().zip(&REAL) {
        if let Some(function) = gil.attribute(module, name) {
            gil.wrap_builtin(function, wrapper, |before| _ = real.set(before));
        }
    }
}

unsafe extern "C-unwind" fn wrapper<const INDEX: usize>(
    first: usize,
    second: usize,
    third: usize,
    fourth: usize,
) -> usize {
    let Some(real) = REAL.get(INDEX).and_then(OnceLock::get) else { return 0 };
    // SAFETY: Python's own call, passed on to the function that it meant.
    let result = unsafe { real(first, second, third, fourth) };
    let own = own_scopes();
    // A call that has raised an exception returns null, and has no effect.
    match FUNCTIONS.get(INDEX).filter(|_| result != 0).map(|(_, effect, _)| effect) {
        Some(Effect::OpensForThread) => own.set(own.get() + 1),
        Some(Effect::Closes) if own.get() > 0 => own.set(own.get() - 1),
        Some(Effect::Closes) => count_shared_scopes(-1),
        Some(Effect::Opens) => count_shared_scopes(1),
        None => {}
    }
    result
}

fn count_shared_scopes(change: i32) {
    if let Some(process) = Process::current() {
        let count = SHARED_SCOPES.get(&process.recording);
        _ = count.fetch_update(Relaxed, Relaxed, |count| Some(count.saturating_add_signed(change)));
    }
}

pub fn capture_begins(status: Status) -> Status {
    count_shared_scopes((status == SUCCESS).into());
    status
}

/// A capture is over even if it has failed.
pub fn capture_ends(status: Status) -> Status {
    count_shared_scopes(-1);
    status
}

pub fn is_scope_open() -> bool {
    own_scopes().get() > 0
        || Process::current()
            .is_some_and(|process| SHARED_SCOPES.get(&process.recording).load(Relaxed) > 0)
}
