//! The state of the recording in this process.
//!
//! It is reached through a page that the kernel wipes in a fork child. The child therefore never
//! touches its parent's ring, nor a lock that some other thread held at the fork: it simply
//! starts afresh.

use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64};

use memshim_spool::RingFile;
use memshim_trace::ring::clock::Clock;
use rustix::mm::Advice;

use super::heap_books::HeapBooks;
use super::samples::Samples;
use super::seats::Seats;
use super::stamps::Alone;
use crate::context::Table;
use crate::context::native::Native;
use crate::context::steps::Steps;
use crate::context::torch::backward::Graph;
use crate::context::torch::modules::Models;
use crate::run::Run;

pub struct Process {
    pub clock: Clock,
    pub alone: Alone,
    pub run: &'static Run,
    pub file: RingFile,
    pub seats: Seats,
    pub contexts: Mutex<Table>,
    pub script_ended: AtomicBool,
    /// Whether events may take the way of `quick`.
    pub is_quick: AtomicBool,
    pub graph: Graph,
    pub models: Mutex<Models>,
    pub steps: Steps,
    pub native: Native,
    pub samples: Samples,
    /// Python has been asked to make a call, and has not made it yet.
    pub look_is_pending: AtomicBool,
    pub(super) heap_books: HeapBooks,
    pub cuda: crate::hooks::CudaState,
    /// A bit for each that has been recorded.
    pub(super) blind_spots: AtomicU32,
    /// The recorder's heartbeat when a thread last gave up waiting for it.
    pub(super) gave_up_at: AtomicU64,
}

#[repr(align(4096))]
struct WipedPage {
    process: AtomicPtr<Process>,
    /// This process has had its one try at joining the run.
    tried: AtomicBool,
}

static PAGE: WipedPage =
    WipedPage { process: AtomicPtr::new(null_mut()), tried: AtomicBool::new(false) };

impl Process {
    pub(super) const NEVER_GAVE_UP: u64 = u64::MAX;

    /// `None` if this process is not being recorded, or not yet.
    #[inline(always)]
    pub fn current() -> Option<&'static Self> {
        // SAFETY: the pointer is null or comes from `start`, which leaks it.
        unsafe { PAGE.process.load(Acquire).as_ref() }
    }

    /// True for the first caller in each process.
    pub fn may_try() -> bool {
        !PAGE.tried.load(Relaxed) && !PAGE.tried.swap(true, Relaxed)
    }

    pub fn start(run: &'static Run, file: RingFile) -> &'static Self {
        // SAFETY: the page holds nothing but `PAGE`, for which all zeros is the first state. On a
        // kernel before 4.14 the call fails, and `forget_parent` has to do.
        _ = unsafe {
            rustix::mm::madvise((&raw const PAGE).cast_mut().cast(), 4096, Advice::LinuxWipeOnFork)
        };
        let process = Box::leak(Box::new(Self {
            clock: run.control.manifest.clock,
            alone: Alone::default(),
            run,
            file,
            seats: Seats::new(),
            contexts: Mutex::default(),
            script_ended: AtomicBool::new(false),
            is_quick: AtomicBool::new(!run.native_everywhere),
            graph: Graph::default(),
            models: Mutex::default(),
            steps: Steps::default(),
            native: Native::new(),
            samples: Samples::default(),
            look_is_pending: AtomicBool::new(false),
            heap_books: HeapBooks::default(),
            cuda: Default::default(),
            blind_spots: AtomicU32::new(0),
            gave_up_at: AtomicU64::new(Self::NEVER_GAVE_UP),
        }));
        PAGE.process.store(process, Release);
        process
    }

    pub fn stop() {
        PAGE.process.store(null_mut(), Release);
    }

    /// In a fork child, does by hand what the kernel may not have done.
    pub fn forget_parent() {
        if Self::current().is_none_or(|process| !process.is_this_process()) {
            Self::stop();
            PAGE.tried.store(false, Relaxed);
        }
    }

    /// Tells the recorder how much of the process's memory is the shim's.
    pub fn publish_table_bytes(&self) {
        self.file.set_table_bytes(crate::allocator::used_bytes() as u64);
    }

    /// False in a vfork child, which shares its parent's memory.
    pub fn is_this_process(&self) -> bool {
        rustix::process::getpid().as_raw_nonzero().get() as u32 == self.file.identity.pid
    }
}
