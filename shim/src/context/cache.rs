//! A thread's memory of the contexts it has met, which spares it the table and its lock.
//!
//! A stack is often the one before, and else mostly shares its outer frames with that, so those are
//! only compared. Each of the rest is one look in a small table with two ways.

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
const EDGE_BITS: u32 = 12;

/// In place of an instruction's offset, for edges that are no frames.
const NO_FRAME: i32 = i32::MIN;
const BACKING_KEY: u64 = 0;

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
    marked: usize,
    latest: ((u32, u32), Node),
    /// The module that it was in, and the context that they came to.
    answer: (u32, u32),
    edges: Edges,
}

#[derive(Zeroable)]
struct Edges([[Edge; 2]; 1 << EDGE_BITS]);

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
    let mut cache = pen.cache.take().or_else(crate::allocator::zeroed)?;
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
        let top_mark = self.marks.get(..self.marked).filter(|_| self.latest.0 == basis);
        let top_mark = top_mark.and_then(|marks| python.top_mark(top, marks));
        let [known_mark, ..] = self.marks;
        if top_mark != Some(known_mark)
            && top_mark.and_then(|mark| self.step(pen, python, top, mark)).is_none()
        {
            self.marked = python.mark(top, &mut self.marks).unwrap_or(0);
            // No epoch is 0, so this stands for a stack that is not known or does not count.
            self.latest.0 = (0, 0);
            self.latest.1 = self.frames(pen, python, top, base)?;
            self.latest.0 = if pen.thread.by_chance.is_set() { (0, 0) } else { basis };
        }
        let node = self.latest.1;
        backward::notice(pen, node);
        steps::notice_stack(pen, node);
        crate::holders::notice_wish(pen.process);
        self.answer.0 = u32::MAX;
        let context = match pen.thread.module.get() {
            ContextId::ROOT => node.context(),
            part => self.child(pen, node.context(), Label::Module(part))?,
        };
        self.answer = (pen.thread.module.get().0, context.0);
        Some(context)
    }

    /// What [`Self::stack`] would say outside any operator, if that is what it said last.
    #[inline(always)]
    pub fn same_stack(&self, python: &Python, module: ContextId) -> Option<ContextId> {
        let is_same = self.latest.0 == (table::epoch(), ContextId::ROOT.0)
            && self.answer.0 == module.0
            && Some(&python.top_mark(python.top_frame()?, self.marks.get(..self.marked)?)?)
                == self.marks.first();
        is_same.then_some(ContextId(self.answer.1))
    }

    /// Follows the latest stack where only its innermost frame has moved, within its function.
    #[inline(always)]
    fn step(&mut self, pen: &mut Pen<'_>, python: &Python, top: Frame, mark: usize) -> Option<()> {
        let mut now = [Position { code: 0, offset: 0 }];
        python.walk(top, &mut now);
        let ([now], [.., (_, caller), (before, node)]) =
            (now, self.last.get_mut(..self.last_depth)?)
        else {
            return None;
        };
        (now.code == before.code && !pen.thread.by_chance.is_set()).then_some(())?;
        let define = |table: &mut Table, pen: &mut Pen<'_>| table.frame(pen, python, *caller, now);
        *node = self.edges.follow(pen, caller.context(), now, define)?;
        if std::mem::replace(before, now).offset > now.offset && node.is(USER) {
            steps::went_back(pen, node.context());
        }
        (self.latest.1, *self.marks.first_mut()?) = (*node, mark);
        Some(())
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
            Label::Backing => BACKING_KEY,
            Label::Module(part) => u64::from(part.0),
            _ => foldhash::quality::FixedState::default().hash_one(label),
        };
        self.find(pen, parent, key, |table, pen| table.child(pen, parent, label))
    }

    #[inline(always)]
    pub fn known_backing(&self, parent: ContextId) -> Option<ContextId> {
        let at = Position { code: BACKING_KEY as usize, offset: NO_FRAME };
        let edge = self
            .edges
            .0
            .get(Edge::place(parent, at))?
            .iter()
            .find(|edge| edge.is(parent, at, table::epoch()))?;
        Some(edge.child.context())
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

impl Edge {
    #[inline(always)]
    fn place(ContextId(parent): ContextId, Position { code, offset }: Position) -> usize {
        const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
        let mixed = code as u64 ^ u64::from(parent) << 44 ^ u64::from(offset as u32) << 28;
        (mixed.wrapping_mul(GOLDEN) >> (64 - EDGE_BITS)) as usize
    }

    #[inline(always)]
    fn is(&self, parent: ContextId, at: Position, epoch: u32) -> bool {
        (self.code, self.offset, self.parent, self.epoch) == (at.code, at.offset, parent.0, epoch)
    }
}

impl Edges {
    #[inline(always)]
    fn follow(
        &mut self,
        pen: &mut Pen<'_>,
        parent: ContextId,
        at @ Position { code, offset }: Position,
        define: impl FnOnce(&mut Table, &mut Pen<'_>) -> Option<Node>,
    ) -> Option<Node> {
        let ([edge, older], epoch) = (self.0.get_mut(Edge::place(parent, at))?, table::epoch());
        if !edge.is(parent, at, epoch) {
            if !older.is(parent, at, epoch) {
                *older = Edge {
                    code,
                    offset,
                    parent: parent.0,
                    epoch,
                    child: table::with(pen, define)?,
                };
            }
            std::mem::swap(edge, older);
        }
        Some(edge.child)
    }
}
