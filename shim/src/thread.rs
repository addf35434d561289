//! What the shim knows about the current thread.
//!
//! Rust's `thread_local!` in a shared library goes through `__tls_get_addr`, which can call
//! malloc. This is initial-exec storage instead: a fixed offset from the thread pointer. It comes
//! out of every thread's stack, so it is kept small.

use std::cell::Cell;
use std::sync::atomic::{Ordering, compiler_fence};

use memshim_trace::context::ContextId;

use crate::context::native::Stack;
use crate::context::torch::backward::Maker;
use crate::context::torch::operator::OpenOperators;
use crate::hooks::{CudaThread, NextShape};
use crate::recording::{Place, Stamps};

/// A new thread's copy is all zeros, so that must be valid for every field.
pub struct Thread {
    /// An event is being recorded. A signal handler that allocates now must not record too.
    pub busy: Flag,
    /// The real allocator is running: what it maps is its own, and is counted as its blocks.
    pub in_allocator: Flag,
    /// A tensor allocator is running.
    pub backing: Flag,
    /// A block is growing or memory is being mapped, which happens in some rounds of a loop only.
    pub by_chance: Flag,
    /// The latest heap block recorded, so that `new` can tell whether malloc has seen its block.
    pub last_allocated: Cell<usize>,
    /// The block that `delete` has recorded and that `free` must therefore pass over.
    pub deleting: Cell<usize>,
    /// The CPU tensor that was just recorded, so that torch's report of it can be passed over.
    pub last_tensor: Cell<usize>,
    pub cuda: CudaThread,
    /// The shim is allocating for a table that it can do without.
    pub allocation_may_fail: Flag,
    pub stamps: Stamps,
    pub place: Place,
    pub operators: OpenOperators,
    /// The innermost module that is running, or whose backward pass is; else the root.
    pub module: Cell<ContextId>,
    /// How many calls of modules are open.
    pub module_depth: Cell<u32>,
    /// A DataLoader is fetching a batch.
    pub loading: Cell<bool>,
    /// The latest stack was inside an optimizer's step, and so many of its scopes are open.
    pub stepping: Cell<bool>,
    pub step_depth: Cell<u32>,
    /// What made the latest node of a backward pass, and how many nodes have run.
    pub last_maker: Cell<Maker>,
    pub nodes_run: Cell<u32>,
    pub next_shape: NextShape,
    /// Until the next small block gets a native stack.
    pub bytes_to_sample: Cell<u64>,
    /// Until the next is a sample of the heap, and whether that has been drawn yet.
    pub heap_bytes_to_sample: Cell<u64>,
    pub samples_heap: Cell<bool>,
    pub stack: Stack,
}

std::arch::global_asm!(
    ".pushsection .tbss, \"awT\", @nobits",
    ".globl memshim_thread",
    ".hidden memshim_thread",
    ".balign {align}",
    "memshim_thread: .zero {size}",
    ".popsection",
    align = const align_of::<Thread>(),
    size = const size_of::<Thread>(),
);

impl Thread {
    /// `Thread` is not `Sync`, so the reference cannot leave the thread that it lives with.
    #[inline(always)]
    pub fn current() -> &'static Self {
        let address: *const Self;
        // SAFETY: the thread pointer plus the loader's offset is this thread's copy, which has
        // the size and alignment of `Thread` and starts as zeros.
        unsafe {
            std::arch::asm!(
                "mov {0}, qword ptr fs:[0]",
                "add {0}, qword ptr [rip + memshim_thread@GOTTPOFF]",
                out(reg) address,
                options(pure, nomem, nostack),
            );
            &*address
        }
    }

    /// After a fork, the contexts are the parent's.
    pub fn forget_contexts(&self) {
        self.operators.forget_contexts();
        self.module.take();
        self.last_maker.take();
    }
}

pub struct Flag(Cell<bool>);

impl Flag {
    #[inline(always)]
    pub fn is_set(&self) -> bool {
        self.0.get()
    }

    /// Sets the flag until the guard is dropped, which a C++ exception does too.
    #[inline(always)]
    pub fn raise(&self) -> Raised<'_> {
        let before = self.0.replace(true);
        // A signal handler must see the flag before it can see what the flag guards.
        compiler_fence(Ordering::SeqCst);
        Raised { flag: self, before }
    }
}

pub struct Raised<'a> {
    flag: &'a Flag,
    before: bool,
}

impl Drop for Raised<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        compiler_fence(Ordering::SeqCst);
        self.flag.0.set(self.before);
    }
}
