//! What a call for CUDA memory means for the pools, whichever API it came through.
//!
//! Only the outermost call of a thread counts: the runtime does its work through the driver, and
//! with both hooked, every block would be seen twice.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use memshim_trace::Map;
use memshim_trace::event::{BlindSpot, Note};
use memshim_trace::gpu::{Failure, Request};
use memshim_trace::pool::{Pool, PoolKind};

use super::caller::{Caller, Role};
use super::{OUT_OF_MEMORY, SUCCESS, Status, driver};
use crate::context::torch;
use crate::recording::{self, Lifted, Process};
use crate::thread::Thread;

/// What one process knows of its CUDA memory.
#[derive(Default)]
pub struct State {
    /// By device: whether it has given this process memory, and so has a context.
    used: [[AtomicBool; 32]; 8],
    expandable: AtomicBool,
    /// The physical memory that this process has created: its pool, and where it is counted.
    handles: Mutex<Map<u64, (Pool, Option<usize>)>>,
}

impl State {
    fn handles(&self) -> MutexGuard<'_, Map<u64, (Pool, Option<usize>)>> {
        self.handles.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn state() -> Option<&'static State> {
    Process::current().map(|process| &process.cuda)
}

fn is_used(device: u8) -> Option<&'static AtomicBool> {
    state()?.used.as_flattened().get(usize::from(device))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Memory {
    Device,
    /// From the driver's pool, in stream order.
    Pooled,
    Managed,
    Pinned,
    /// The program's own host memory, pinned afterwards.
    Registered,
}

/// A hooked call in progress.
#[derive(Clone, Copy)]
pub struct Call {
    caller: &'static Caller,
    to_driver: bool,
    counts: bool,
}

impl Call {
    pub fn to_runtime(caller: &'static Caller) -> Self {
        Self {
            caller,
            to_driver: false,
            counts: !Thread::current().in_cuda.is_set() && state().is_some(),
        }
    }

    pub fn to_driver(caller: &'static Caller) -> Self {
        let wanted = super::records_driver_calls() || caller.is_torch();
        Self { caller, to_driver: true, counts: wanted && Self::to_runtime(caller).counts }
    }

    pub fn caller(self) -> &'static Caller {
        self.caller
    }

    fn run(self, real: impl FnOnce() -> Status) -> Status {
        let thread = Thread::current();
        // What the driver maps for a block is that block, and no mapping of the program's.
        let _inside = self.counts.then(|| (thread.in_cuda.raise(), thread.in_allocator.raise()));
        real()
    }

    fn device(self) -> Option<u8> {
        if self.to_driver { driver::current_device() } else { self.caller.current_device() }
    }

    /// `block` gives the address and the true size, and is called only after a success.
    pub fn allocate(
        self,
        (memory, wanted): (Memory, usize),
        real: impl FnOnce() -> Status,
        block: impl FnOnce() -> (usize, usize),
    ) -> Status {
        let status = self.run(real);
        let _errno = crate::errno::Keep::new();
        match (status, memory) {
            _ if !self.counts => {}
            (SUCCESS, Memory::Pinned | Memory::Registered) => {
                count(Pool::host(PoolKind::Pinned), block(), memory == Memory::Registered);
            }
            (SUCCESS, _) => self.count_on_device(memory, self.device(), block()),
            (OUT_OF_MEMORY, Memory::Device | Memory::Pooled) => {
                self.refused(memory, self.device(), wanted)
            }
            _ => {}
        }
        status
    }

    /// Whether the caller's blocks are whole tensors, of which torch reports nothing.
    fn takes_tensors(self, memory: Memory) -> bool {
        self.caller.role == Role::PlainAllocator
            || (self.caller.is_torch() && memory == Memory::Pooled)
    }

    fn is_caching(self, memory: Memory) -> bool {
        self.caller.is_torch() && !self.takes_tensors(memory)
    }

    fn count_on_device(self, memory: Memory, device: Option<u8>, (address, size): (usize, usize)) {
        if let Some((device, used)) = device.zip(device.and_then(is_used))
            && !used.swap(true, Relaxed)
        {
            driver::identify(device);
        }
        match memory {
            Memory::Pooled => recording::blind(BlindSpot::PoolCache),
            Memory::Managed => recording::blind(BlindSpot::Managed),
            _ => {}
        }
        // Whoever frees a cache of their own and asks again has had no error.
        if !self.is_caching(memory) && Thread::current().refused_bytes.take() == size {
            retried(device, size, true);
        }
        count(
            Pool { kind: PoolKind::CudaReserved, device },
            (address, size),
            self.caller.is_torch(),
        );
        if self.takes_tensors(memory) {
            torch::follow();
            count(Pool { kind: PoolKind::CudaTensors, device }, (address, size), false);
        }
    }

    fn refused(self, memory: Memory, device: Option<u8>, size: usize) {
        let thread = Thread::current();
        if self.is_caching(memory) {
            // It will empty its cache and try again, and says so if that fails.
            return thread.cache_refused.set(true);
        }
        // A second try at the same request is the same error.
        if let Some(device) = device.filter(|_| thread.refused_bytes.replace(size) != size) {
            let has_context = is_used(device).is_some_and(|used| used.load(Relaxed));
            let free_and_total =
                (has_context && !self.to_driver).then(|| self.caller.free_and_total()).flatten();
            fail(device, size, true, free_and_total);
        }
    }

    /// By its address alone: torch frees one device's segments while another is current.
    pub fn free(self, kind: PoolKind, address: usize, real: impl FnOnce() -> Status) -> Status {
        if !self.counts || address == 0 {
            return self.run(real);
        }
        if self.caller.is_torch() && kind == PoolKind::CudaReserved {
            recording::release(PoolKind::CudaTensors, address);
        }
        let lifted = Lifted::block(kind, address);
        let status = self.run(real);
        lifted.restore_if(status != SUCCESS);
        status
    }

    /// Physical memory counts once it is mapped, as torch counts it: a request that fails creates
    /// handles until the GPU is full, and then releases them all.
    pub fn create(
        self,
        (pool, size): (Pool, usize),
        real: impl FnOnce() -> Status,
        handle: impl FnOnce() -> u64,
    ) -> Status {
        let status = self.run(real);
        let _errno = crate::errno::Keep::new();
        match (status, state().filter(|_| self.counts)) {
            (SUCCESS, Some(state)) => {
                let mut handles = state.handles();
                if handles.try_reserve(1).is_ok() {
                    handles.insert(handle(), (pool, None));
                }
            }
            (OUT_OF_MEMORY, Some(_)) => self.refused(Memory::Device, pool.device, size),
            _ => {}
        }
        status
    }

    pub fn release(self, handle: u64, real: impl FnOnce() -> Status) -> Status {
        if let Some(state) = state().filter(|_| self.counts) {
            state.handles().remove(&handle);
        }
        self.run(real)
    }

    /// Another process's memory, and a second mapping of our own, take no more of the GPU.
    pub fn map(
        self,
        handle: u64,
        (address, size): (usize, usize),
        real: impl FnOnce() -> Status,
    ) -> Status {
        let status = self.run(real);
        let _errno = crate::errno::Keep::new();
        let Some(state) = state().filter(|_| self.counts && status == SUCCESS) else {
            return status;
        };
        let pool = match state.handles().get_mut(&handle) {
            Some((pool, counted_at @ None)) => {
                *counted_at = Some(address);
                *pool
            }
            _ => return status,
        };
        if pool.device.is_some() {
            state.expandable.fetch_or(self.caller.is_torch(), Relaxed);
            self.count_on_device(Memory::Device, pool.device, (address, size));
        } else {
            count(pool, (address, size), false);
        }
        status
    }

    /// One call can take away many mappings.
    pub fn unmap(self, (address, size): (usize, usize), real: impl FnOnce() -> Status) -> Status {
        let Some(state) = state().filter(|_| self.counts) else { return self.run(real) };
        for (_, counted_at) in state.handles().values_mut() {
            counted_at.take_if(|at| at.wrapping_sub(address) < size);
        }
        Lifted::range(PoolKind::Pinned, address, size).restore_if(false);
        let lifted = Lifted::range(PoolKind::CudaReserved, address, size);
        let status = self.run(real);
        lifted.restore_if(status != SUCCESS);
        status
    }
}

fn count(pool: Pool, (address, size): (usize, usize), backing: bool) {
    let _backing = backing.then(|| Thread::current().backing.raise());
    if address != 0 {
        recording::allocate(pool, address, size);
    }
}

fn fail(device: u8, size: usize, driver_refused: bool, free_and_total: Option<(u64, u64)>) {
    let expandable = state().is_some_and(|state| state.expandable.load(Relaxed));
    recording::note(|context| {
        let request = Request { device, size: size as u64, context };
        Note::OutOfMemory(Failure { request, driver_refused, expandable, free_and_total })
    });
}

fn retried(device: Option<u8>, size: usize, withdraws: bool) {
    if let Some(device) = device.filter(|_| size > 0) {
        recording::note(|context| Note::Retry {
            request: Request { device, size: size as u64, context },
            withdraws,
        });
    }
}

/// The caching allocator has served a request.
#[inline]
pub fn torch_succeeded(device: Option<u8>, size: usize) {
    if device.is_some() && Thread::current().cache_refused.take() {
        retried(device, size, false);
    }
}

/// The caching allocator is about to throw. It has just asked for the free memory itself, so
/// asking again is safe.
pub fn torch_gave_up(caller: &Caller, device: u8, size: usize) {
    let _errno = crate::errno::Keep::new();
    if state().is_some() {
        let free_and_total =
            (caller.current_device() == Some(device)).then(|| caller.free_and_total()).flatten();
        fail(device, size, Thread::current().cache_refused.take(), free_and_total);
    }
}
