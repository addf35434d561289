//! Writes the story of a program's tensors.

use super::Blocks;
use super::blocks::Numbered;
use crate::Map;
use crate::context::ContextId;
use crate::model::Story;
use crate::module::Weight;
use crate::pool::PoolKind;
use crate::steps::Tally;
use crate::story::repeats::Packer;
use crate::story::{Chapter, Entry, Form, Opening};

/// A longer volume would be slow to play.
const MOST_ENTRIES: u64 = 4 << 20;

/// A volume's size is counted in packed entries, and a form takes as much room as so many.
const MOST_SIZE: u64 = 256 << 10;
const FORM_SIZE: u64 = 4;

/// With more tensors alive, an opening might not fit a frame.
const MOST_ALIVE: usize = 4 << 20;

#[derive(Default)]
pub struct Teller {
    packer: Packer,
    /// The open volume's.
    forms: Vec<Form>,
    form_numbers: Map<Form, u32>,
    made: u64,
    position: u64,
    operators: u64,
    /// The open volume's first position, and its size so far.
    opened_at: u64,
    size: u64,
    /// At what size a volume is full. Never, for a teller that has taken over from another.
    full_size: Option<u64>,
    chapter: Chapter,
}

impl Teller {
    /// Several volumes have to fit a trace of `limit_bytes`.
    pub fn new(limit_bytes: u64) -> Self {
        Self { full_size: Some(MOST_SIZE.min(limit_bytes / 256)), ..Self::default() }
    }

    pub fn resume(story: &Story) -> Self {
        Self { forms: story.last().opening.forms.clone(), made: story.made, ..Self::default() }
    }

    pub fn tell(&mut self, entry: Entry) {
        self.position += 1;
        self.packer.push(entry);
    }

    pub fn call(&mut self, context: ContextId, is_operator: bool) {
        self.operators += u64::from(is_operator);
        self.tell(Entry::Call(context));
    }

    pub fn made(&mut self, blocks: &mut Blocks, address: u64, form: Form) {
        let (size, key) = (form.size, (form.pool.kind, address));
        let form = *self.form_numbers.entry(form).or_insert_with(|| {
            self.chapter.forms.push(form);
            self.forms.push(form);
            self.forms.len() as u32 - 1
        });
        // Whatever had this address is gone, even if we did not see it go.
        if let Some(gone) = blocks.numbers.insert(key, Numbered { number: self.made, size, form }) {
            self.tell(Entry::Freed { ago: self.made - gone.number, by: ContextId::ROOT });
        }
        self.made += 1;
        self.tell(Entry::Made(form));
    }

    pub fn freed(&mut self, blocks: &mut Blocks, tensor: (PoolKind, u64), by: ContextId) {
        if let Some(tensor) = blocks.numbers.remove(&tensor) {
            self.tell(Entry::Freed { ago: self.made - tensor.number, by });
        }
    }

    /// A slice of a whole data set does not make the data set an input.
    pub fn input(&mut self, blocks: &Blocks, address: u64, bytes: u64) {
        let is_most = |size: u64| size.saturating_sub(bytes) <= (size / 2).max(512);
        if let Some(tensor) = blocks.tensor(address).filter(|tensor| is_most(tensor.size)) {
            self.tell(Entry::Input { ago: self.made - tensor.number });
        }
    }

    pub fn weight(&mut self, tensor: Numbered, weight: Weight) {
        self.chapter.weights.push((tensor.number, weight));
    }

    pub fn close(&mut self, end_ns: u64) -> Option<Chapter> {
        let (entries, made) = (self.packer.take(), self.made);
        let chapter = Chapter { end_ns, made, entries, ..std::mem::take(&mut self.chapter) };
        let is_news = !chapter.entries.is_empty() || !chapter.weights.is_empty();
        // A chapter's own fields take about as much room as a form.
        self.size += chapter.entries.len() as u64
            + FORM_SIZE * (chapter.forms.len() as u64 + u64::from(is_news));
        is_news.then_some(chapter)
    }

    /// Call it between chapters. It begins a new volume if one is due, and waits a while for the
    /// end of a step, when few tensors are alive and no call is open.
    pub fn turn(
        &mut self,
        blocks: &mut Blocks,
        (at_ns, ticks): (u64, &Tally),
        at_tick: bool,
    ) -> Option<Opening> {
        let (alive, patience) = (blocks.numbers.len(), if at_tick { 1 } else { 2 });
        let entries = self.position - self.opened_at;
        let is_full = self.size >= patience * self.full_size? || entries >= patience * MOST_ENTRIES;
        (is_full && entries >= 16 * alive as u64 && alive <= MOST_ALIVE).then_some(())?;

        let old_forms = std::mem::take(&mut self.forms);
        (self.packer, self.form_numbers) = Default::default();
        (self.opened_at, self.size) = (self.position, 0);
        let mut tensors: Vec<_> = blocks.numbers.values_mut().collect();
        tensors.sort_unstable_by_key(|tensor| tensor.number);
        let mut last = 0;
        let alive = tensors.into_iter().map(|tensor| {
            let form = old_forms[tensor.form as usize];
            tensor.form = *self.form_numbers.entry(form).or_insert_with(|| {
                self.forms.push(form);
                self.forms.len() as u32 - 1
            });
            (tensor.number - std::mem::replace(&mut last, tensor.number), tensor.form)
        });
        Some(Opening {
            alive: alive.collect(),
            forms: self.forms.clone(),
            at_ns,
            position: self.position,
            operators: self.operators,
            made: self.made,
            ticks: ticks.signals().map(|signal| (signal, ticks.ticks(signal))).collect(),
        })
    }
}
