//! A thread's memory of the contexts it has met, which spares it the table and its lock.
//!
//! A stack mostly shares its outer frames with the one before, so those are only compared. Each
//! of the rest is one look in a small direct-mapped table.

use bytemuck::Zeroable;
use memshim_trace::context::{ContextId, Label};

use super::backward;
use super::passes::Passes;
use super::python::{Frame, Position, Python};
use super::table::{self, Table};
use crate::recording::Pen;

/// A deeper stack loses its outer frames, and says so.
const MAX_DEPTH: usize = 512;
const EDGE_BITS: u32 = 12;

/// In place of an instruction's offset, for edges that are no frames.
const OPERATOR: i32 = i32::MIN;
const BACKING: Position = Position { code: 1, offset: OPERATOR + 1 };
const FRAMES_LEFT_OUT: Position = Position { code: 2, offset: OPERATOR + 1 };

#[derive(Zeroable)]
pub struct Cache {
    /// The walk in progress, innermost first.
    walk: [Position; MAX_DEPTH],
    /// The stack before, outermost first, each frame with its context.
    last: [(Position, u32); MAX_DEPTH],
    last_depth: usize,
    /// The epoch and the first context under which `last` was found.
    last_basis: (u32, u32),
    pub passes: Passes,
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
    child: u32,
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
    #[inline(never)]
    pub fn stack(&mut self, pen: &mut Pen<'_>, top: Option<Frame>) -> Option<ContextId> {
        let mut context = backward::base(pen);
        let Some((python, top)) = Python::get().zip(top) else { return Some(context) };
        let (depth, whole) = python.walk(top, &mut self.walk);
        if !whole {
            context = self.edges.labelled(pen, context, FRAMES_LEFT_OUT, Label::FramesLeftOut)?;
        }
        let basis = (table::epoch(), context.0);
        if std::mem::replace(&mut self.last_basis, basis) != basis {
            self.last_depth = 0;
        }

        let outermost_first = self.walk.get(..depth)?.iter().rev();
        let before = self.last.iter().take(self.last_depth);
        let same = outermost_first
            .clone()
            .zip(before)
            .take_while(|(now, before)| **now == before.0)
            .count();
        if let Some((_, shared)) = same.checked_sub(1).and_then(|index| self.last.get(index)) {
            context = ContextId(*shared);
        }
        let is_unchanged = same == depth && depth == self.last_depth;
        self.last_depth = same;
        for (position, slot) in outermost_first.zip(&mut self.last).skip(same) {
            let define =
                |table: &mut Table, pen: &mut Pen<'_>| table.frame(pen, python, context, *position);
            context = self.edges.follow(pen, context, *position, define)?;
            *slot = (*position, context.0);
            self.last_depth += 1;
        }
        if let Some(innermost) = self.walk.get(..depth)?.first() {
            backward::notice(pen, innermost.code, context);
        }
        if !is_unchanged {
            self.passes.notice_stack(pen, self.last.get(..depth)?);
        }
        Some(context)
    }

    #[inline(never)]
    pub fn operator(
        &mut self,
        pen: &mut Pen<'_>,
        stack: ContextId,
        name: &[u8],
    ) -> Option<ContextId> {
        // By its text: the name of a backward node is built anew for each call.
        let key = Position { code: table::hash(name) as usize, offset: OPERATOR };
        self.edges.follow(pen, stack, key, |table, pen| {
            let name = table.name(pen, name)?;
            table.child(pen, stack, Label::Operator(name))
        })
    }

    #[inline(never)]
    pub fn backing(&mut self, pen: &mut Pen<'_>, context: ContextId) -> Option<ContextId> {
        self.edges.labelled(pen, context, BACKING, Label::Backing)
    }
}

impl Edges {
    fn labelled(
        &mut self,
        pen: &mut Pen<'_>,
        parent: ContextId,
        key: Position,
        label: Label,
    ) -> Option<ContextId> {
        self.follow(pen, parent, key, |table, pen| table.child(pen, parent, label))
    }

    #[inline(always)]
    fn follow(
        &mut self,
        pen: &mut Pen<'_>,
        ContextId(parent): ContextId,
        Position { code, offset }: Position,
        define: impl FnOnce(&mut Table, &mut Pen<'_>) -> Option<ContextId>,
    ) -> Option<ContextId> {
        const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
        let mixed = (code as u64 ^ u64::from(parent) << 44 ^ u64::from(offset as u32) << 28)
            .wrapping_mul(GOLDEN);
        let edge = self.0.get_mut((mixed >> (64 - EDGE_BITS)) as usize)?;
        let epoch = table::epoch();
        if (edge.code, edge.offset, edge.parent, edge.epoch) != (code, offset, parent, epoch) {
            *edge = Edge { code, offset, parent, epoch, child: table::with(pen, define)?.0 };
        }
        Some(ContextId(edge.child))
    }
}
