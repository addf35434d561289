//! Names a model's modules, and counts their parameters and buffers.
//!
//! A census is taken when a module is first called from outside any other, and again now and
//! then, since a model may be moved, grown or filled in lazily.

use std::hash::BuildHasher;
use std::time::{Duration, Instant};

use memshim_trace::Map;
use memshim_trace::context::{ContextId, Label};
use memshim_trace::event::{Event, Note};
use memshim_trace::module::{ModuleInfo, Size, Weight};
use memshim_trace::shape::Shape;

use super::Classes;
use super::tensor::Tensor;
use crate::allocator::{push, reserve};
use crate::context::python::objects::{Object, Objects, Weak};
use crate::context::table;
use crate::copier::Copier;
use crate::recording;
use crate::thread::Thread;

const DEEPEST: usize = 64;
/// The most modules, and the most tensors, of one census.
const MOST: usize = 1 << 18;
const PERIOD: Duration = Duration::from_secs(2);

/// All censuses may take this long, and a hundredth of the time since the first.
const ALLOWANCE: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Models {
    /// Calls of a module from outside any other.
    pub passes: u64,
    rounds: u64,
    /// By address. An entry outlives its module, and its weak reference says when it has.
    known: Map<usize, Known>,
    parts: Map<ContextId, Told>,
    began: Option<Instant>,
    spent: Duration,
    /// The census in progress: its tensors in order, and by object, where each was last.
    weights: Vec<Counted>,
    places: Map<Object, usize>,
}

struct Known {
    weak: Weak,
    part: ContextId,
    /// The address of the whole model.
    root: usize,
}

/// What has been recorded of a part, which may be one module after another.
#[derive(Default)]
pub struct Told {
    pub first_pass: Option<u64>,
    /// A hash.
    pub shapes: Option<u64>,
    size: Option<Size>,
    rounds: u64,
    /// Of a whole model: its module's address, its passes, its last census and a hash of its tensors.
    owner: usize,
    passes: u64,
    counted: Option<(Instant, u64)>,
}

struct Counted {
    /// The address of its data, and its shape, where those could be read.
    data: Option<usize>,
    shape: Option<Shape>,
    module: ContextId,
    is_parameter: bool,
    /// Where the same tensor came up before.
    earlier: Option<usize>,
}

/// The work of one census.
struct Walk {
    objects: Objects,
    /// Another thread may be giving a parameter a new storage, which needs no GIL.
    memory: Copier,
    root: usize,
    /// A model that is new takes its modules over from any other.
    is_new: bool,
    path: [Option<Object>; DEEPEST],
    visits: usize,
}

fn children(objects: Objects, module: Object) -> impl Iterator<Item = (Object, Object)> {
    let entries = objects
        .attribute(module, c"_modules")
        .into_iter()
        .flat_map(move |all| objects.entries(all));
    entries.filter(move |(_, child)| is_module(objects, *child))
}

fn is_module(objects: Objects, object: Object) -> bool {
    Classes::get().is_some_and(|classes| objects.is_instance(object, classes.module))
}

/// `torch.compile` wraps a model in a module that the user never wrote.
fn unwrapped(objects: Objects, module: Object) -> Object {
    let inner =
        objects.attribute(module, c"_modules").and_then(|all| objects.item(all, c"_orig_mod"));
    inner.filter(|inner| is_module(objects, *inner)).unwrap_or(module)
}

/// How far below `outer` the module lies.
fn depth_in(
    objects: Objects,
    outer: Object,
    module: Object,
    visits: &mut usize,
    depth: usize,
) -> Option<usize> {
    *visits = visits.checked_sub(1).filter(|_| depth < DEEPEST)?;
    if outer == module {
        return Some(depth);
    }
    children(objects, outer)
        .find_map(|(_, child)| depth_in(objects, child, module, visits, depth + 1))
}

/// The whole model that `module` is part of. It need never be called itself: Lightning and
/// `generate` call its methods. But then one of the callers has it in a variable.
fn root_of(objects: Objects, module: Object) -> Object {
    let locals = objects
        .python
        .frames(objects.python.top_frame())
        .flat_map(|frame| objects.variables(frame));
    let globals = objects.module(c"__main__").and_then(|main| objects.attributes(main));
    let values = locals
        .chain(globals.into_iter().flat_map(|all| objects.entries(all)))
        .map(|(_, value)| value);
    let mut visits = MOST;
    let outer = values.filter(|value| is_module(objects, *value));
    let depths =
        outer.filter_map(|outer| Some((depth_in(objects, outer, module, &mut visits, 0)?, outer)));
    depths.max_by_key(|(depth, _)| *depth).map_or(module, |(_, outer)| outer)
}

impl Models {
    fn alive(&self, address: usize) -> Option<&Known> {
        self.known.get(&address).filter(|known| known.weak.is(address))
    }

    #[inline]
    pub fn part_of(&self, module: Object) -> Option<ContextId> {
        self.alive(module.address()).map(|known| known.part)
    }

    pub fn told(&mut self, part: ContextId) -> Option<&mut Told> {
        reserve(&mut self.parts, usize::MAX)?;
        Some(self.parts.entry(part).or_default())
    }

    /// Call it when a pass has returned. Of the models that a round goes through, one ends it.
    pub fn ends_a_round(&mut self, part: ContextId) -> Option<bool> {
        let rounds = self.rounds;
        let told =
            self.told(part).filter(|told| told.size.is_none_or(|size| size.parameters > 0))?;
        told.rounds = rounds.max(told.rounds + 1);
        self.rounds = told.rounds;
        Some(self.rounds > rounds)
    }

    /// Call it as a pass through `module` begins. It counts the model if that is due.
    pub fn take_census(&mut self, objects: Objects, module: Object) -> Option<()> {
        let now = Instant::now();
        let root = self.alive(module.address()).map(|known| known.root);
        let root = root.and_then(|root| Some((root, self.alive(root)?.part)));
        if let Some((_, part)) = root {
            let told = self.told(part)?;
            told.passes += 1;
            let is_recent = told.counted.is_some_and(|(at, _)| now - at < PERIOD);
            (told.passes.is_power_of_two() || !is_recent).then_some(())?;
        } else if !Thread::current().operators.is_empty()
            && objects.without_gc(|| objects.attribute(module, c"_graph").is_some())
        {
            // A graph that the compiler has made is no model.
            return None;
        }
        (self.spent < ALLOWANCE + (now - *self.began.get_or_insert(now)) / 100).then_some(())?;
        let _errno = crate::errno::Keep::new();
        objects.without_gc(|| match root {
            // SAFETY: its weak reference has just shown that it is alive.
            Some((root, part)) => self.count(objects, unsafe { Object::at(root) }?, part, false),
            None => self.adopt(objects, root_of(objects, module)),
        });
        self.spent += now.elapsed();
        Some(())
    }

    /// Gives a model the first name of its class that no live model has.
    fn adopt(&mut self, objects: Objects, root: Object) -> Option<()> {
        if self.known.len() == self.known.capacity() {
            let dead = self.known.extract_if(|address, known| !known.weak.is(*address));
            dead.for_each(|(_, known)| objects.stop_watching(&known.weak));
        }
        let inner = unwrapped(objects, root);
        for number in 1..=1024u32 {
            let mut digits = std::io::Cursor::new([0; 4]);
            std::io::Write::write_fmt(&mut digits, format_args!("{number}")).ok()?;
            let name = digits.get_ref().get(..digits.position() as usize)?;
            let part = define(ContextId::ROOT, name, inner)?;
            let owner = self.told(part)?.owner;
            if owner == inner.address() || self.alive(owner).is_none_or(|known| known.part != part)
            {
                let told = self.told(part)?;
                (told.owner, told.passes) = (inner.address(), 1);
                return self.count(objects, root, part, true);
            }
        }
        None
    }

    fn count(
        &mut self,
        objects: Objects,
        root: Object,
        part: ContextId,
        is_new: bool,
    ) -> Option<()> {
        self.weights.clear();
        self.places.clear();
        let address = unwrapped(objects, root).address();
        let memory = Copier::new()?;
        self.visit(
            &mut Walk { objects, memory, root: address, is_new, path: [None; _], visits: 0 },
            root,
            Some(part),
            0,
        );

        let hasher = foldhash::fast::FixedState::default();
        let hash =
            self.weights.iter().fold(0, |hash, counted| hasher.hash_one((hash, counted.data)));
        let told = self.told(part)?;
        let before = told.counted.replace((Instant::now(), hash));
        // New tensors can have the old addresses, so the early censuses tell all in any case.
        if before.is_none_or(|(_, before)| before != hash) || told.passes.is_power_of_two() {
            for counted in self.weights.iter().filter(|counted| counted.earlier.is_none()) {
                let Counted { data, shape, module, is_parameter, .. } = *counted;
                let Some(address) = data.map(|data| data as u64) else { continue };
                let weight = Weight { module, is_parameter, shape };
                recording::record(None, Event::Note(Note::Weight { address, weight }));
            }
        }
        Some(())
    }

    /// A module that has come up under another name has no `part`, and only adds its tensors.
    fn visit(
        &mut self,
        walk: &mut Walk,
        wrapper: Object,
        part: Option<ContextId>,
        depth: usize,
    ) -> Option<()> {
        let (objects, first) = (walk.objects, self.weights.len());
        let module = unwrapped(objects, wrapper);
        walk.visits += 1;
        (walk.visits < MOST && !walk.path.get(..depth)?.contains(&Some(module))).then_some(())?;
        *walk.path.get_mut(depth)? = Some(module);
        reserve(&mut self.places, usize::MAX)?;
        self.places.insert(module, 0);
        if let Some(part) = part {
            self.know(walk, wrapper, part)?;
            self.know(walk, module, part)?;
        }

        let owner = part.unwrap_or_default();
        for (name, is_parameter) in [(c"_parameters", true), (c"_buffers", false)] {
            match objects.attribute(module, name).filter(|all| all.is_dict()) {
                Some(all) => {
                    for (_, object) in
                        objects.entries(all).filter(|(_, value)| Tensor::is_one(objects, *value))
                    {
                        self.add(walk, Some(object), owner, is_parameter)?;
                    }
                }
                // A scripted module keeps them in C++.
                None => self.add(walk, None, owner, is_parameter)?,
            }
        }
        for (name, child) in children(objects, module) {
            let inner = unwrapped(objects, child);
            let parent = part.filter(|_| !self.places.contains_key(&inner));
            let part =
                parent.and_then(|parent| define(parent, objects.text(name, &mut [0; 128]), inner));
            self.visit(walk, child, part, depth + 1);
        }

        let (part, size) = (part?, self.size_from(first)?);
        if self.told(part)?.size.replace(size) != Some(size) {
            recording::record(None, Event::Note(Note::Module(part, ModuleInfo::Size(size))));
        }
        Some(())
    }

    fn know(&mut self, walk: &Walk, module: Object, part: ContextId) -> Option<()> {
        let root = self.alive(module.address()).map(|known| known.root);
        if walk.is_new || root.is_none_or(|root| root == walk.root || self.alive(root).is_none()) {
            reserve(&mut self.known, usize::MAX)?;
            let known = Known { weak: walk.objects.watch(module)?, part, root: walk.root };
            if let Some(before) = self.known.insert(module.address(), known) {
                walk.objects.stop_watching(&before.weak);
            }
        }
        Some(())
    }

    fn add(
        &mut self,
        walk: &mut Walk,
        object: Option<Object>,
        module: ContextId,
        is_parameter: bool,
    ) -> Option<()> {
        reserve(&mut self.places, usize::MAX)?;
        let earlier = object.and_then(|object| self.places.insert(object, self.weights.len()));
        let tensor = object.and_then(|object| Tensor::of(walk.objects, object));
        let data = tensor.and_then(|tensor| tensor.data(&mut walk.memory));
        let shape = tensor.and_then(|tensor| tensor.shape(&mut walk.memory));
        push(&mut self.weights, Counted { data, shape, module, is_parameter, earlier }, usize::MAX)
    }

    /// Of the tensors from `first` on. `None` if one of them cannot be read.
    fn size_from(&self, first: usize) -> Option<Size> {
        let mut size = Size::default();
        let own = self
            .weights
            .iter()
            .skip(first)
            .filter(|counted| counted.earlier.is_none_or(|at| at < first));
        for counted in own {
            let shape = counted.shape?;
            let bytes = if counted.is_parameter {
                &mut size.parameter_bytes
            } else {
                &mut size.buffer_bytes
            };
            *bytes = bytes.saturating_add(shape.bytes()?);
            size.parameters = size.parameters.saturating_add(if counted.is_parameter {
                shape.elements()
            } else {
                0
            });
        }
        Some(size)
    }
}

fn define(parent: ContextId, name: &[u8], module: Object) -> Option<ContextId> {
    let mut part = None;
    recording::with_pen(None, |pen| {
        part = table::with(pen, |table, pen| {
            let (name, class) = (table.name(pen, name)?, table.name(pen, module.class_name())?);
            table.child(pen, parent, Label::ModulePath { name, class })
        });
        true
    });
    part
}
