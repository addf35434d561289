//! Events: what a hook saw.
//!
//! A release is recorded before the real call and an allocation after it. Otherwise another
//! thread could be given an address while our books still show it as taken.

use serde::{Deserialize, Serialize};

use crate::context::{Context, ContextId};
use crate::gpu;
use crate::module::{Fact, Weight};
use crate::pool::{Pool, PoolKind};
use crate::record::How;
use crate::resident::Heap;
use crate::shape::Shape;
use crate::steps::Signal;

/// Tells a thread from the other live threads of its process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ThreadToken(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event<'a> {
    Allocate {
        pool: Pool,
        address: u64,
        size: u64,
        context: ContextId,
    },
    /// Ends the block that starts at `address`, on whichever device it lies.
    Release {
        kind: PoolKind,
        address: u64,
    },
    /// An allocation in a pool of tensors.
    Tensor {
        pool: Pool,
        address: u64,
        size: u64,
        context: ContextId,
        shape: Option<Shape>,
    },
    /// `by` is the operator that is running, or the root.
    TensorRelease {
        kind: PoolKind,
        address: u64,
        by: ContextId,
    },
    /// The release that follows is the work of Python's collector of cycles.
    Collected {
        kind: PoolKind,
        address: u64,
    },
    /// A look has found the block at `address`, of which it saw so many bytes in use.
    Held {
        address: u64,
        path: ContextId,
        used_bytes: u64,
    },
    /// So many bytes of the tensor at `address` go into a model.
    Input {
        address: u64,
        bytes: u64,
    },
    /// An operator, a module or a mark begins.
    Call(ContextId),
    Return(ContextId),
    /// A release that the thread can still undo, for a call that may fail (`realloc`).
    Lift {
        kind: PoolKind,
        address: u64,
        thread: ThreadToken,
    },
    /// Lifts all that lies in a range of addresses, cutting the blocks at its edges.
    LiftRange {
        kind: PoolKind,
        address: u64,
        size: u64,
        thread: ThreadToken,
    },
    /// Undoes the thread's latest lift.
    Restore {
        thread: ThreadToken,
    },
    /// An allocation that counts only if the thread's latest lift took something: `mremap`
    /// cannot tell whether it moved an anonymous mapping or a file's.
    Reallocate {
        pool: Pool,
        address: u64,
        size: u64,
        context: ContextId,
        thread: ThreadToken,
    },
    /// Defines the next `NameId`.
    Name(&'a [u8]),
    /// Defines the next `ContextId`.
    Context(Context),
    Tick(Signal),
    /// The script is over and the interpreter is about to tear itself down.
    ScriptEnd,
    Note(Note),
}

/// The events that are rare enough for their size and speed not to matter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Note {
    Blind(BlindSpot),
    Gpu(gpu::Identity),
    OutOfMemory(gpu::Failure),
    Retry {
        request: gpu::Request,
        withdraws: bool,
    },
    /// The request's out-of-memory error is about to be recorded again, with more detail.
    Withdrawn(gpu::Request),
    /// torch has put a tensor into the reserved block at `address`, which is thus one of its
    /// segments. The block moves to `context`, which says so.
    Segment {
        address: u64,
        context: ContextId,
    },
    /// The program has waited for a child of its own, which ended in this way.
    ChildEnded {
        pid: u32,
        how: How,
    },
    Module(ContextId, Fact),
    Weight {
        address: u64,
        weight: Weight,
    },
    LookEnds {
        is_far: bool,
        took_ns: u64,
    },
    Heap(Heap),
}

/// Something that the shim could not see in a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum BlindSpot {
    /// A Python whose layout is unknown or failed its check: no stacks.
    UnknownPython,
    /// A torch without the operator callback that we know: no operators, no steps.
    UnknownTorch,
    /// Another allocator comes before the shim: no heap.
    ForeignMalloc,
    /// The table of contexts is full: new stacks are not told apart.
    ContextsFull,
    /// torch uses stream-ordered allocation: the driver's pool keeps freed memory, and we see only
    /// the blocks.
    PoolCache,
    /// Managed memory counts as reserved, but the driver decides how much of it is on the GPU.
    Managed,
    /// A function of the CUDA driver could not be wrapped: what it allocates is missing.
    UnknownDriver,
    /// A torch whose tensors are not laid out as we know: no parameters, no shapes of modules.
    UnknownTensors,
    /// A torch whose scopes are not laid out as we know: backward is not tied to forward.
    UnknownGraph,
    /// Native stacks were asked for, but the C library cannot say where code lies.
    NoUnwinding,
    /// `MEMSHIM_HEAP=sampled`, and `off`.
    HeapSampled,
    HeapOff,
    /// As `PoolCache`, for a library other than torch. torch's own cache is still seen.
    LibraryPoolCache,
    /// Python has an allocator of its own for all sizes, such as mimalloc. Its large objects are
    /// in the `python` pool, and not in the heap.
    PythonBypassesMalloc,
    /// The same in a Python that the shim cannot read: its objects are in no pool.
    PythonMemoryUnseen,
    /// Python was already running when the shim found it. Older blocks have no Python stack.
    PythonFoundLate,
    /// A thread switched between stacks, as greenlets do, inside a module or an operator.
    SwitchedStacks,
    /// The kernel gives only the total of resident memory, as gVisor does.
    NoResidentDetail,
    /// One that a newer memshim added.
    Unknown,
}

impl BlindSpot {
    pub const ALL: [Self; 19] = [
        Self::UnknownPython,
        Self::UnknownTorch,
        Self::ForeignMalloc,
        Self::ContextsFull,
        Self::PoolCache,
        Self::Managed,
        Self::UnknownDriver,
        Self::UnknownTensors,
        Self::UnknownGraph,
        Self::NoUnwinding,
        Self::HeapSampled,
        Self::HeapOff,
        Self::LibraryPoolCache,
        Self::PythonBypassesMalloc,
        Self::PythonMemoryUnseen,
        Self::PythonFoundLate,
        Self::SwitchedStacks,
        Self::NoResidentDetail,
        Self::Unknown,
    ];
}
