//! A program's whole story, still packed, and what is known of its modules.

use super::{Inconsistent, Program};
use crate::Map;
use crate::module::{Fact, Size, Weight};
use crate::shape::Shape;
use crate::story::{Chapter, Entry, Opening, repeats};

/// A chapter is at most a ring full of events.
const MOST_CHAPTER_ENTRIES: u64 = 1 << 21;

#[derive(Default)]
pub struct Story {
    /// How many tensors were made.
    pub made: u64,
    /// By the tensor's number. A tensor that modules share is the first one's.
    pub weights: Map<u64, Weight>,
    /// Those before the last. The size limit may have left gaps between them.
    closed: Vec<Volume>,
    last: Volume,
}

#[derive(Default)]
pub struct Volume {
    /// With all the volume's forms.
    pub opening: Opening,
    /// Encoded, which takes a quarter of the room.
    packed: Vec<u8>,
    /// The end of each chapter: its time, and the position in the story.
    ends: Vec<(u64, u64)>,
}

impl Story {
    /// In order, and one at least.
    pub fn volumes(&self) -> impl DoubleEndedIterator<Item = &Volume> + Clone {
        self.closed.iter().chain([&self.last])
    }

    pub fn last(&self) -> &Volume {
        &self.last
    }

    /// The entries that it had before any were dropped.
    pub fn length(&self) -> u64 {
        self.last.end()
    }

    /// The end of the chapter that has the entry at `position`, which is a little after that entry.
    pub fn time_of(&self, position: u64) -> Option<u64> {
        let ends = &self.volumes().rfind(|volume| volume.opening.position < position)?.ends;
        ends.get(ends.partition_point(|(_, end)| *end < position)).map(|(end_ns, _)| *end_ns)
    }

    /// The last end of a chapter up to `ns`: its time, and its position. `None` in a gap.
    pub fn moment_before(&self, ns: u64) -> Option<(u64, u64)> {
        let volume = self.volumes().rfind(|volume| volume.opening.at_ns <= ns)?;
        let ended = &volume.ends[..volume.ends.partition_point(|(end_ns, _)| *end_ns <= ns)];
        let moment = ended.last().copied().unwrap_or((ns, volume.opening.position));
        let goes_on =
            self.volumes().any(|next| next.opening.position == moment.1 && next.opening.at_ns > ns);
        (moment.1 < volume.end() || moment.1 == self.length() || goes_on).then_some(moment)
    }
}

impl Volume {
    /// In order, none of them a repeat.
    pub fn entries(&self) -> impl Iterator<Item = Entry> + '_ {
        let mut rest = &self.packed[..];
        repeats::unpack(std::iter::from_fn(move || {
            let entry;
            (entry, rest) = postcard::take_from_bytes(rest).ok()?;
            Some(entry)
        }))
    }

    /// The position after its last entry.
    pub fn end(&self) -> u64 {
        self.ends.last().map_or(self.opening.position, |(_, position)| *position)
    }

    pub fn length(&self) -> u64 {
        self.end() - self.opening.position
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
    pub(super) fn open_volume(&mut self, opening: Opening) -> Result<(), Inconsistent> {
        self.check(opening.forms.iter().map(|form| form.context))?;
        let counts = [opening.position, opening.operators, opening.made];
        let ticks = opening.ticks.iter().map(|(_, ticks)| *ticks);
        if opening.position < self.story.length()
            || ticks.chain(counts).any(|count| count > 1 << 60)
        {
            return Err(Inconsistent);
        }
        let next = Volume { opening, ..Volume::default() };
        self.story.closed.push(std::mem::replace(&mut self.story.last, next));
        Ok(())
    }

    pub(super) fn read_chapter(&mut self, chapter: Chapter) -> Result<(), Inconsistent> {
        self.check(chapter.forms.iter().map(|form| form.context))?;
        self.check(chapter.weights.iter().map(|(_, weight)| weight.module))?;
        let forms = self.story.last.opening.forms.len() + chapter.forms.len();
        let mut length = self.story.last.length();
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
        if length - story.last.length() > MOST_CHAPTER_ENTRIES {
            return Err(Inconsistent);
        }
        story.last.opening.forms.extend(chapter.forms);
        story.made = chapter.made;
        for (number, weight) in chapter.weights {
            story.weights.entry(number).or_insert(weight);
        }
        let volume = &mut story.last;
        for entry in &chapter.entries {
            postcard::to_io(entry, &mut volume.packed).map_err(|_| Inconsistent)?;
        }
        if !chapter.entries.is_empty() {
            volume.ends.push((chapter.end_ns, volume.opening.position + length));
        }
        Ok(())
    }
}
