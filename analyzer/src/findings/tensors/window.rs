//! The births and deaths of tensors in order: all of them, or of a long run those around the peak.

use std::collections::HashMap;
use std::ops::Range;

use memshim_trace::pool::Pool;

use super::Subject;
use super::alive::{self, Storage};
use super::replay::Replay;

/// So many entries of the story on either side of the peak.
const REACH: u64 = 30_000;

pub struct Window {
    pub is_whole_run: bool,
    /// In order of birth.
    pub tensors: Vec<Stay>,
}

pub struct Stay {
    pub pool: Pool,
    pub storage: Storage,
    /// `None` if that lies outside the window.
    pub born: Option<When>,
    pub died: Option<When>,
}

#[derive(Clone, Copy, Default)]
pub struct When {
    /// Its place in the order of events.
    pub position: u64,
    /// The end of the interval that it fell in.
    pub at_ns: u64,
}

fn positions(subject: &Subject<'_>) -> Range<u64> {
    let story = &subject.sites.program.story;
    if story.length() <= 2 * REACH {
        return 0..story.length();
    }
    let peak = subject.pools().first().and_then(|pool| alive::peak_of(&subject.sites, *pool));
    let middle = peak.map_or(story.length(), |peak| peak.position);
    let volume =
        story.volumes().rfind(|volume| volume.opening.position < middle).unwrap_or(story.last());
    middle.saturating_sub(REACH).max(volume.opening.position)..(middle + REACH).min(volume.end())
}

impl Window {
    pub fn of(subject: &Subject<'_>) -> Self {
        let (sites, Range { start, end }) = (&subject.sites, positions(subject));
        let (pools, mut places) = (subject.pools(), HashMap::new());
        let lives = Replay::lives(sites, start..end + 1);
        let story = &sites.program.story;
        let when = |position| When { position, at_ns: story.time_of(position).unwrap_or(0) };
        let stays =
            lives.iter().filter(|life| pools.contains(&life.tensor.form.pool)).map(|life| Stay {
                pool: life.tensor.form.pool,
                storage: Storage::of(sites, life, &mut places),
                born: Some(life.tensor.born.position).filter(|at| *at > start).map(when),
                died: life.died.map(|died| died.position).filter(|at| *at <= end).map(when),
            });
        Self {
            is_whole_run: (start, end) == (0, sites.program.story.length()),
            tensors: stays.collect(),
        }
    }
}
