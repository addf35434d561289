//! A small cache of the edges of the context tree: from a parent and a position to the child.

use bytemuck::Zeroable;
use memshim_trace::context::ContextId;

use super::frame_flags::Node;
use crate::abi::cpython::Position;

const SET_BITS: u32 = 12;

/// A two-way set-associative cache. Each set holds the two edges that were used last.
#[derive(Zeroable)]
pub struct Edges([[Edge; 2]; 1 << SET_BITS]);

#[derive(Clone, Copy, Zeroable)]
struct Edge {
    code: usize,
    offset: i32,
    parent: u32,
    /// The `table::epoch` in which the edge was cached. It is 0 only in an empty entry.
    epoch: u32,
    child: Node,
}

impl Edge {
    #[inline(always)]
    fn is(&self, parent: ContextId, at: Position, epoch: u32) -> bool {
        (self.code, self.offset, self.parent, self.epoch) == (at.code, at.offset, parent.0, epoch)
    }
}

#[inline(always)]
fn set_of(ContextId(parent): ContextId, Position { code, offset }: Position) -> usize {
    const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
    let mixed = code as u64 ^ u64::from(parent) << 44 ^ u64::from(offset as u32) << 28;
    (mixed.wrapping_mul(GOLDEN) >> (64 - SET_BITS)) as usize
}

impl Edges {
    #[inline(always)]
    pub fn get(&self, parent: ContextId, at: Position, epoch: u32) -> Option<Node> {
        Some(self.0.get(set_of(parent, at))?.iter().find(|edge| edge.is(parent, at, epoch))?.child)
    }

    /// Returns the child along this edge. It calls `define` if the edge is not cached.
    #[inline(always)]
    pub fn follow(
        &mut self,
        parent: ContextId,
        at: Position,
        epoch: u32,
        define: impl FnOnce() -> Option<Node>,
    ) -> Option<Node> {
        let [edge, older] = self.0.get_mut(set_of(parent, at))?;
        if !edge.is(parent, at, epoch) {
            if !older.is(parent, at, epoch) {
                *older = Edge {
                    code: at.code,
                    offset: at.offset,
                    parent: parent.0,
                    epoch,
                    child: define()?,
                };
            }
            std::mem::swap(edge, older);
        }
        Some(edge.child)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_set_drops_the_edge_that_was_used_least_recently() {
        let (mut edges, root) = (bytemuck::zeroed_box::<Edges>(), ContextId::ROOT);
        let positions = (1..).map(|code| Position { code, offset: 0 });
        let rivals: Vec<_> = positions.filter(|at| set_of(root, *at) == 7).take(3).collect();
        for index in [0, 1, 0, 2] {
            edges.follow(root, rivals[index], 1, || Some(Node::plain(ContextId(index as u32))));
        }
        let kept: Vec<_> =
            rivals.iter().map(|at| Some(edges.get(root, *at, 1)?.context().0)).collect();
        assert_eq!(kept, [Some(0), None, Some(2)]);
    }

    #[test]
    fn an_edge_of_an_older_epoch_is_defined_again() {
        let (mut edges, at) = (bytemuck::zeroed_box::<Edges>(), Position { code: 64, offset: 2 });
        let mut child = |epoch, id| {
            edges
                .follow(ContextId(1), at, epoch, || Some(Node::plain(ContextId(id))))
                .unwrap()
                .context()
                .0
        };
        assert_eq!([child(1, 10), child(1, 11), child(2, 12)], [10, 10, 12]);
    }
}
