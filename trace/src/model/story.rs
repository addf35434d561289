//! A program's whole story, still packed, and what is known of its modules.

use super::{Inconsistent, Program};
use crate::Map;
use crate::module::{Fact, Size, Weight};
use crate::shape::Shape;
use crate::story::{Chapter, Entry, Form, repeats};

#[derive(Default)]
pub struct Story {
    pub forms: Vec<Form>,
    /// How many tensors were made.
    pub made: u64,
    /// By the tensor's number. A tensor that modules share is the first one's.
    pub weights: Map<u64, Weight>,
    packed: Vec<Entry>,
    /// The end of each chapter: its time, and how many entries there are by then.
    ends: Vec<(u64, u64)>,
}

impl Story {
    /// All entries in order, none of them a repeat.
    pub fn entries(&self) -> impl Iterator<Item = Entry> + '_ {
        repeats::unpack(&self.packed)
    }

    pub fn length(&self) -> u64 {
        self.ends.last().map_or(0, |(_, length)| *length)
    }

    /// The last end of a chapter up to `ns`: its time, and the number of entries before it.
    pub fn moment_before(&self, ns: u64) -> (u64, u64) {
        let ended = &self.ends[..self.ends.partition_point(|(end_ns, _)| *end_ns <= ns)];
        ended.last().copied().unwrap_or((ns, 0))
    }
}

#[derive(Clone, Copy, Default)]
pub struct Module {
    /// The latest.
    pub size: Option<Size>,
    /// Of its input and its output. `None` if it was never called, and within, if its calls differ.
    pub shapes: Option<[Option<Shape>; 2]>,
}

impl Module {
    pub(super) fn learn(&mut self, fact: Fact) {
        match fact {
            Fact::Size(size) => self.size = Some(size),
            Fact::Shapes { input, output } => {
                let known = self.shapes.get_or_insert([input, output]);
                for (known, shape) in known.iter_mut().zip([input, output]) {
                    known.take_if(|known| Some(*known) != shape);
                }
            }
        }
    }
}

impl Program {
    pub(super) fn read_chapter(&mut self, chapter: Chapter) -> Result<(), Inconsistent> {
        self.check(chapter.forms.iter().map(|form| form.context))?;
        self.check(chapter.weights.iter().map(|(_, weight)| weight.module))?;
        let forms = self.story.forms.len() + chapter.forms.len();
        let mut length = self.story.length();
        for entry in &chapter.entries {
            match *entry {
                Entry::Made(form) if form as usize >= forms => return Err(Inconsistent),
                Entry::Freed { by: context, .. }
                | Entry::Call(context)
                | Entry::Return(context) => self.check([context])?,
                Entry::Repeat { back, count } => {
                    if !(1..=length.min(repeats::WINDOW as u64)).contains(&back.into()) {
                        return Err(Inconsistent);
                    }
                    length += u64::from(count);
                    continue;
                }
                _ => {}
            }
            length += 1;
        }
        let story = &mut self.story;
        story.forms.extend(chapter.forms);
        story.made = chapter.made;
        for (number, weight) in chapter.weights {
            story.weights.entry(number).or_insert(weight);
        }
        story.packed.extend(chapter.entries);
        story.ends.push((chapter.end_ns, length));
        Ok(())
    }
}
