//! Stacks of machine code, for blocks that Python and torch do not explain.
//!
//! Only addresses are recorded, each within its library. The analyzer finds their names.

mod libraries;
mod stack;

use std::sync::{Mutex, PoisonError};

use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{FrameAddress, MustNotAllocateDuringUnwind, Unwinder as _};
use libraries::{Libraries, Library};
pub use libraries::{is_possible, look_up};
use memshim_trace::context::{ContextId, Label};
pub use stack::Stack;

use super::python::Python;
use super::{Cache, cache};
use crate::recording::Pen;
use crate::thread::Thread;

/// A block of this size always gets its stack.
const LARGE_BYTES: usize = 32 << 10;

/// Smaller ones get it once in about so many bytes.
const SAMPLE_BYTES: u64 = 256 << 10;

/// A deeper stack loses its outer frames.
const MAX_DEPTH: usize = 64;

type Unwinder = UnwinderX86_64<&'static [u8], MustNotAllocateDuringUnwind>;

/// One for the process. It is made at the start, since its cache is built on the stack.
pub struct Native(Mutex<State>);

struct State {
    unwinder: Unwinder,
    rules: CacheX86_64<MustNotAllocateDuringUnwind>,
    libraries: Libraries,
}

impl Native {
    pub fn new() -> Self {
        let (unwinder, rules) = (Unwinder::new(), CacheX86_64::new_in());
        Self(Mutex::new(State { unwinder, rules, libraries: Libraries::default() }))
    }
}

/// Adds the native frames to `context`, if a block of this size is to have them.
#[inline(always)]
pub fn extend(pen: &mut Pen<'_>, context: ContextId, size: usize) -> ContextId {
    if pen.process.run.native_everywhere || context == ContextId::ROOT && size >= LARGE_BYTES {
        capture(pen, context, false)
    } else if context == ContextId::ROOT && is_sampled(pen.thread, size) {
        capture(pen, context, true)
    } else {
        context
    }
}

/// Whether a block with no context goes without native frames. If so, it has been counted.
#[inline(always)]
pub fn passes_over(thread: &Thread, size: usize) -> bool {
    let left = thread.bytes_to_sample.get().checked_sub(size as u64).filter(|_| size < LARGE_BYTES);
    left.inspect(|left| thread.bytes_to_sample.set(*left)).is_some()
}

#[inline(always)]
fn is_sampled(thread: &Thread, size: usize) -> bool {
    let (left, is_due) = thread.bytes_to_sample.get().overflowing_sub(size as u64);
    // The stamp's low bits keep the gaps from falling in step with a loop.
    let jitter = || thread.stamps.last.get().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    thread.bytes_to_sample.set(if is_due {
        SAMPLE_BYTES / 2 + jitter() % SAMPLE_BYTES
    } else {
        left
    });
    is_due
}

#[cold]
#[inline(never)]
fn capture(pen: &mut Pen<'_>, context: ContextId, is_sample: bool) -> ContextId {
    let _errno = crate::errno::Keep::new();
    if !is_possible() || !pen.thread.stack.has_room() {
        return context;
    }
    cache::with(pen, |cache, pen| unwind(cache, pen, context, is_sample)).unwrap_or(context)
}

#[inline(never)]
fn unwind(
    cache: &mut Cache,
    pen: &mut Pen<'_>,
    mut context: ContextId,
    is_sample: bool,
) -> Option<ContextId> {
    let (pc, sp, bp): (u64, u64, u64);
    // SAFETY: this only copies three registers.
    unsafe {
        std::arch::asm!(
            "lea rax, [rip]", "mov rcx, rsp", "mov rdx, rbp",
            out("rax") pc, out("rcx") sp, out("rdx") bp,
            options(nomem, nostack, preserves_flags),
        );
    }
    let mut state = pen.process.native.0.lock().unwrap_or_else(PoisonError::into_inner);
    let State { unwinder, rules, libraries } = &mut *state;
    let mut frames = [None::<(Library, u32)>; MAX_DEPTH];
    let (mut slots, mut registers) = (frames.iter_mut(), UnwindRegsX86_64::new(pc, sp, bp));
    let (mut next, mut ours, stack) =
        (Some(FrameAddress::InstructionPointer(pc)), None, &pen.thread.stack);
    // Python's frames stand for all from the interpreter outwards.
    let interpreter = Python::get().filter(|_| context != ContextId::ROOT).map(Python::interpreter);
    let mut is_whole = true;
    while let Some(frame) = next {
        let address = frame.address_for_lookup() as usize;
        let Some(library) = libraries.find(pen, unwinder, address) else { break };
        if interpreter.is_some_and(|code| code.contains(&address)) {
            break;
        }
        if *ours.get_or_insert(library.base) != library.base {
            let Some(slot) = slots.next() else {
                is_whole = false;
                break;
            };
            *slot = Some((library, address.wrapping_sub(library.base) as u32));
        }
        let caller = unwinder.unwind_frame(frame, &mut registers, rules, &mut |at| {
            stack.word(at as usize).ok_or(())
        });
        next = caller.ok().flatten().and_then(FrameAddress::from_return_address);
    }
    drop(state);

    frames.first()?.as_ref()?;
    if is_sample {
        context = cache.child(pen, context, Label::Sampled)?;
    }
    if !is_whole {
        context = cache.child(pen, context, Label::FramesLeftOut)?;
    }
    frames.iter().rev().flatten().try_fold(context, |context, (library, offset)| {
        let Library { path, build_id, .. } = *library;
        cache.child(pen, context, Label::Native { library: path, build_id, offset: *offset })
    })
}
