//! Caches the contexts that a writer slot has seen, so that most events need neither the shared
//! table nor its lock.
//!
//! A stack is often the same as the previous one, or shares its outer frames with it. Shared frames
//! are only compared, and each of the rest costs one look-up in `edges`.

use std::hash::BuildHasher;

use bytemuck::Zeroable;
use memshim_trace::context::{ContextId, Label, NameId};

use super::edges::Edges;
use super::frame_flags::{Node, USER};
use super::table::{self, Table};
use super::{backward, block_flags, operators, pending_call, steps};
use crate::abi::cpython::{Frame, Position, Python};
use crate::writer::EventWriter;

/// A deeper stack loses its outer frames, and gets a `FramesLeftOut` label in their place.
const MAX_DEPTH: usize = 512;

/// This replaces the instruction's offset in edges that are not Python frames.
const NO_FRAME: i32 = i32::MIN;
const BACKING_KEY: u64 = 0;

#[derive(Zeroable)]
pub struct Cache {
    /// The walk in progress, innermost first.
    walk: [Position; MAX_DEPTH],
    /// The previous stack, outermost first, each frame with its context.
    last: [(Position, Node); MAX_DEPTH],
    last_depth: usize,
    /// The *basis* of `last`: the epoch in which it was found, and the context that it is built on.
    last_basis: (u32, u32),
    /// The latest stack, even if it was incidental: its frames' fingerprints, its basis and its
    /// innermost node.
    fingerprints: [usize; MAX_DEPTH],
    fingerprint_count: usize,
    latest: ((u32, u32), Node),
    /// The module that the latest stack was in, and the context of the two together.
    answer: (u32, u32),
    edges: Edges,
}

impl Cache {
    /// Returns the context of the thread's Python frames and of the running module.
    #[inline(never)]
    pub fn stack(
        &mut self,
        writer: &mut EventWriter<'_>,
        top: Option<Frame<'_>>,
    ) -> Option<ContextId> {
        let base = backward::base(writer.recording);
        let Some((python, top)) = Python::get().zip(top) else { return Some(base) };
        let basis = (table::epoch(), base.0);
        let top_fingerprint =
            self.fingerprints.get(..self.fingerprint_count).filter(|_| self.latest.0 == basis);
        let top_fingerprint =
            top_fingerprint.and_then(|fingerprints| python.top_fingerprint(top, fingerprints));
        let [known_top, ..] = self.fingerprints;
        if top_fingerprint != Some(known_top)
            && top_fingerprint
                .and_then(|fingerprint| self.follow_top_frame(writer, python, top, fingerprint))
                .is_none()
        {
            self.fingerprint_count =
                python.take_fingerprints(top, &mut self.fingerprints).unwrap_or(0);
            // No epoch is 0, so this stands for a stack that is not known or does not count.
            self.latest.0 = (0, 0);
            self.latest.1 = self.frames(writer, python, top, base)?;
            self.latest.0 = if block_flags::state().incidental.is_set() { (0, 0) } else { basis };
        }
        let node = self.latest.1;
        backward::notice(writer.recording, node);
        steps::notice_stack(writer, node);
        pending_call::queue_if_needed(python, writer.recording);
        self.answer.0 = u32::MAX;
        let context = match operators::state().module() {
            ContextId::ROOT => node.context(),
            part => self.child(writer, node.context(), Label::Module(part))?,
        };
        self.answer = (operators::state().module().0, context.0);
        Some(context)
    }

    /// Returns the last result of [`Self::stack`], if the stack and the module are still the same.
    /// Call it only outside an operator.
    #[inline(always)]
    pub fn same_stack(&self, python: &Python, module: ContextId) -> Option<ContextId> {
        let fingerprints = self.fingerprints.get(..self.fingerprint_count)?;
        let is_same = self.latest.0 == (table::epoch(), ContextId::ROOT.0)
            && self.answer.0 == module.0
            && Python::with_top_frame(|top, _| python.top_fingerprint(top?, fingerprints))?
                == *fingerprints.first()?;
        is_same.then_some(ContextId(self.answer.1))
    }

    /// Updates the latest stack when only its innermost frame has moved, within the same function.
    #[inline(always)]
    fn follow_top_frame(
        &mut self,
        writer: &mut EventWriter<'_>,
        python: &Python,
        top: Frame<'_>,
        fingerprint: usize,
    ) -> Option<()> {
        let mut now = [Position { code: 0, offset: 0 }];
        python.walk(top, &mut now);
        let ([now], [.., (_, caller), (before, node)]) =
            (now, self.last.get_mut(..self.last_depth)?)
        else {
            return None;
        };
        (now.code == before.code && !block_flags::state().incidental.is_set()).then_some(())?;
        // SAFETY: `now` is the position of `top`, which is on this thread's stack.
        *node = unsafe { follow_frame(&mut self.edges, writer, python, *caller, now) }?;
        if std::mem::replace(before, now).offset > now.offset && node.is(USER) {
            steps::went_back(writer, node.context());
        }
        (self.latest.1, *self.fingerprints.first_mut()?) = (*node, fingerprint);
        Some(())
    }

    #[inline(never)]
    fn frames(
        &mut self,
        writer: &mut EventWriter<'_>,
        python: &Python,
        top: Frame<'_>,
        mut base: ContextId,
    ) -> Option<Node> {
        let (depth, whole) = python.walk(top, &mut self.walk);
        if !whole {
            base = self.child(writer, base, Label::FramesLeftOut)?;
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
        // An incidental block must not count as an iteration of a loop, nor hide one. So it leaves
        // `last` unchanged.
        let counts = !block_flags::state().incidental.is_set();
        if counts {
            self.last_depth = same;
        }
        for (position, slot) in outermost_first.zip(&mut self.last).skip(same) {
            // SAFETY: the walk has just found it on this thread's stack.
            node = unsafe { follow_frame(&mut self.edges, writer, python, node, *position) }?;
            if counts {
                *slot = (*position, node);
                self.last_depth += 1;
                if std::mem::take(&mut went_back) && node.is(USER) {
                    steps::went_back(writer, node.context());
                }
            }
        }
        Some(node)
    }

    #[inline(always)]
    pub fn child(
        &mut self,
        writer: &mut EventWriter<'_>,
        parent: ContextId,
        label: Label,
    ) -> Option<ContextId> {
        // These two come with most operators, and are told apart without a hash.
        let key = match label {
            Label::Backing => BACKING_KEY,
            Label::Module(part) => u64::from(part.0),
            _ => foldhash::quality::FixedState::default().hash_one(label),
        };
        self.find(writer, parent, key, |table, writer| table.child(writer, parent, label))
    }

    #[inline(always)]
    pub fn known_backing(&self, parent: ContextId) -> Option<ContextId> {
        let at = Position { code: BACKING_KEY as usize, offset: NO_FRAME };
        self.edges.get(parent, at, table::epoch()).map(Node::context)
    }

    /// Returns the child of `parent` with this label and name. The name is compared by its text,
    /// because that of a backward node is built anew for each call.
    #[inline]
    pub fn named(
        &mut self,
        writer: &mut EventWriter<'_>,
        parent: ContextId,
        label: fn(NameId) -> Label,
        name: &[u8],
    ) -> Option<ContextId> {
        let key = table::hash(name) ^ u64::from(matches!(label(NameId(0)), Label::Backward(_)));
        self.find(writer, parent, key, |table, writer| {
            let name = table.name(writer, name)?;
            table.child(writer, parent, label(name))
        })
    }

    pub fn mark(&mut self, writer: &mut EventWriter<'_>, name: &[u8]) -> Option<ContextId> {
        self.find(writer, ContextId::ROOT, !table::hash(name), |table, writer| {
            table.mark(writer, name)
        })
    }

    /// Returns the child of `parent` that `key`, a 64-bit hash of its label, stands for.
    #[inline(always)]
    fn find(
        &mut self,
        writer: &mut EventWriter<'_>,
        parent: ContextId,
        key: u64,
        define: impl FnOnce(&mut Table, &mut EventWriter<'_>) -> Option<ContextId>,
    ) -> Option<ContextId> {
        let at = Position { code: key as usize, offset: NO_FRAME };
        let define = || table::with(writer, define).map(Node::plain);
        self.edges.follow(parent, at, table::epoch(), define).map(Node::context)
    }
}

/// The context of the frame at `position`, which `caller` has called.
///
/// # Safety
/// `position` is that of a frame which is on the calling thread's stack.
#[inline(always)]
unsafe fn follow_frame(
    edges: &mut Edges,
    writer: &mut EventWriter<'_>,
    python: &Python,
    caller: Node,
    position: Position,
) -> Option<Node> {
    edges.follow(caller.context(), position, table::epoch(), || {
        // SAFETY: the frame is on the stack, and keeps its code object alive.
        let Some(code) = (unsafe { python.code_at(position.code) }) else { return Some(caller) };
        table::with(writer, |table, writer| {
            table.frame(writer, python, caller, code, position.offset)
        })
    })
}
