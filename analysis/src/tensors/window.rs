//! The births and deaths of tensors in order: all of them, or of a long run those around the peak.

use std::collections::HashMap;
use std::ops::Range;

use memshim_trace::pool::Pool;

use super::alive::{self, Storage};
use super::{SelectedProgram, lives};

/// So many entries of the tensor log on either side of the peak.
const REACH: u64 = 30_000;

pub struct Window {
    pub is_whole_run: bool,
    /// In order of birth.
    pub tensors: Vec<WindowedTensor>,
}

pub struct WindowedTensor {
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

fn positions(subject: &SelectedProgram<'_>) -> Range<u64> {
    let tensor_log = &subject.sites.program.tensor_log;
    if tensor_log.length() <= 2 * REACH {
        return 0..tensor_log.length();
    }
    let peak = subject.pools().first().and_then(|pool| alive::peak_of(&subject.sites, *pool));
    let middle = peak.map_or(tensor_log.length(), |peak| peak.position);
    let section = tensor_log
        .sections()
        .rfind(|section| section.keyframe.position < middle)
        .unwrap_or(tensor_log.last());
    middle.saturating_sub(REACH).max(section.keyframe.position)..(middle + REACH).min(section.end())
}

impl Window {
    pub fn of(subject: &SelectedProgram<'_>) -> Self {
        let (sites, Range { start, end }) = (&subject.sites, positions(subject));
        let (pools, mut places) = (subject.pools(), HashMap::new());
        let lives = lives::during(sites, start..end + 1);
        let tensor_log = &sites.program.tensor_log;
        let when = |position| When { position, at_ns: tensor_log.time_of(position).unwrap_or(0) };
        let stays =
            lives.iter().filter(|life| pools.contains(&life.tensor.descriptor.pool)).map(|life| {
                WindowedTensor {
                    pool: life.tensor.descriptor.pool,
                    storage: Storage::of(sites, life, &mut places),
                    born: Some(life.tensor.born.position).filter(|at| *at > start).map(when),
                    died: life.died.map(|died| died.position).filter(|at| *at <= end).map(when),
                }
            });
        Self {
            is_whole_run: (start, end) == (0, sites.program.tensor_log.length()),
            tensors: stays.collect(),
        }
    }
}
