//! Which volumes of a story does a question need?
//!
//! A week's story cannot be played whole, and the size limit may have dropped parts of it.

use memshim_trace::model::{Story, Volume};
use memshim_trace::story::Opening;

/// The entries that are played on the way to a moment, and for a question about the whole run.
const MOST_ON_THE_WAY: u64 = 8 << 20;
const MOST_IN_ALL: u64 = 64 << 20;

/// The last that `begins_before` a moment, those on to the next gap, and some that lead up to it.
pub fn towards(story: &Story, begins_before: impl Fn(&Opening) -> bool) -> Vec<&Volume> {
    let all: Vec<_> = story.volumes().collect();
    let goal = all.iter().rposition(|volume| begins_before(&volume.opening)).unwrap_or(0);
    let follows = |at: &usize| all[at - 1].end() == all[*at].opening.position;
    let end = (goal + 1..all.len()).find(|at| !follows(at)).unwrap_or(all.len());
    let is_near = all[goal].opening.position <= MOST_ON_THE_WAY;
    let chosen = (0..end).filter(|at| is_near || *at == 0 || at + 1 >= goal);
    chosen.map(|at| all[at]).collect()
}

/// All, or else those of the start and of the end.
pub fn both_ends(story: &Story) -> Vec<&Volume> {
    let (total, mut before) = (story.volumes().map(Volume::length).sum::<u64>(), 0);
    let is_at_an_end = |volume: &&Volume| {
        let start = before;
        before = start + volume.length();
        start < MOST_IN_ALL / 2 || total - before < MOST_IN_ALL / 2
    };
    story.volumes().filter(is_at_an_end).collect()
}

/// The share of the story that [`both_ends`] has, if that is not all.
pub fn share_played(story: &Story) -> Option<f64> {
    let played: u64 = both_ends(story).into_iter().map(Volume::length).sum();
    (played < story.length()).then(|| played as f64 / story.length() as f64)
}
