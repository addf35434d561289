//! Python's collector of cycles: whether it is running, and the objects that it tracks.
//!
//! Its state is found from a new object, whose list begins there, and not by an offset.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize};

use super::{Gil, Object, layout};
use crate::sys::peek::{read, try_word};

/// What comes before a tracked object: the next of its list, and the previous.
pub const HEADER_BYTES: usize = 16;
const GENERATIONS: usize = 3;
const GENERATION_BYTES: usize = 24;

/// The flag is followed by `gc.garbage` and `gc.callbacks`, this far behind the first generation.
const GARBAGE: std::ops::Range<usize> = 160..256;

static NEVER: AtomicU32 = AtomicU32::new(0);
static RUNNING: AtomicPtr<u32> = AtomicPtr::new(NEVER.as_ptr());
static YOUNGEST: AtomicUsize = AtomicUsize::new(0);

/// Call it once, with the collector off.
pub fn locate(gil: Gil<'_>) -> Option<()> {
    let api = &gil.python.api;
    // SAFETY: a new list is tracked, and the last of the youngest generation. It is ours to free.
    let head = unsafe {
        let list = gil.checked((api.PyList_New)(0))?;
        let head = read::<usize>(list.address() - HEADER_BYTES, 0) & !3;
        (api.Py_DecRef)(list);
        head
    };
    let is_list = |at: usize| {
        try_word(head, at).and_then(|object| try_word(object, layout::OBJECT_TYPE))
            == Some(gil.bind(api.PyList_Type).address())
    };
    let garbage = GARBAGE.step_by(8).find(|at| is_list(*at) && is_list(at + 8))?;
    let is_ring = |head: usize| {
        try_word(head, 0)
            .and_then(|next| try_word(next & !3, 8))
            .is_some_and(|back| back & !3 == head)
    };
    (0..GENERATIONS).all(|index| is_ring(head + index * GENERATION_BYTES)).then_some(())?;
    YOUNGEST.store(head, Relaxed);
    RUNNING.store((head + garbage - 8) as *mut u32, Relaxed);
    Some(())
}

/// Call it before the interpreter's state is freed.
pub fn forget() {
    RUNNING.store(NEVER.as_ptr(), Relaxed);
    YOUNGEST.store(0, Relaxed);
}

#[inline(always)]
pub fn is_running() -> bool {
    // SAFETY: the pointer is to an `int` that lives until `forget`. A stale value does no harm.
    unsafe { RUNNING.load(Relaxed).read_volatile() != 0 }
}

/// The newest `count` objects of each generation. No object may be made or freed meanwhile.
pub fn newest(_: Gil<'_>, count: usize) -> impl Iterator<Item = Object<'_>> {
    let youngest = Some(YOUNGEST.load(Relaxed)).filter(|head| *head != 0 && !is_running());
    let heads = youngest
        .into_iter()
        .flat_map(|head| (0..GENERATIONS).map(move |index| head + index * GENERATION_BYTES));
    heads.flat_map(move |head| {
        // SAFETY: outside a collection each list is a ring of live objects, and the GIL guards it.
        let previous =
            move |at: &usize| Some(unsafe { read::<usize>(*at, 8) } & !3).filter(|at| *at != head);
        let headers = std::iter::successors(previous(&head), previous).take(count);
        // SAFETY: as above.
        headers.filter_map(|header| unsafe { Object::at(header + HEADER_BYTES) })
    })
}
