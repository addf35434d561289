//! The numbers that `--site` takes. A line has the same number and colour wherever it appears.

use std::collections::HashMap;

use super::Place;

#[derive(Default)]
pub struct SiteNumbers(HashMap<Option<(String, u32)>, usize>);

fn key(place: &Place) -> Option<(String, u32)> {
    place.line().map(|(file, line)| (file.to_owned(), line))
}

impl SiteNumbers {
    /// Numbers the lines from 1, in the order in which they first come up.
    pub fn in_order<'a>(places: impl Iterator<Item = &'a Place>) -> Self {
        let mut numbers = HashMap::new();
        for place in places {
            let next = numbers.len() + 1;
            numbers.entry(key(place)).or_insert(next);
        }
        Self(numbers)
    }

    /// The number of the line at `place`, or 0 if it has none.
    pub fn get(&self, place: &Place) -> usize {
        self.0.get(&key(place)).copied().unwrap_or(0)
    }
}
