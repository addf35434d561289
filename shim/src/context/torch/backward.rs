//! Ties the backward pass to the forward pass.
//!
//! A thread numbers the nodes of autograd's graph as it makes them. So the numbers that were given
//! out during an operator are that operator's, and a node that runs says its number and its maker.
//!
//! What is no node, such as a hook, has the stack of the call to `backward()`. On CUDA that call
//! waits on another thread, and the engine's threads build on its stack. If two threads run a
//! backward pass at once, both count under the later call.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use bytemuck::Zeroable;
use memshim_trace::context::{ContextId, MAX_CONTEXTS};
use memshim_trace::coverage::BlindSpot;

use super::operator::Open;
use super::scope::Call;
use crate::context::traits::{ENTERS_AUTOGRAD, Node};
use crate::context::{self, steps};
use crate::peek::read;
use crate::recording::{self, Pen, Process};
use crate::symbols;
use crate::thread::Thread;

/// Where an `at::RecordFunction` may keep its node's number, and how far behind that the maker's.
const NUMBER_OFFSETS: [usize; 2] = [176, 200];
const MAKER_OFFSETS: [usize; 2] = [48, 104];

/// A larger graph loses its oldest ties.
const SLOT_BITS: u32 = 17;
const CONTEXT_BITS: u32 = MAX_CONTEXTS.ilog2() + 1;

type Counter = unsafe extern "C" fn() -> u64;

/// The calling thread's next number for a node, and torch's number for the thread.
static COUNTERS: OnceLock<[Counter; 2]> = OnceLock::new();
static NUMBER_OFFSET: AtomicUsize = AtomicUsize::new(0);

/// For each node a tag, a module and a context, in one word.
#[derive(Zeroable)]
struct Slots([AtomicU64; 1 << SLOT_BITS]);

#[derive(Default)]
pub struct Graph {
    /// The context of the latest call into autograd's engine.
    caller: AtomicU32,
    slots: OnceLock<Option<Box<Slots>>>,
}

/// An operator of the forward pass, and its module.
#[derive(Clone, Copy, Default)]
pub struct Maker(ContextId, ContextId);

impl Slots {
    fn find(&self, thread: u64, node: u64) -> Option<(&AtomicU64, u64)> {
        let key = node.wrapping_add(thread.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let tag = (key >> SLOT_BITS | 1 << (63 - 2 * CONTEXT_BITS)) << (2 * CONTEXT_BITS);
        Some((self.0.get(key as usize % self.0.len())?, tag))
    }

    fn maker(&self, thread: u64, node: u64) -> Option<Maker> {
        let (slot, tag) = self.find(thread, node)?;
        let word = Some(slot.load(Relaxed) ^ tag).filter(|word| word >> (2 * CONTEXT_BITS) == 0)?;
        let [context, module] = [word % (1 << CONTEXT_BITS), word >> CONTEXT_BITS];
        Some(Maker(ContextId(context as u32), ContextId(module as u32)))
    }
}

pub fn look_up() -> Option<()> {
    let names = [c"_ZN2at15sequence_number4peekEv", c"_ZN2at14RecordFunction15currentThreadIdEv"];
    let [node, thread] = names.map(symbols::other);
    // SAFETY: the mangled names fix the signatures.
    COUNTERS.set(unsafe { [node?.function(), thread?.function()] }).ok()
}

/// Call it as an operator begins. Such a scope has that very number, which shows where it is kept.
#[inline]
pub fn first_node(call: Call) -> u64 {
    // SAFETY: the function only reads a counter. The scope lies on this thread's stack, below its
    // callers' frames, so the words that are read are mapped even if it is smaller than we think.
    unsafe {
        let node = COUNTERS.get().map_or(0, |[next_node, _]| next_node());
        if node > 0 && NUMBER_OFFSET.load(Relaxed) == 0 {
            let mut found =
                NUMBER_OFFSETS.into_iter().filter(|at| read::<u64>(call.0, *at) == node);
            if let (Some(offset), None) = (found.next(), found.next()) {
                NUMBER_OFFSET.store(offset, Relaxed);
            }
        }
        node
    }
}

/// Call it as an operator ends. A node that an operator within it made stays that one's.
#[inline]
pub fn remember(first_node: u64, context: ContextId, module: ContextId) -> Option<()> {
    let [next_node, this_thread] = COUNTERS.get()?;
    // SAFETY: the function only reads a counter.
    let nodes = Some(first_node..unsafe { next_node() }).filter(|nodes| !nodes.is_empty())?;
    let slots = Process::current()?.graph.slots.get_or_init(crate::allocator::zeroed);
    // SAFETY: the function only reads a counter, or takes its first value.
    let (slots, thread) = (slots.as_ref()?, unsafe { this_thread() });
    for node in nodes.rev().take(1 << SLOT_BITS).filter(|node| slots.maker(thread, *node).is_none())
    {
        let (slot, tag) = slots.find(thread, node)?;
        slot.store(tag | u64::from(module.0) << CONTEXT_BITS | u64::from(context.0), Relaxed);
    }
    Some(())
}

/// The operator that made a thread's node of this number.
pub fn operator_of((thread, node): (u64, u64)) -> Option<ContextId> {
    let slots = Process::current()?.graph.slots.get()?.as_ref()?;
    slots.maker(thread, node).map(|Maker(operator, _)| operator)
}

fn maker_of(call: Call) -> Option<Maker> {
    let slots = Process::current()?.graph.slots.get().and_then(Option::as_ref);
    let offset = NUMBER_OFFSET.load(Relaxed);
    // Two numbered operators are enough to find the offset.
    if COUNTERS.get().is_none() || offset == 0 && Thread::current().nodes_run.get() > 64 {
        recording::blind(BlindSpot::UnknownGraph);
    }
    let slots = slots.filter(|_| offset != 0 && call.is_on_our_stack())?;
    // SAFETY: as in `first_node`. A word that is no thread's number finds no node.
    let word = |offset| unsafe { read::<u64>(call.0, offset) };
    MAKER_OFFSETS.into_iter().find_map(|maker| slots.maker(word(offset + maker), word(offset)))
}

/// A node begins, within the scope that the engine has opened for it.
pub extern "C" fn start(result: &mut usize, call: Call) -> &mut usize {
    *result = 0;
    if let Some(open) = Thread::current().operators.awaiting_node() {
        // SAFETY: torch is running a callback of this scope, and the name is not kept.
        begin(open, unsafe { call.name() }, maker_of(call).unwrap_or_default());
    }
    result
}

/// The engine opens its scope for the node `name`. One that stores a gradient has no number, and
/// runs right after the one that computed it.
pub fn engine_opens(open: &Open, name: &[u8]) {
    if name.ends_with(b"AccumulateGrad") {
        begin(open, name, Thread::current().last_maker.get());
    }
}

fn begin(open: &Open, name: &[u8], maker @ Maker(forward, module): Maker) {
    let thread = Thread::current();
    thread.last_maker.set(maker);
    thread.nodes_run.set(thread.nodes_run.get().saturating_add(1));
    recording::with_pen(None, |pen| {
        steps::backward_runs(pen);
        let context = context::of_node(pen, forward, name);
        thread.module.set(module);
        open.tell(pen, context)
    });
}

/// Call it with each stack that is found.
#[inline]
pub fn notice(pen: &Pen<'_>, stack: Node) {
    if stack.is(ENTERS_AUTOGRAD) && !pen.thread.operators.is_engine_thread() {
        pen.process.graph.caller.store(stack.context().0, Relaxed);
    }
}

/// What the calling thread's stack is to be built on.
#[inline]
pub fn base(pen: &Pen<'_>) -> ContextId {
    if pen.thread.operators.is_engine_thread() {
        ContextId(pen.process.graph.caller.load(Relaxed))
    } else {
        ContextId::ROOT
    }
}
