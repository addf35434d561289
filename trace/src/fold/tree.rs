//! The little that the fold knows about a program's contexts.

use crate::context::{Context, ContextId, Label};
use crate::origin::{is_import_machinery, is_user_file};

#[derive(Default)]
pub struct Tree {
    /// By name: whether a frame in that file begins an import, ends it, or does neither.
    importing: Vec<Option<bool>>,
    /// By context, less one.
    nodes: Vec<Node>,
}

#[derive(Clone, Copy, Default)]
pub struct Node {
    pub parent: ContextId,
    pub is_backing: bool,
    has_frames: bool,
    is_importing: bool,
}

impl Node {
    /// Whether the job's own Python code made it, rather than an import or an allocator.
    pub fn is_pythons(self) -> bool {
        self.has_frames && !self.is_importing && !self.is_backing
    }
}

impl Tree {
    pub fn add_name(&mut self, name: &[u8]) {
        self.importing.push(if is_import_machinery(name) {
            Some(true)
        } else {
            is_user_file(name).then_some(false)
        });
    }

    pub fn add(&mut self, Context { parent, label }: Context) {
        let mut node = Node { parent, is_backing: label == Label::Backing, ..self.node(parent) };
        if let Label::Frame { function, .. } = label {
            let importing = self.importing.get(function.file.0 as usize).copied().flatten();
            (node.has_frames, node.is_importing) = (true, importing.unwrap_or(node.is_importing));
        }
        self.nodes.push(node);
    }

    #[inline]
    pub fn node(&self, context: ContextId) -> Node {
        self.nodes.get((context.0 as usize).wrapping_sub(1)).copied().unwrap_or_default()
    }

    /// The root in place of a context that was never defined.
    pub fn known(&self, context: ContextId) -> ContextId {
        if context.0 as usize <= self.nodes.len() { context } else { ContextId::ROOT }
    }
}
