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
use memshim_trace::event::{BlindSpot, Event, Note};

use super::python::{Position, Python};
use crate::recording::{Pen, Process};
use crate::thread::Thread;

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
    functions: Map<usize, Function>,
    contexts: Map<Context, ContextId>,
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
    pen.thread.last_stamp.set(pen.thread.last_stamp.get().max(table.last_stamp));
    let defined = define(&mut table, pen);
    table.last_stamp = pen.thread.last_stamp.get();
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
        parent: ContextId,
        at: Position,
    ) -> Option<ContextId> {
        if !python.has_code(at) {
            return Some(parent);
        }
        let function = match self.functions.get(&at.code) {
            Some(function) => *function,
            None => {
                let [file, name, qualified_name] = python.names(at, |text| self.name(pen, text));
                let function =
                    Function { file: file?, name: name?, qualified_name: qualified_name? };
                make_room(&mut self.functions, &mut self.full, pen)?;
                self.functions.insert(at.code, function);
                super::landmarks::learn(python, at);
                function
            }
        };
        match python.line(at) {
            Some(line) => self.child(pen, parent, Label::Frame { function, line }),
            None => Some(parent),
        }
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
    // From the start, enough to be a mapping of its own and stay out of the arena.
    let entries = if map.capacity() == 0 { 2048 } else { 1 };
    if map.len() < MAX_CONTEXTS as usize && map.try_reserve(entries).is_ok() {
        return Some(());
    }
    *full = *full || pen.write(Event::Note(Note::Blind(BlindSpot::ContextsFull)));
    None
}
