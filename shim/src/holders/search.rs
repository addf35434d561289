//! Traverses Python's objects for a holder scan. A block is attributed to the first path that
//! reaches it, so the longest-lived roots go first: the script's globals, then the user's functions
//! from the outermost in, then the rest.

use std::time::Instant;

use memshim_trace::Map;
use memshim_trace::origin::is_user_file;

use super::paths::{MAX_ENTRIES, PathId, Paths, Step};
use crate::abi::cpython::{Buffer, Gil, Object, allocator};
use crate::abi::torch::Classes;
use crate::abi::torch::node::{GraphReader, Node};
use crate::abi::torch::tensor::Tensor;
use crate::record::samples;
use crate::sys::allocator::{push, reserve};
use crate::writer::Recording;

/// Objects with a refcount of 1 are entered at once, down to this depth, and need no entry in
/// `seen`.
const MAX_DEPTH: u32 = 10;

/// The most keys that a dict may have for each to get its own path: outside any container, and
/// within one. A larger dict is treated as a container, whose values share a path.
const MAX_NAMED_KEYS: [usize; 2] = [256, 32];

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Tensor,
    Array,
    ByteArray,
    Other,
}

pub struct Search<'py> {
    pub gil: Gil<'py>,
    pub paths: Paths<'py>,
    recording: &'static Recording,
    deadline: Instant,
    work: u32,
    pub is_cut_short: bool,
    /// The containers that more than one reference leads to.
    seen: Map<usize, ()>,
    kinds: Map<Object<'py>, Kind>,
    queue: Vec<(Object<'py>, PathId)>,
    classes: Vec<(Object<'py>, PathId)>,
    pub graphs: GraphReader,
    pub graph_roots: Vec<GraphRoot>,
}

/// The `grad_fn` of a tensor that the scan has found at `path`.
pub struct GraphRoot {
    pub node: Node,
    pub path: PathId,
    /// The number of the thread that made the node, and the node's own number.
    pub numbers: Option<(u64, u64)>,
    /// How many roots were found before this one.
    pub order: usize,
}

impl<'py> Search<'py> {
    pub fn new(recording: &'static Recording, gil: Gil<'py>, deadline: Instant) -> Option<Self> {
        Some(Self {
            gil,
            paths: Paths::new(gil),
            recording,
            deadline,
            work: 0,
            is_cut_short: false,
            seen: Map::default(),
            kinds: Map::default(),
            queue: Vec::new(),
            classes: Vec::new(),
            graphs: GraphReader::new()?,
            graph_roots: Vec::new(),
        })
    }

    /// Scans from the script's globals, and from the variables of every running function.
    pub fn search_script_and_stacks(&mut self) {
        // Every function refers to its module's globals, which are roots of their own.
        self.gil.modules().for_each(|(_, globals)| _ = self.is_first_visit(globals.address()));
        self.modules(true);
        self.functions(true);
        self.functions(false);
    }

    /// Scans from the globals of all other modules, and from the classes that have been found.
    pub fn search_libraries(&mut self) {
        self.modules(false);
        while let Some((class, path)) = self.classes.pop() {
            self.root(class, path);
        }
    }

    /// Counts one piece of work, and returns false once the scan has run out of time or room.
    #[inline]
    pub fn goes_on(&mut self) -> bool {
        self.work = self.work.wrapping_add(1);
        self.is_cut_short |= self.work.is_multiple_of(512) && Instant::now() > self.deadline;
        !self.is_cut_short
    }

    pub fn has_seen(&self, address: usize) -> bool {
        self.seen.contains_key(&address)
    }

    pub fn is_first_visit(&mut self, address: usize) -> bool {
        self.is_cut_short |= reserve(&mut self.seen, MAX_ENTRIES).is_none();
        !self.is_cut_short && self.seen.insert(address, ()).is_none()
    }

    fn modules(&mut self, the_script: bool) {
        let gil = self.gil;
        let is_script = |name| gil.text(name, &mut [0; 16]) == b"__main__";
        for (name, globals) in gil.modules().filter(|(name, _)| is_script(*name) == the_script) {
            let Some(module) = self.paths.child(None, Step::Module(name), globals) else { return };
            self.variables(module, gil.entries(globals));
        }
        self.drain();
    }

    fn functions(&mut self, the_users: bool) {
        let (gil, python) = (self.gil, self.gil.python);
        let mut frames = Vec::new();
        for frame in gil.threads().flat_map(|top| python.frames(Some(top))) {
            let code = python
                .code_of(frame)
                .filter(|code| python.names(*code, is_user_file).first() == Some(&the_users));
            code.and_then(|code| push(&mut frames, (frame, code), MAX_ENTRIES));
        }
        for (frame, code) in frames.into_iter().rev() {
            let Some(object) = gil.code_object(code) else { continue };
            let Some(function) = self.paths.child(None, Step::Function(code), object) else {
                return;
            };
            self.variables(function, gil.variables(frame));
            self.drain();
        }
    }

    fn variables(
        &mut self,
        scope: PathId,
        variables: impl Iterator<Item = (Object<'py>, Object<'py>)>,
    ) {
        for (name, value) in variables {
            // All variables are queued before any is entered, so that each value is named after its
            // own variable.
            self.visit(scope, Step::Variable(name), value, MAX_DEPTH);
        }
    }

    pub fn root(&mut self, object: Object<'py>, path: PathId) {
        self.enter(object, path, 0);
        self.drain();
    }

    fn drain(&mut self) {
        let mut next = 0;
        while let Some(&(object, path)) = self.queue.get(next) {
            self.enter(object, path, 0);
            next += 1;
        }
        self.queue.clear();
    }

    /// Enters or queues an object that `step` leads to from `parent`. Returns whether the scan goes
    /// on.
    fn visit(&mut self, parent: PathId, step: Step<'py>, object: Object<'py>, depth: u32) -> bool {
        if !self.goes_on() {
            return false;
        }
        let (is_container, kind) = (self.gil.is_container(object), self.kind_of(object));
        let is_known = is_container
            && if object.is_exclusive() {
                self.has_seen(object.address())
            } else {
                !self.is_first_visit(object.address())
            };
        let is_negligible = !is_container
            && kind == Kind::Other
            && !self.is_recorded(object.block(), object.bytes());
        if is_known || is_negligible {
            return true;
        }
        let done =
            self.paths.child(Some(parent), step, object).and_then(|path| match is_container {
                true if object.is_class() => push(&mut self.classes, (object, path), MAX_ENTRIES),
                true if depth >= MAX_DEPTH || !object.is_exclusive() => {
                    push(&mut self.queue, (object, path), MAX_ENTRIES)
                }
                _ => self.enter(object, path, depth + 1),
            });
        self.is_cut_short |= done.is_none();
        !self.is_cut_short
    }

    /// Whether a block of Python's can be in the trace at all.
    #[inline]
    fn is_recorded(&self, address: usize, bytes: usize) -> bool {
        bytes > allocator::MAX_SMALL_BYTES - 32 || samples::has(self.recording, address)
    }

    fn note(&mut self, path: PathId, address: usize, bytes: usize) -> Option<()> {
        if samples::has(self.recording, address) {
            self.paths.find(path, address, bytes as u64, false)
        } else if self.is_recorded(address, bytes) {
            self.paths.find(path, allocator::heap_block_of(address), bytes as u64, false)
        } else {
            Some(())
        }
    }

    #[inline]
    fn kind_of(&mut self, object: Object<'py>) -> Kind {
        if let Some(kind) = self.kinds.get(&object.class()) {
            return *kind;
        }
        let kind = match object {
            _ if Classes::is_tensor(self.gil, object) => Kind::Tensor,
            _ if object.is_a(c"numpy.ndarray") => Kind::Array,
            _ if object.is_a(c"bytearray") => Kind::ByteArray,
            _ => Kind::Other,
        };
        reserve(&mut self.kinds, MAX_ENTRIES).map(|()| self.kinds.insert(object.class(), kind));
        kind
    }

    /// Notes the object's own blocks, and visits what it refers to.
    fn enter(&mut self, object: Object<'py>, path: PathId, depth: u32) -> Option<()> {
        let gil = self.gil;
        self.note(path, object.block(), object.bytes())?;
        match self.kind_of(object) {
            Kind::Tensor => {
                if let Some(tensor) = Tensor::of(gil, object) {
                    self.paths.find_tensor(path, tensor, &mut self.graphs.memory)?;
                    if let Some(node) = self.graphs.node_of(tensor) {
                        let (numbers, order) =
                            (self.graphs.numbers_of(node), self.graph_roots.len());
                        push(
                            &mut self.graph_roots,
                            GraphRoot { node, path, numbers, order },
                            MAX_ENTRIES,
                        )?;
                    }
                }
            }
            // An array that does not own its data keeps the owner alive.
            Kind::Array => match object.array_data()? {
                (_, Some(base)) if depth <= MAX_DEPTH + 2 => {
                    _ = self.visit(path, Step::Base, base, depth)
                }
                (_, Some(_)) => {}
                (data, None) => self.paths.find(path, data, 0, false)?,
            },
            Kind::ByteArray => {
                let Buffer { address, bytes } = object.bytearray_buffer()?;
                self.note(path, address, bytes)?
            }
            Kind::Other => {}
        }
        if let Some(Buffer { address, bytes }) = object.table_buffer() {
            self.note(path, address, bytes)?;
        }

        if object.is_dict() {
            let [outside, within] = MAX_NAMED_KEYS;
            let names_keys = object.dict_length()
                <= if self.paths.is_within_container(path) { within } else { outside };
            for (key, value) in gil.entries(object) {
                let step = if names_keys && key.key_hash().is_some() {
                    Step::Key(key)
                } else {
                    Step::Item
                };
                (self.visit(path, Step::Item, key, depth) && self.visit(path, step, value, depth))
                    .then_some(())?;
            }
        } else if gil.is_container(object) {
            let (is_collection, mut place) = (object.is_collection(), 0u8);
            gil.traverse(object, &mut |child| {
                place = place.saturating_add(1);
                let step = if is_collection { Step::Item } else { Step::Field(place, object) };
                self.visit(path, step, child, depth)
            });
        }
        Some(())
    }
}
