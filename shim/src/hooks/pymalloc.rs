//! Python's small objects, sampled in front of its allocator.
//!
//! They come from arenas of 1 MiB, and the line that opens an arena is rarely the one that fills
//! it. Recording each would cost too much, so one is taken for every 32 KiB that are allocated, and
//! stands for that much until it is freed.
//!
//! Python's usual allocator gives larger objects to malloc. mimalloc serves all sizes by itself, so
//! with it the large ones are recorded here too.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use memshim_trace::coverage::BlindSpot;
use memshim_trace::pool::{Pool, PoolKind, SAMPLE_BYTES};

use crate::context::python::objects::Objects;
use crate::recording::{self, Process, samples};
use crate::symbols;
use crate::thread::Thread;

/// Python gives larger requests to malloc, where they are recorded exactly.
const LARGEST_BYTES: usize = 512;

/// Where Python does not use malloc, a block of this size is recorded as itself.
const EXACT_BYTES: usize = SAMPLE_BYTES as usize / 2;

/// What Python's debug hooks put in front of an object, within its block of the heap.
static HEADER_BYTES: AtomicUsize = AtomicUsize::new(0);

/// `PYMEM_DOMAIN_MEM` and `PYMEM_DOMAIN_OBJ`.
const DOMAINS: [c_int; 2] = [1, 2];

/// `PyMemAllocatorEx`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Allocator {
    context: usize,
    malloc: unsafe extern "C" fn(usize, usize) -> *mut c_void,
    calloc: unsafe extern "C" fn(usize, usize, usize) -> *mut c_void,
    realloc: unsafe extern "C" fn(usize, *mut c_void, usize) -> *mut c_void,
    free: unsafe extern "C" fn(usize, *mut c_void),
}

/// `PyObjectArenaAllocator`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Arenas {
    context: usize,
    allocate: unsafe extern "C" fn(usize, usize) -> *mut c_void,
    free: usize,
}

static REAL: [OnceLock<Allocator>; 2] = [const { OnceLock::new() }; 2];
static REAL_ARENAS: OnceLock<Arenas> = OnceLock::new();

/// The GIL guards these, so they are only loaded and stored.
static BYTES_TO_SAMPLE: AtomicUsize = AtomicUsize::new(SAMPLE_BYTES as usize);
static RANDOM: AtomicU64 = AtomicU64::new(1);

/// Python allows a wrapper to be put in place at any time, as long as it calls what was there.
pub fn install(_: Objects) -> Option<()> {
    type Access<T> = unsafe extern "C" fn(c_int, *mut T);
    let names = [
        c"PyMem_GetAllocator",
        c"PyMem_SetAllocator",
        c"PyObject_GetArenaAllocator",
        c"PyObject_SetArenaAllocator",
    ];
    let (process, [get, set, get_arenas, set_arenas]) =
        (Process::current()?, names.map(symbols::global));
    // SAFETY: these are the functions' declarations, the getters fill in the whole structure, and
    // the caller has the GIL. Each wrapper's context is that of the allocator that it wraps.
    unsafe {
        for (domain, real) in DOMAINS.into_iter().zip(&REAL) {
            let mut before = std::mem::MaybeUninit::uninit();
            get?.function::<Access<Allocator>>()(domain, before.as_mut_ptr());
            let real = real.get_or_init(|| before.assume_init());
            let mut wrapper = if process.run.heap_is_bypassed || real.uses_malloc() {
                Allocator::wrapping::<false>(real)
            } else {
                recording::blind_for_good(BlindSpot::PythonBypassesMalloc);
                Allocator::wrapping::<true>(real)
            };
            set?.function::<Access<Allocator>>()(domain, &mut wrapper);
        }
        let mut before = std::mem::MaybeUninit::uninit();
        get_arenas?.function::<unsafe extern "C" fn(*mut Arenas)>()(before.as_mut_ptr());
        let before = *REAL_ARENAS.get_or_init(|| before.assume_init());
        set_arenas?.function::<unsafe extern "C" fn(&Arenas)>()(&Arenas {
            allocate: allocate_arena,
            ..before
        });
    }
    Some(())
}

impl Allocator {
    fn wrapping<const ALL_SIZES: bool>(real: &'static Self) -> Self {
        Self {
            context: std::ptr::from_ref(real).addr(),
            malloc: malloc::<ALL_SIZES>,
            calloc: calloc::<ALL_SIZES>,
            realloc: realloc::<ALL_SIZES>,
            free,
        }
    }

    /// Tries a large block, and notes how far into its block of the heap it lies.
    ///
    /// # Safety
    /// The thread has the GIL.
    unsafe fn uses_malloc(&self) -> bool {
        let last_allocated = &Thread::current().last_allocated;
        last_allocated.set(0);
        // SAFETY: these are Python's own functions, and the block is not used.
        let block = unsafe { (self.malloc)(self.context, 8 * LARGEST_BYTES) };
        let heap_block = last_allocated.get();
        // SAFETY: as above.
        unsafe { (self.free)(self.context, block) };
        if let Some(header_bytes @ ..=64) = block.addr().checked_sub(heap_block) {
            HEADER_BYTES.store(header_bytes, Relaxed);
        }
        heap_block != 0
    }
}

/// The block of the heap in which Python's allocator has put a large block of its own.
pub fn heap_block_of(address: usize) -> usize {
    address.wrapping_sub(HEADER_BYTES.load(Relaxed))
}

/// An arena's bytes are those of the objects in it.
unsafe extern "C" fn allocate_arena(context: usize, size: usize) -> *mut c_void {
    let _backing = Thread::current().backing.raise();
    // SAFETY: Python's own call, passed on to the function that it meant.
    REAL_ARENAS.get().map_or(std::ptr::null_mut(), |real| unsafe { (real.allocate)(context, size) })
}

/// # Safety
/// `context` is what `install` gave the wrapper.
#[inline(always)]
unsafe fn real(context: usize) -> &'static Allocator {
    // SAFETY: it is the address of one of `REAL`.
    unsafe { &*(context as *const Allocator) }
}

unsafe extern "C" fn malloc<const ALL_SIZES: bool>(context: usize, size: usize) -> *mut c_void {
    // SAFETY: Python's own call, passed on to the allocator that it meant.
    allocate::<ALL_SIZES>(size, move || unsafe {
        (real(context).malloc)(real(context).context, size)
    })
}

unsafe extern "C" fn calloc<const ALL_SIZES: bool>(
    context: usize,
    count: usize,
    size: usize,
) -> *mut c_void {
    // SAFETY: Python's own call, passed on to the allocator that it meant.
    allocate::<ALL_SIZES>(count.saturating_mul(size), move || unsafe {
        (real(context).calloc)(real(context).context, count, size)
    })
}

unsafe extern "C" fn realloc<const ALL_SIZES: bool>(
    context: usize,
    block: *mut c_void,
    size: usize,
) -> *mut c_void {
    if samples::may_be_one(block.addr()) {
        forget(block);
    }
    // SAFETY: Python's own call, passed on to the allocator that it meant.
    allocate::<ALL_SIZES>(size, move || unsafe {
        (real(context).realloc)(real(context).context, block, size)
    })
}

unsafe extern "C" fn free(context: usize, block: *mut c_void) {
    #[cold]
    #[inline(never)]
    unsafe fn free_sample(context: usize, block: *mut c_void) {
        forget(block);
        // SAFETY: as below.
        unsafe { (real(context).free)(real(context).context, block) }
    }

    // SAFETY: Python's own call, passed on to the allocator that it meant.
    unsafe {
        if samples::may_be_one(block.addr()) {
            return free_sample(context, block);
        }
        (real(context).free)(real(context).context, block)
    }
}

#[inline(always)]
fn allocate<const ALL_SIZES: bool>(size: usize, real: impl FnOnce() -> *mut c_void) -> *mut c_void {
    if ALL_SIZES && size >= EXACT_BYTES {
        let block = real();
        if !block.is_null() {
            recording::sample(Pool::PYTHON, block.addr(), size);
        }
        return block;
    }
    // Python rounds up to 16 bytes.
    let bytes = if ALL_SIZES || size <= LARGEST_BYTES { (size + 15) & !15 } else { 0 };
    match BYTES_TO_SAMPLE.load(Relaxed).checked_sub(bytes) {
        Some(left) => {
            BYTES_TO_SAMPLE.store(left, Relaxed);
            real()
        }
        None => sample(bytes, real),
    }
}

#[cold]
#[inline(never)]
fn sample(bytes: usize, real: impl FnOnce() -> *mut c_void) -> *mut c_void {
    let chance = RANDOM.load(Relaxed).wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
    RANDOM.store(chance, Relaxed);
    let gap = samples::next_gap(chance) as usize;
    BYTES_TO_SAMPLE.store(BYTES_TO_SAMPLE.load(Relaxed) + gap - bytes, Relaxed);

    let thread = Thread::current();
    thread.last_allocated.set(0);
    let block = real();
    // Under PYTHONMALLOC=malloc, it has just been recorded in the heap.
    if !block.is_null() && block.addr().wrapping_sub(thread.last_allocated.get()) > 64 {
        let _by_chance = thread.by_chance.raise();
        recording::sample(Pool::PYTHON, block.addr(), SAMPLE_BYTES as usize);
    }
    block
}

fn forget(block: *mut c_void) {
    recording::release_sample(PoolKind::Python, block.addr());
}
