//! Follows DataLoaders. Their own scope cannot tell a batch from the end of the data.

use std::sync::OnceLock;

use crate::context::python::objects::{Object, Objects, Vectorcall};
use crate::context::steps;
use crate::recording;
use crate::thread::Thread;

static REAL: OnceLock<Vectorcall> = OnceLock::new();

pub fn is_wrapped() -> bool {
    REAL.get().is_some()
}

pub fn wrap(objects: Objects, iterator: Object) -> Option<()> {
    objects.wrap(objects.attribute(iterator, c"__next__")?, next, |real| _ = REAL.set(real))
}

unsafe extern "C-unwind" fn next(
    function: Object,
    arguments: *const Object,
    count: usize,
    keywords: Option<Object>,
) -> Option<Object> {
    let was_loading = Thread::current().loading.replace(true);
    if !was_loading {
        recording::with_pen(None, steps::batch_done);
    }
    // SAFETY: Python's own call, passed on to the function that it meant.
    let batch = unsafe { REAL.get()?(function, arguments, count, keywords) };
    Thread::current().loading.set(was_loading);
    if batch.is_some() && !was_loading {
        recording::with_pen(None, |pen| {
            steps::batch_taken(pen);
            true
        });
    }
    batch
}
