//! The tree of paths that a holder scan has followed, and the blocks that it found at each.
//!
//! All elements of a container share one path. A path gets its name only if enough was found
//! below it, since naming an attribute can make Python build the object's `__dict__`.

use memshim_trace::Map;
use memshim_trace::context::Link;
use memshim_trace::context::{ContextId, Label};
use memshim_trace::event::Event;

use crate::abi::cpython::{Code, Gil, Object};
use crate::abi::torch::tensor::Tensor;
use crate::contexts::table;
use crate::record;
use crate::sys::allocator::{push, reserve};
use crate::sys::memory::Copier;

/// The most entries in any of the scan's tables. The scan stops when one is full.
pub const MAX_ENTRIES: usize = 1 << 20;

const MAX_PATHS: usize = 1 << 19;
const MAX_LENGTH: u8 = 24;

/// A path with fewer finds below it counts as its parent. A block of `MIN_BYTES` or more, or of
/// unknown size, is enough by itself.
const MIN_FINDS: u32 = 2;
const MIN_BYTES: u64 = 16 << 10;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct PathId(u32);

/// How the scan reached an object.
#[derive(Clone, Copy)]
pub enum Step<'py> {
    /// A root: a running function with its code, or a module with its name.
    Function(Code<'py>),
    Module(Object<'py>),
    /// A root: a reference cycle, with the next two objects in it.
    Cycle([Object<'py>; 2]),
    /// A variable or a dict's entry, with its name.
    Variable(Object<'py>),
    Key(Object<'py>),
    Item,
    /// A reference that the given object holds, with its position among that object's references.
    Field(u8, Object<'py>),
    /// The object that a NumPy array is a view of.
    Base,
    Graph,
}

struct Node<'py> {
    parent: Option<PathId>,
    step: Step<'py>,
    /// The first object that was found at this path.
    object: Object<'py>,
    depth: u8,
    is_within_container: bool,
    finds: u32,
    context: ContextId,
    /// The object is its parent's `__dict__`, and so is not shown as a step.
    is_namespace: bool,
}

struct Find {
    address: usize,
    path: PathId,
    used_bytes: u64,
}

pub struct Paths<'py> {
    gil: Gil<'py>,
    nodes: Vec<Node<'py>>,
    children: Map<(Option<PathId>, u8, u64), PathId>,
    finds: Vec<Find>,
}

impl<'py> Step<'py> {
    /// Returns the step's key. Steps with the same key from the same parent share a path.
    fn key(self, object: Object<'py>) -> (u8, u64) {
        let class = object.class().address() as u64;
        match self {
            Self::Function(code) => (0, code.address() as u64),
            Self::Module(name) => (1, name.address() as u64),
            Self::Cycle(_) => (2, class),
            Self::Variable(name) => (3, name.address() as u64),
            Self::Key(key) => (4, key.key_hash().unwrap_or(0)),
            Self::Item => (5, class),
            Self::Field(place, _) => (6, class << 8 | u64::from(place)),
            Self::Base => (7, 0),
            Self::Graph => (8, 0),
        }
    }
}

impl<'py> Paths<'py> {
    pub fn new(gil: Gil<'py>) -> Self {
        Self { gil, nodes: Vec::new(), children: Map::default(), finds: Vec::new() }
    }

    fn node(&self, path: PathId) -> Option<&Node<'py>> {
        self.nodes.get(path.0 as usize)
    }

    pub fn is_within_container(&self, path: PathId) -> bool {
        self.node(path).is_some_and(|node| node.is_within_container)
    }

    pub fn graph_of(&mut self, tensor: PathId) -> Option<PathId> {
        self.child(Some(tensor), Step::Graph, self.node(tensor)?.object)
    }

    #[inline]
    pub fn child(
        &mut self,
        parent: Option<PathId>,
        step: Step<'py>,
        object: Object<'py>,
    ) -> Option<PathId> {
        let (kind, key) = step.key(object);
        if let Some(path) = self.children.get(&(parent, kind, key)) {
            return Some(*path);
        }
        let above = parent.and_then(|parent| self.node(parent));
        // A step that repeats the previous one is merged with it, or a linked list would have a
        // path for each link.
        let goes_round = matches!(step, Step::Field(..))
            && above.is_some_and(|above| above.step.key(above.object) == (kind, key));
        let depth = above.map_or(0, |above| above.depth + 1);
        if goes_round || depth > MAX_LENGTH {
            return parent;
        }
        let is_within_container =
            matches!(step, Step::Item) || above.is_some_and(|above| above.is_within_container);
        let (path, context) = (PathId(self.nodes.len() as u32), ContextId::ROOT);
        reserve(&mut self.children, MAX_PATHS)?;
        let node = Node {
            parent,
            step,
            object,
            depth,
            is_within_container,
            finds: 0,
            context,
            is_namespace: false,
        };
        push(&mut self.nodes, node, MAX_PATHS)?;
        self.children.insert((parent, kind, key), path);
        Some(path)
    }

    /// Notes that `path` holds the block at `address`. If `is_exact`, `bytes` is how much of the
    /// block is in use. Otherwise it is an estimate of the block's size.
    pub fn find(&mut self, path: PathId, address: usize, bytes: u64, is_exact: bool) -> Option<()> {
        let node = self.nodes.get_mut(path.0 as usize)?;
        node.finds =
            node.finds.saturating_add(if (1..MIN_BYTES).contains(&bytes) { 1 } else { MIN_FINDS });
        push(
            &mut self.finds,
            Find { address, path, used_bytes: if is_exact { bytes } else { u64::MAX } },
            MAX_ENTRIES,
        )
    }

    /// Notes that `path` holds a tensor's data, and the block of its `TensorImpl`.
    pub fn find_tensor(&mut self, path: PathId, tensor: Tensor, memory: &mut Copier) -> Option<()> {
        if let Some(data) = tensor.data(memory) {
            let bytes = tensor.shape(memory).and_then(|shape| shape.bytes());
            self.find(path, data, bytes.unwrap_or(0), bytes.is_some())?;
        }
        self.find(path, tensor.address(), 0, false)
    }

    /// Records what was found.
    pub fn record(mut self) -> Option<()> {
        for index in (0..self.nodes.len()).rev() {
            let Node { parent, finds, .. } = *self.nodes.get(index)?;
            if let Some(parent) = parent.and_then(|parent| self.nodes.get_mut(parent.0 as usize)) {
                parent.finds = parent.finds.saturating_add(finds);
            }
        }
        for index in 0..self.nodes.len() {
            let node = self.nodes.get(index)?;
            let above = node.parent.and_then(|parent| self.node(parent));
            let outer = above.map_or(ContextId::ROOT, |above| above.context);
            let named = (node.finds >= MIN_FINDS).then(|| self.define(node, above, outer));
            let node = self.nodes.get_mut(index)?;
            (node.context, node.is_namespace) =
                (named.flatten().unwrap_or(outer), named == Some(None));
        }
        for Find { address, path, used_bytes } in &self.finds {
            let path = self.node(*path)?.context;
            if path != ContextId::ROOT {
                record::event(
                    None,
                    Event::Held { address: *address as u64, path, used_bytes: *used_bytes },
                );
            }
        }
        Some(())
    }

    /// Returns the name of the attribute in which `owner` has one of `values`, or `Some(None)` if
    /// that value is its `__dict__`.
    fn attribute<'a>(
        &self,
        owner: Object<'py>,
        values: &[Object<'py>],
        buffer: &'a mut [u8],
    ) -> Option<Option<&'a [u8]>>
    where
        'py: 'a,
    {
        let gil = self.gil;
        if let Some(name) = values.first().and_then(|value| owner.slot_with(*value)) {
            return Some(Some(name.to_bytes()));
        }
        let has_dict = owner.is_instance_of_python()
            || owner.is_class()
            || owner.is_a(c"types.SimpleNamespace");
        let dict = has_dict.then(|| gil.attributes(owner))??;
        match gil.entries(dict).find(|(_, value)| values.contains(value)) {
            Some((name, _)) => Some(Some(gil.text(name, buffer))),
            None => values.contains(&dict).then_some(None),
        }
    }

    /// Defines the context of a path. Returns `None` for a `__dict__`, which has none of its own.
    fn define(
        &self,
        node: &Node<'py>,
        above: Option<&Node<'py>>,
        outer: ContextId,
    ) -> Option<ContextId> {
        let (gil, mut buffer) = (self.gil, [0; 128]);
        let (link, name): (_, &[u8]) = match node.step {
            Step::Function(code) => {
                let [_, _, length] = gil.python.names(code, |text| {
                    buffer.iter_mut().zip(text).map(|(to, from)| *to = *from).count()
                });
                (Link::Function, buffer.get(..length)?)
            }
            Step::Module(name) => (Link::Module, gil.text(name, &mut buffer)),
            Step::Cycle(way) => (
                Link::Cycle,
                self.attribute(node.object, &way, &mut buffer).flatten().unwrap_or_default(),
            ),
            Step::Variable(name) => (Link::Attribute, gil.text(name, &mut buffer)),
            Step::Key(key) if above.is_some_and(|above| above.is_namespace) => {
                (Link::Attribute, gil.text(key, &mut buffer))
            }
            Step::Key(key) => (Link::Key, gil.text(key, &mut buffer)),
            Step::Item => (Link::Item, b""),
            Step::Field(_, owner) => match self.attribute(owner, &[node.object], &mut buffer) {
                Some(name) => (Link::Attribute, name?),
                None => (Link::Inside, b""),
            },
            Step::Base => (Link::Attribute, b"base"),
            Step::Graph => (Link::Graph, b""),
        };
        let mut context = outer;
        record::with_locator(None, |locator| {
            let defined = table::with(&mut locator.writer, |table, writer| {
                let (name, class) =
                    (table.name(writer, name)?, table.name(writer, node.object.class_name())?);
                table.child(writer, outer, Label::Path { link, name, class })
            });
            context = defined.unwrap_or(outer);
            true
        });
        Some(context)
    }
}
