//! Writes events to the ring. This is all that a hook needs.

mod filter;
pub mod heap;
mod heap_books;
mod pen;
mod process;
mod quick;
pub mod samples;
mod seats;
mod stamps;

pub use heap_books::look_up as look_up_heap_books;
pub use pen::Pen;
pub use process::Process;
pub use seats::Place;
pub use stamps::Stamps;
use stamps::Timing;

use std::sync::atomic::{AtomicU32, Ordering};

use memshim_trace::context::ContextId;
use memshim_trace::coverage::BlindSpot;
use memshim_trace::event::{Event, Note, ThreadToken};
use memshim_trace::gpu;
use memshim_trace::pool::{Pool, PoolKind};

use crate::context;
use crate::context::python::collector;
use crate::thread::Thread;

/// A larger block is given its exact time.
const SMALL_BYTES: usize = 64 << 10;

/// Where such blocks have been, so that their release is too.
static LARGE: filter::Filter<512> = filter::Filter::new();

/// Call it after the real allocation.
#[inline(always)]
pub fn allocate(pool: Pool, address: usize, size: usize) {
    with_pen(
        Some(pool.kind),
        #[inline(always)]
        |pen| {
            if size >= SMALL_BYTES {
                LARGE.set(address, true);
            }
            let context = context::of_block(pen, size);
            let event =
                Event::Allocate { pool, address: address as u64, size: size as u64, context };
            let is_small =
                pool == Pool::HEAP && size < SMALL_BYTES && !pen.thread.operators.is_empty();
            pen.write_at(event, if is_small { Timing::Any } else { Timing::Exact })
        },
    );
}

/// Records a block of a pool of which only some are recorded, as if it had `size` bytes.
#[inline(never)]
pub fn sample(pool: Pool, address: usize, size: usize) {
    with_pen(Some(pool.kind), |pen| {
        let context =
            if pool == Pool::HEAP { context::of_block(pen, size) } else { context::current(pen) };
        pen.process.samples.add(pool.kind, address)
            && pen.write(Event::Allocate {
                pool,
                address: address as u64,
                size: size as u64,
                context,
            })
    });
}

/// Call it before the real release of what may be a sample.
#[cold]
#[inline(never)]
pub fn release_sample(kind: PoolKind, address: usize) {
    with_pen(Some(kind), |pen| {
        !pen.process.samples.remove(kind, address) || {
            note_collection(pen, kind, address);
            pen.write(Event::Release { kind, address: address as u64 })
        }
    });
}

/// Call it after the real allocation of a tensor.
pub fn tensor(pool: Pool, address: usize, size: usize) {
    with_pen(Some(pool.kind), |pen| {
        // Compiled code takes its tensors without an operator, from within the one that runs it.
        let running =
            Some(pen.thread.operators.running()).filter(|running| *running != ContextId::ROOT);
        let context = running.unwrap_or_else(|| context::current(pen));
        if size >= SMALL_BYTES {
            LARGE.set(address, true);
        }
        let shape = pen.thread.next_shape.take(address);
        let timing =
            if size < SMALL_BYTES && running.is_some() { Timing::Any } else { Timing::Exact };
        let (address, size) = (address as u64, size as u64);
        pen.write_at(Event::Tensor { pool, address, size, context, shape }, timing)
    });
}

/// Call it before the real release of a tensor.
pub fn release_tensor(kind: PoolKind, address: usize) {
    let by = Thread::current().operators.running();
    let event = Event::TensorRelease { kind, address: address as u64, by };
    let is_small = !LARGE.may_have(address);
    if quick::tensor_released(event, is_small) {
        return;
    }
    with_pen(Some(kind), |pen| {
        note_collection(pen, kind, address);
        pen.write(event)
    });
}

/// Call it before the real release.
#[inline(always)]
pub fn release(kind: PoolKind, address: usize) {
    with_pen(
        Some(kind),
        #[inline(always)]
        |pen| {
            note_collection(pen, kind, address);
            let event = Event::Release { kind, address: address as u64 };
            pen.write(event)
        },
    );
}

#[inline(always)]
fn note_collection(pen: &mut Pen<'_>, kind: PoolKind, address: usize) {
    #[cold]
    #[inline(never)]
    fn note(pen: &mut Pen<'_>, kind: PoolKind, address: usize) {
        pen.write(Event::Collected { kind, address: address as u64 });
    }

    if collector::is_running() {
        note(pen, kind, address);
    }
}

/// Records an event that needs no context. `kind` is the pool that is hurt if it is lost.
#[inline(always)]
pub fn record(kind: Option<PoolKind>, event: Event<'_>) {
    with_pen(
        kind,
        #[inline(always)]
        |pen| pen.write(event),
    );
}

/// An operator has returned.
#[inline]
pub fn returned(context: ContextId) {
    if !quick::in_operator(Event::Return(context)) {
        record(None, Event::Return(context));
    }
}

/// Records a note that says where the program is.
pub fn note(make: impl FnOnce(ContextId) -> Note) {
    with_pen(None, |pen| {
        let note = make(context::current(pen));
        pen.write(Event::Note(note))
    });
}

/// The reserved block at `address`, which the thread has just taken, is a segment of torch's.
pub fn segment(address: usize) {
    let _backing = Thread::current().backing.raise();
    with_pen(Some(PoolKind::CudaReserved), |pen| {
        let context = context::of_block(pen, 0);
        pen.write(Event::Note(Note::Segment { address: address as u64, context }))
    });
}

/// Says, once for each process, that something cannot be seen.
pub fn blind(spot: BlindSpot) {
    let bit = 1 << spot as u32;
    if Process::current()
        .is_some_and(|process| process.blind_spots.fetch_or(bit, Ordering::Relaxed) & bit == 0)
    {
        record(None, Event::Note(Note::Blind(spot)));
    }
}

/// A bit for each blind spot that a fork child has too.
static INHERITED_BLIND_SPOTS: AtomicU32 = AtomicU32::new(0);

/// As [`blind`], for this process and for those that it forks. Recording need not have begun.
pub fn blind_for_good(spot: BlindSpot) {
    INHERITED_BLIND_SPOTS.fetch_or(1 << spot as u32, Ordering::Relaxed);
    blind(spot);
}

/// Call it as a process begins to be recorded.
pub fn record_inherited_blind_spots() {
    let inherited = INHERITED_BLIND_SPOTS.load(Ordering::Relaxed);
    BlindSpot::ALL.into_iter().filter(|spot| inherited >> *spot as u32 & 1 == 1).for_each(blind);
}

pub fn identify_gpu(device: u8, uuid: [u8; 16], name: &[u8]) {
    with_pen(None, |pen| {
        let identity = context::name(pen, name).map(|name| gpu::Identity { device, uuid, name });
        identity.is_some_and(|identity| pen.write(Event::Note(Note::Gpu(identity))))
    });
}

/// A release that is undone if the real call fails.
#[must_use]
pub struct PendingRelease(PoolKind);

impl PendingRelease {
    pub fn block(kind: PoolKind, address: usize) -> Self {
        record(
            Some(kind),
            Event::PendingRelease { kind, address: address as u64, thread: token() },
        );
        Self(kind)
    }

    pub fn range(kind: PoolKind, address: usize, size: usize) -> Self {
        let (address, size) = (address as u64, size as u64);
        record(Some(kind), Event::PendingRangeRelease { kind, address, size, thread: token() });
        Self(kind)
    }

    pub fn restore_if(self, failed: bool) {
        if failed {
            record(Some(self.0), Event::Restore { thread: token() });
        }
    }

    /// Records the memory at its new place, if it was ours to begin with.
    pub fn moved_to(self, pool: Pool, address: usize, size: usize) {
        with_pen(Some(self.0), |pen| {
            let (context, address, size) =
                (context::of_block(pen, size), address as u64, size as u64);
            pen.write(Event::Reallocate { pool, address, size, context, thread: token() })
        });
    }
}

fn token() -> ThreadToken {
    ThreadToken(std::ptr::from_ref(Thread::current()).addr() as u64)
}

/// Lends `write` this thread's pen. An event is counted as lost if it returns false.
#[inline(always)]
pub fn with_pen(kind: Option<PoolKind>, write: impl FnOnce(&mut Pen<'_>) -> bool) {
    let thread = Thread::current();
    let Some(process) = Process::current().or_else(|| crate::run::begin(kind)) else { return };
    if thread.busy.is_set() {
        return process.file.count_lost(kind);
    }
    let _busy = thread.busy.raise();
    let mut seat = process.seats.enter(thread);
    let mut pen = Pen::new(process, thread, &mut seat);
    context::notice_script_end(&mut pen);
    if !write(&mut pen) {
        process.file.count_lost(kind);
    }
}
