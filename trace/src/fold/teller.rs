//! Writes the story of a program's tensors.

use super::Blocks;
use crate::Map;
use crate::context::ContextId;
use crate::module::Weight;
use crate::pool::PoolKind;
use crate::story::repeats::Packer;
use crate::story::{Chapter, Entry, Form};

/// A job whose shapes never repeat then defines its forms anew.
const MOST_FORMS: usize = 1 << 16;

#[derive(Default)]
pub struct Teller {
    packer: Packer,
    forms: Map<Form, u32>,
    form_count: u32,
    made: u64,
    chapter: Chapter,
}

impl Teller {
    pub fn resume(story: &crate::model::Story) -> Self {
        Self { form_count: story.forms.len() as u32, made: story.made, ..Self::default() }
    }

    pub fn tell(&mut self, entry: Entry) {
        self.packer.push(entry);
    }

    pub fn made(&mut self, blocks: &mut Blocks, address: u64, form: Form) {
        // Whatever had this address is gone, even if we did not see it go.
        self.freed(blocks, (form.pool.kind, address), ContextId::ROOT);
        blocks.numbers.insert((form.pool.kind, address), (self.made, form.size));
        self.made += 1;
        if self.forms.len() >= MOST_FORMS {
            self.forms.clear();
        }
        let number = *self.forms.entry(form).or_insert_with(|| {
            self.chapter.forms.push(form);
            self.form_count += 1;
            self.form_count - 1
        });
        self.tell(Entry::Made(number));
    }

    pub fn freed(&mut self, blocks: &mut Blocks, tensor: (PoolKind, u64), by: ContextId) {
        if let Some((number, _)) = blocks.numbers.remove(&tensor) {
            self.tell(Entry::Freed { ago: self.made - number, by });
        }
    }

    /// A slice of a whole data set does not make the data set an input.
    pub fn input(&mut self, blocks: &Blocks, address: u64, bytes: u64) {
        let is_most = |size: u64| size.saturating_sub(bytes) <= (size / 2).max(512);
        if let Some((number, _)) = blocks.tensor(address).filter(|(_, size)| is_most(*size)) {
            self.tell(Entry::Input { ago: self.made - number });
        }
    }

    pub fn weight(&mut self, blocks: &Blocks, address: u64, weight: Weight) {
        self.chapter.weights.extend(blocks.tensor(address).map(|(number, _)| (number, weight)));
    }

    pub fn close(&mut self, end_ns: u64) -> Option<Chapter> {
        let (entries, made) = (self.packer.take(), self.made);
        let chapter = Chapter { end_ns, made, entries, ..std::mem::take(&mut self.chapter) };
        (!chapter.entries.is_empty() || !chapter.weights.is_empty()).then_some(chapter)
    }
}
