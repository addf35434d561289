//! The names and contexts that this process has defined.
//!
//! Both are told apart by content, so a job that compiles the same code again and again does not
//! make the table grow. A definition is written to the ring before its id is given out, and ids
//! count up in the order of writing, which is how the reader knows them.

use std::hash::{BuildHasher, Hash};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{MutexGuard, PoisonError};

use memshim_trace::Map;
use memshim_trace::context::{Context, ContextId, Function, Label, MAX_CONTEXTS, NameId};
use memshim_trace::coverage::BlindSpot;
use memshim_trace::event::{Event, Note};

use super::python::{Position, Python};
use super::traits::{self, Node};
use crate::recording::{Pen, Process};
use crate::thread::Thread;

const MAX_MARKS: u32 = 4096;

/// Rises whenever a code object that the table knew has died. What a thread has cached under an
/// older number may name another code object at the same address.
static EPOCH: AtomicU32 = AtomicU32::new(1);

#[inline]
pub fn epoch() -> u32 {
    EPOCH.load(Ordering::Acquire)
}

#[derive(Default)]
pub struct Table {
    /// By a 64-bit hash of the text, which is not kept.
    names: Map<u64, NameId>,
    /// By the address of a code object, with its traits.
    functions: Map<usize, (Function, u32)>,
    contexts: Map<Context, ContextId>,
    marks: u32,
    last_stamp: u64,
    full: bool,
}

#[inline]
pub fn hash(text: &[u8]) -> u64 {
    foldhash::quality::FixedState::default().hash_one(text)
}

fn lock(process: &Process) -> MutexGuard<'_, Table> {
    process.contexts.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `define` on the table, under its lock.
#[cold]
pub fn with<T>(pen: &mut Pen<'_>, define: impl FnOnce(&mut Table, &mut Pen<'_>) -> T) -> T {
    let _errno = crate::errno::Keep::new();
    let mut table = lock(pen.process);
    // Even on a coarse clock, what this thread writes next sorts after every definition so far.
    pen.thread.stamps.last.set(pen.thread.stamps.last.get().max(table.last_stamp));
    let defined = define(&mut table, pen);
    pen.process.publish_table_bytes();
    table.last_stamp = pen.thread.stamps.last.get();
    defined
}

pub fn forget_code(code: usize) {
    let Some(process) = Process::current() else { return };
    let _errno = crate::errno::Keep::new();
    let _busy = Thread::current().busy.raise();
    if lock(process).functions.remove(&code).is_some() {
        EPOCH.fetch_add(1, Ordering::Release);
    }
}

impl Table {
    /// The context of a frame that `parent` called. A frame that is not shown gives `parent`.
    pub fn frame(
        &mut self,
        pen: &mut Pen<'_>,
        python: &Python,
        parent: Node,
        at: Position,
    ) -> Option<Node> {
        if !python.has_code(at) {
            return Some(parent);
        }
        let (function, traits) = match self.functions.get(&at.code) {
            Some(function) => *function,
            None => {
                let [file, name, qualified_name] =
                    python.names(at.code, |text| self.name(pen, text));
                let function =
                    Function { file: file?, name: name?, qualified_name: qualified_name? };
                make_room(&mut self.functions, &mut self.full, pen)?;
                *self.functions.entry(at.code).or_insert((function, traits::of(python, at)))
            }
        };
        let Some(line) = python.line(at) else { return Some(parent) };
        let context = self.child(pen, parent.context(), Label::Frame { function, line })?;
        Some(parent.callee(context, traits))
    }

    /// A job that numbers its marks would fill the table, so only the first names are kept.
    pub fn mark(&mut self, pen: &mut Pen<'_>, name: &[u8]) -> Option<ContextId> {
        if !self.names.contains_key(&hash(name)) {
            self.marks = Some(self.marks + 1).filter(|marks| *marks <= MAX_MARKS)?;
        }
        let name = self.name(pen, name)?;
        self.child(pen, ContextId::ROOT, Label::Mark(name))
    }

    pub fn name(&mut self, pen: &mut Pen<'_>, text: &[u8]) -> Option<NameId> {
        let key = hash(text);
        if let Some(id) = self.names.get(&key) {
            return Some(*id);
        }
        make_room(&mut self.names, &mut self.full, pen)?;
        let id = pen.write(Event::Name(text)).then_some(NameId(self.names.len() as u32))?;
        self.names.insert(key, id);
        Some(id)
    }

    pub fn child(
        &mut self,
        pen: &mut Pen<'_>,
        parent: ContextId,
        label: Label,
    ) -> Option<ContextId> {
        let context = Context { parent, label };
        if let Some(id) = self.contexts.get(&context) {
            return Some(*id);
        }
        make_room(&mut self.contexts, &mut self.full, pen)?;
        let id = pen
            .write(Event::Context(context))
            .then_some(ContextId(self.contexts.len() as u32 + 1))?;
        self.contexts.insert(context, id);
        Some(id)
    }
}

/// Makes sure that one more entry fits, so that an insertion cannot abort the job.
fn make_room<K: Hash + Eq, V>(
    map: &mut Map<K, V>,
    full: &mut bool,
    pen: &mut Pen<'_>,
) -> Option<()> {
    if crate::allocator::reserve(map, MAX_CONTEXTS as usize).is_some() {
        return Some(());
    }
    *full = *full || pen.write(Event::Note(Note::Blind(BlindSpot::ContextsFull)));
    None
}
