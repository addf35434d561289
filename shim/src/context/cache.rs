//! A thread's memory of the contexts it has met, which spares it the table and its lock.
//!
//! A stack is often the one before, and else mostly shares its outer frames with that, so those are
//! only compared. Each of the rest is one look in a small direct-mapped table.

use std::hash::BuildHasher;

use bytemuck::Zeroable;
use memshim_trace::context::{ContextId, Label, NameId};

use super::python::{Frame, Position, Python};
use super::steps;
use super::table::{self, Table};
use super::torch::backward;
use super::traits::{Node, USER};
use crate::recording::Pen;

/// A deeper stack loses its outer frames, and says so.
const MAX_DEPTH: usize = 512;
const EDGE_BITS: u32 = 13;

/// In place of an instruction's offset, for edges that are no frames.
const NO_FRAME: i32 = i32::MIN;

#[derive(Zeroable)]
pub struct Cache {
    /// The walk in progress, innermost first.
    walk: [Position; MAX_DEPTH],
    /// The stack before, outermost first, each frame with its context.
    last: [(Position, Node); MAX_DEPTH],
    last_depth: usize,
    /// The epoch and the first context under which `last` was found.
    last_basis: (u32, u32),
    /// The latest stack, by chance or not: its frames' marks, and its basis and innermost node.
    marks: [usize; MAX_DEPTH],
    latest: ((u32, u32), Node),
    edges: Edges,
}

#[derive(Zeroable)]
struct Edges([Edge; 1 << EDGE_BITS]);

#[derive(Clone, Copy, Zeroable)]
struct Edge {
    code: usize,
    offset: i32,
    parent: u32,
    epoch: u32,
    child: Node,
}

/// Lends the pen's cache to `find`, making it first if need be.
#[inline(always)]
pub fn with(
    pen: &mut Pen<'_>,
    find: impl FnOnce(&mut Cache, &mut Pen<'_>) -> Option<ContextId>,
) -> Option<ContextId> {
    let mut cache = pen.cache.take().or_else(|| bytemuck::try_zeroed_box().ok())?;
    let context = find(&mut cache, pen);
    *pen.cache = Some(cache);
    context
}

impl Cache {
    /// The Python frames, and the module that they are in.
    #[inline(never)]
    pub fn stack(&mut self, pen: &mut Pen<'_>, top: Option<Frame>) -> Option<ContextId> {
        let base = backward::base(pen);
        let Some((python, top)) = Python::get().zip(top) else { return Some(base) };
        let basis = (table::epoch(), base.0);
        if python.has_moved(top, &mut self.marks) || self.latest.0 != basis {
            // No epoch is 0, so this stands for a stack that is not known or does not count.
            self.latest.0 = (0, 0);
            self.latest.1 = self.frames(pen, python, top, base)?;
            self.latest.0 = if pen.thread.by_chance.is_set() { (0, 0) } else { basis };
        }
        let node = self.latest.1;
        backward::notice(pen, node);
        steps::notice_stack(pen, node);
        crate::holders::notice_wish(pen.process);
        match pen.thread.module.get() {
            ContextId::ROOT => Some(node.context()),
            part => self.child(pen, node.context(), Label::Module(part)),
        }
    }

    #[inline(never)]
    fn frames(
        &mut self,
        pen: &mut Pen<'_>,
        python: &Python,
        top: Frame,
        mut base: ContextId,
    ) -> Option<Node> {
        let (depth, whole) = python.walk(top, &mut self.walk);
        if !whole {
            base = self.child(pen, base, Label::FramesLeftOut)?;
        }
        let basis = (table::epoch(), base.0);
        if std::mem::replace(&mut self.last_basis, basis) != basis {
            self.last_depth = 0;
        }

        let outermost_first = self.walk.get(..depth)?.iter().rev();
        let before = self.last.get(..self.last_depth)?;
        let pairs = outermost_first.clone().zip(before);
        let same = pairs.clone().take_while(|(now, before)| **now == before.0).count();
        let mut went_back = pairs.clone().nth(same).is_some_and(|(now, (before, _))| {
            now.code == before.code && now.offset < before.offset
        });
        let mut node =
            before.get(same.wrapping_sub(1)).map_or(Node::plain(base), |(_, node)| *node);
        // What happens by chance must not count as a round, nor hide one: the stack before stays.
        let counts = !pen.thread.by_chance.is_set();
        if counts {
            self.last_depth = same;
        }
        for (position, slot) in outermost_first.zip(&mut self.last).skip(same) {
            let define =
                |table: &mut Table, pen: &mut Pen<'_>| table.frame(pen, python, node, *position);
            node = self.edges.follow(pen, node.context(), *position, define)?;
            if counts {
                *slot = (*position, node);
                self.last_depth += 1;
                if std::mem::take(&mut went_back) && node.is(USER) {
                    steps::went_back(pen, node.context());
                }
            }
        }
        Some(node)
    }

    #[inline(always)]
    pub fn child(
        &mut self,
        pen: &mut Pen<'_>,
        parent: ContextId,
        label: Label,
    ) -> Option<ContextId> {
        // These two come with most operators, and are told apart without a hash.
        let key = match label {
            Label::Backing => 0,
            Label::Module(part) => u64::from(part.0),
            _ => foldhash::quality::FixedState::default().hash_one(label),
        };
        self.find(pen, parent, key, |table, pen| table.child(pen, parent, label))
    }

    /// By its text: the name of a backward node is built anew for each call.
    #[inline]
    pub fn named(
        &mut self,
        pen: &mut Pen<'_>,
        parent: ContextId,
        label: fn(NameId) -> Label,
        name: &[u8],
    ) -> Option<ContextId> {
        let key = table::hash(name) ^ u64::from(matches!(label(NameId(0)), Label::Backward(_)));
        self.find(pen, parent, key, |table, pen| {
            let name = table.name(pen, name)?;
            table.child(pen, parent, label(name))
        })
    }

    pub fn mark(&mut self, pen: &mut Pen<'_>, name: &[u8]) -> Option<ContextId> {
        self.find(pen, ContextId::ROOT, !table::hash(name), |table, pen| table.mark(pen, name))
    }

    /// The child that `key`, a 64-bit hash, stands for.
    #[inline(always)]
    fn find(
        &mut self,
        pen: &mut Pen<'_>,
        parent: ContextId,
        key: u64,
        define: impl FnOnce(&mut Table, &mut Pen<'_>) -> Option<ContextId>,
    ) -> Option<ContextId> {
        let code = key as usize;
        let define = |table: &mut Table, pen: &mut Pen<'_>| define(table, pen).map(Node::plain);
        self.edges
            .follow(pen, parent, Position { code, offset: NO_FRAME }, define)
            .map(Node::context)
    }
}

impl Edges {
    #[inline(always)]
    fn follow(
        &mut self,
        pen: &mut Pen<'_>,
        ContextId(parent): ContextId,
        Position { code, offset }: Position,
        define: impl FnOnce(&mut Table, &mut Pen<'_>) -> Option<Node>,
    ) -> Option<Node> {
        const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
        let mixed = (code as u64 ^ u64::from(parent) << 44 ^ u64::from(offset as u32) << 28)
            .wrapping_mul(GOLDEN);
        let edge = self.0.get_mut((mixed >> (64 - EDGE_BITS)) as usize)?;
        let epoch = table::epoch();
        if (edge.code, edge.offset, edge.parent, edge.epoch) != (code, offset, parent, epoch) {
            *edge = Edge { code, offset, parent, epoch, child: table::with(pen, define)? };
        }
        Some(edge.child)
    }
}
