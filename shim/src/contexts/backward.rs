//! Ties the backward pass to the forward pass.
//!
//! A thread numbers the nodes of autograd's graph as it makes them. So the numbers that were given
//! out during an operator are that operator's, and a running node can be looked up by its number
//! and its thread.
//!
//! Work outside any node, such as an autograd hook, has the stack of the call to `backward()`. On
//! CUDA that call waits on another thread, and the engine's threads build on its stack. If two
//! threads run a backward pass at once, both count under the later call.

use std::cell::Cell;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use bytemuck::Zeroable;
use memshim_trace::context::{ContextId, MAX_CONTEXTS};

use super::frame_flags::{ENTERS_AUTOGRAD, Node};
use super::operators;
use crate::sys::allocator;
use crate::sys::thread_state::thread_state;
use crate::writer::{ProcessLocal, Recording};

/// The base-2 logarithm of the number of ties that are kept. A larger graph loses its oldest ties.
const SLOT_BITS: u32 = 17;
const CONTEXT_BITS: u32 = MAX_CONTEXTS.ilog2() + 1;

/// The operator of the forward pass that made a node, and its module.
#[derive(Clone, Copy, Debug, Default, PartialEq, Zeroable)]
pub struct Maker {
    operator: u32,
    module: u32,
}

impl Maker {
    pub fn new(operator: ContextId, module: ContextId) -> Self {
        Self { operator: operator.0, module: module.0 }
    }

    pub fn operator(self) -> ContextId {
        ContextId(self.operator)
    }

    pub fn module(self) -> ContextId {
        ContextId(self.module)
    }
}

#[derive(Zeroable)]
pub struct BackwardThread {
    /// What made the latest node that this thread ran.
    pub last_maker: Cell<Maker>,
    pub nodes_run: Cell<u32>,
}

thread_state!(pub fn state() -> &BackwardThread = "memshim_backward");

/// Each word holds a node's maker, and a tag that tells the node from others with the same slot.
#[derive(Zeroable)]
struct Ties([AtomicU64; 1 << SLOT_BITS]);

#[derive(Default)]
struct Graph {
    /// The context of the latest call into autograd's engine.
    caller: AtomicU32,
    ties: OnceLock<Option<Box<Ties>>>,
}

static GRAPH: ProcessLocal<Graph> = ProcessLocal::new();

impl Ties {
    fn slot_and_tag(&self, thread: u64, node: u64) -> Option<(&AtomicU64, u64)> {
        let key = node.wrapping_add(thread.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let tag = (key >> SLOT_BITS | 1 << (63 - 2 * CONTEXT_BITS)) << (2 * CONTEXT_BITS);
        Some((self.0.get(key as usize % self.0.len())?, tag))
    }

    fn maker(&self, thread: u64, node: u64) -> Option<Maker> {
        let (slot, tag) = self.slot_and_tag(thread, node)?;
        let word = Some(slot.load(Relaxed) ^ tag).filter(|word| word >> (2 * CONTEXT_BITS) == 0)?;
        Some(Maker {
            operator: (word % (1 << CONTEXT_BITS)) as u32,
            module: (word >> CONTEXT_BITS) as u32,
        })
    }

    fn add(&self, thread: u64, nodes: Range<u64>, maker: Maker) -> Option<()> {
        let word = u64::from(maker.module) << CONTEXT_BITS | u64::from(maker.operator);
        for node in
            nodes.rev().take(1 << SLOT_BITS).filter(|node| self.maker(thread, *node).is_none())
        {
            let (slot, tag) = self.slot_and_tag(thread, node)?;
            slot.store(tag | word, Relaxed);
        }
        Some(())
    }
}

/// Ties `nodes` to the operator that made them. Call it as that operator ends. A node that a nested
/// operator made keeps its tie.
#[inline]
pub fn tie(
    recording: &'static Recording,
    thread: u64,
    nodes: Range<u64>,
    maker: Maker,
) -> Option<()> {
    GRAPH.get(recording).ties.get_or_init(allocator::zeroed).as_ref()?.add(thread, nodes, maker)
}

/// Returns the maker of the node with this number on that thread.
pub fn maker_of(recording: &'static Recording, (thread, node): (u64, u64)) -> Option<Maker> {
    GRAPH.get(recording).ties.get()?.as_ref()?.maker(thread, node)
}

/// Remembers `stack` if it calls into autograd's engine. Call it with each stack that is found.
#[inline]
pub(super) fn notice(recording: &'static Recording, stack: Node) {
    if stack.is(ENTERS_AUTOGRAD) && !operators::state().is_engine_thread() {
        GRAPH.get(recording).caller.store(stack.context().0, Relaxed);
    }
}

/// The context that the calling thread's stack is to be built on.
#[inline]
pub(super) fn base(recording: &'static Recording) -> ContextId {
    if operators::state().is_engine_thread() {
        ContextId(GRAPH.get(recording).caller.load(Relaxed))
    } else {
        ContextId::ROOT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INNER: Maker = Maker { operator: MAX_CONTEXTS, module: 1 };
    const OUTER: Maker = Maker { operator: 2, module: MAX_CONTEXTS };

    #[test]
    fn a_node_belongs_to_the_innermost_operator_of_its_own_thread() {
        let ties = bytemuck::zeroed_box::<Ties>();
        ties.add(1, 11..12, INNER);
        ties.add(1, 10..13, OUTER);
        let makers = [9, 10, 11, 12, 13].map(|node| ties.maker(1, node));
        assert_eq!(makers, [None, Some(OUTER), Some(INNER), Some(OUTER), None]);
        assert_eq!(ties.maker(2, 11), None);
    }

    #[test]
    fn a_node_whose_slot_was_reused_has_no_maker_and_not_a_wrong_one() {
        let (ties, later) = (bytemuck::zeroed_box::<Ties>(), 1 << SLOT_BITS);
        ties.add(0, 0..1, INNER);
        ties.add(0, later..later + 1, OUTER);
        assert_eq!([ties.maker(0, 0), ties.maker(0, later)], [None, Some(OUTER)]);
    }
}
