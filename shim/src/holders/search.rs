//! The search through Python's objects. A block is its first finder's, so the most lasting roots
//! go first: the script's globals, then the user's functions from the outermost in, then the rest.

use std::time::Instant;

use memshim_trace::Map;
use memshim_trace::holder::ScanScope;
use memshim_trace::origin::is_user_file;

use super::paths::{PathId, Paths, Step};
use super::{cycles, graphs};
use crate::allocator::{push, reserve};
use crate::context::python::objects::{Object, Objects};
use crate::context::torch::node::{GraphReader, Node};
use crate::context::torch::tensor::Tensor;
use crate::hooks::pymalloc;
use crate::peek::read;
use crate::recording::Process;

/// The most entries in any of the search's tables. It stops when one is full.
pub const MOST: usize = 1 << 20;

/// Exclusive objects are entered at once, down to this depth, and need no table.
const DEEPEST: u32 = 10;

/// A dict with more keys, or within a container with more than the second, is itself a container.
const MAX_NAMED_KEYS: [usize; 2] = [256, 32];

/// Python gives larger blocks to malloc.
const SMALL_BYTES: usize = 512;

/// Where these keep their contents. The fields are part of CPython's and NumPy's binary interfaces.
const LENGTH: usize = 16;
const LIST_ITEMS: usize = 24;
const BYTEARRAY_BYTES: usize = 32;
const DICT_KEYS: usize = 32;
const ARRAY_DATA: usize = 16;
const ARRAY_BASE: usize = 48;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Tensor,
    Array,
    ByteArray,
    Other,
}

pub struct Search {
    pub objects: Objects,
    pub paths: Paths,
    process: &'static Process,
    deadline: Instant,
    work: u32,
    pub is_cut_short: bool,
    /// The containers that more than one reference leads to.
    seen: Map<usize, ()>,
    kinds: Map<Object, Kind>,
    queue: Vec<(Object, PathId)>,
    classes: Vec<(Object, PathId)>,
    pub graphs: GraphReader,
    pub graph_roots: Vec<GraphRoot>,
}

/// The `grad_fn` of a tensor that the search has found at `path`.
pub struct GraphRoot {
    pub node: Node,
    pub path: PathId,
    /// Of the thread that made the node, and of the node.
    pub numbers: Option<(u64, u64)>,
    /// Its place in the order of finding.
    pub order: usize,
}

pub fn run(process: &'static Process, objects: Objects, reach: ScanScope, deadline: Instant) {
    let Some(graphs) = GraphReader::new() else { return };
    let mut search = Search {
        objects,
        paths: Paths::new(objects),
        process,
        deadline,
        work: 0,
        is_cut_short: false,
        seen: Map::default(),
        kinds: Map::default(),
        queue: Vec::new(),
        classes: Vec::new(),
        graphs,
        graph_roots: Vec::new(),
    };
    // Every function refers to its module's globals, which are roots of their own.
    objects.modules().for_each(|(_, globals)| _ = search.is_first_visit(globals.address()));
    search.modules(true);
    search.functions(true);
    search.functions(false);
    if reach == ScanScope::Far {
        search.modules(false);
        while let Some((class, path)) = search.classes.pop() {
            search.root(class, path);
        }
        cycles::find(&mut search);
    }
    graphs::follow(&mut search);
    search.paths.tell();
}

impl Search {
    /// Call it for each piece of work. It returns false once there is no time or no room.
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
        self.is_cut_short |= reserve(&mut self.seen, MOST).is_none();
        !self.is_cut_short && self.seen.insert(address, ()).is_none()
    }

    fn modules(&mut self, the_script: bool) {
        let objects = self.objects;
        let is_script = |name| objects.text(name, &mut [0; 16]) == b"__main__";
        for (name, globals) in objects.modules().filter(|(name, _)| is_script(*name) == the_script)
        {
            let Some(module) = self.paths.child(None, Step::Module(name), globals) else { return };
            self.variables(module, objects.entries(globals));
        }
        self.drain();
    }

    fn functions(&mut self, the_users: bool) {
        let (objects, python) = (self.objects, self.objects.python);
        let mut frames = Vec::new();
        for frame in objects.threads().flat_map(|top| python.frames(Some(top))) {
            let code = python
                .code_of(frame)
                .filter(|code| python.names(*code, is_user_file).first() == Some(&the_users));
            code.and_then(|code| push(&mut frames, (frame, code), MOST));
        }
        for (frame, code) in frames.into_iter().rev() {
            // SAFETY: the frame keeps its code alive.
            let Some(code) = (unsafe { Object::at(code) }) else { continue };
            let Some(function) = self.paths.child(None, Step::Function(code), code) else { return };
            self.variables(function, objects.variables(frame));
            self.drain();
        }
    }

    fn variables(&mut self, scope: PathId, variables: impl Iterator<Item = (Object, Object)>) {
        for (name, value) in variables {
            // All are queued before any is entered, so that each gets its own name.
            self.visit(scope, Step::Variable(name), value, DEEPEST);
        }
    }

    pub fn root(&mut self, object: Object, path: PathId) {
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

    /// Returns whether the search goes on.
    fn visit(&mut self, parent: PathId, step: Step, object: Object, depth: u32) -> bool {
        if !self.goes_on() {
            return false;
        }
        let (is_container, kind) = (self.objects.is_container(object), self.kind_of(object));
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
                true if object.is_class() => push(&mut self.classes, (object, path), MOST),
                true if depth >= DEEPEST || !object.is_exclusive() => {
                    push(&mut self.queue, (object, path), MOST)
                }
                _ => self.enter(object, path, depth + 1),
            });
        self.is_cut_short |= done.is_none();
        !self.is_cut_short
    }

    /// Whether a block of Python's can be in the trace at all.
    #[inline]
    fn is_recorded(&self, address: usize, bytes: usize) -> bool {
        bytes > SMALL_BYTES - 32 || self.process.samples.has(address)
    }

    fn note(&mut self, path: PathId, address: usize, bytes: usize) -> Option<()> {
        if self.process.samples.has(address) {
            self.paths.find(path, address, bytes as u64, false)
        } else if self.is_recorded(address, bytes) {
            self.paths.find(path, pymalloc::heap_block_of(address), bytes as u64, false)
        } else {
            Some(())
        }
    }

    #[inline]
    fn kind_of(&mut self, object: Object) -> Kind {
        if let Some(kind) = self.kinds.get(&object.class()) {
            return *kind;
        }
        let kind = match object {
            _ if Tensor::is_one(self.objects, object) => Kind::Tensor,
            _ if object.is_a(c"numpy.ndarray") => Kind::Array,
            _ if object.is_a(c"bytearray") => Kind::ByteArray,
            _ => Kind::Other,
        };
        reserve(&mut self.kinds, MOST).map(|()| self.kinds.insert(object.class(), kind));
        kind
    }

    /// Notes the object's own blocks, and visits what it refers to.
    fn enter(&mut self, object: Object, path: PathId, depth: u32) -> Option<()> {
        let objects = self.objects;
        // SAFETY: each field is read only from an object of the kind that has it.
        let field = |offset| unsafe { read::<usize>(object.address(), offset) };
        self.note(path, object.block(), object.bytes())?;
        match self.kind_of(object) {
            Kind::Tensor => {
                if let Some(tensor) = Tensor::of(objects, object) {
                    self.paths.find_tensor(path, tensor, &mut self.graphs.memory)?;
                    if let Some(node) = self.graphs.node_of(tensor) {
                        let (numbers, order) =
                            (self.graphs.numbers_of(node), self.graph_roots.len());
                        push(
                            &mut self.graph_roots,
                            GraphRoot { node, path, numbers, order },
                            MOST,
                        )?;
                    }
                }
            }
            // An array that does not own its data keeps the owner alive.
            Kind::Array => match Object::if_sound(field(ARRAY_BASE)) {
                Some(base) if depth <= DEEPEST + 2 => _ = self.visit(path, Step::Base, base, depth),
                Some(_) => {}
                None => self.paths.find(path, field(ARRAY_DATA), 0, false)?,
            },
            Kind::ByteArray => self.note(path, field(BYTEARRAY_BYTES), field(LENGTH))?,
            Kind::Other if object.is_list() => {
                self.note(path, field(LIST_ITEMS), 16 * field(LENGTH))?
            }
            Kind::Other => {}
        }

        if object.is_dict() {
            self.note(path, field(DICT_KEYS), 64 * field(LENGTH))?;
            let [alone, within] = MAX_NAMED_KEYS;
            let names_keys =
                field(LENGTH) <= if self.paths.is_within_container(path) { within } else { alone };
            for (key, value) in objects.entries(object) {
                let step = if names_keys && key.key_hash().is_some() {
                    Step::Key(key)
                } else {
                    Step::Item
                };
                (self.visit(path, Step::Item, key, depth) && self.visit(path, step, value, depth))
                    .then_some(())?;
            }
        } else if objects.is_container(object) {
            let (is_collection, mut place) = (object.is_collection(), 0u8);
            objects.traverse(object, &mut |child| {
                place = place.saturating_add(1);
                let step = if is_collection { Step::Item } else { Step::Field(place, object) };
                self.visit(path, step, child, depth)
            });
        }
        Some(())
    }
}
