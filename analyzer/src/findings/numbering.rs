//! Gives each site a number, and answers `--site`.
//!
//! A line has one number wherever it appears: leaks first, then the tables of the summary from
//! the top, then the rest. `--top` does not change them.

use std::collections::HashMap;

use memshim_trace::pool::{Amount, Pool};

use super::{Leak, Place, Summary};

/// All that is known of one site.
pub struct SiteDetail<'a> {
    pub place: &'a Place,
    pub leaks: Vec<&'a Leak>,
    pub shares: Vec<Share>,
}

/// What a site holds of one pool.
pub struct Share {
    pub pid: u32,
    pub pool: Pool,
    pub at_peak: Amount,
    pub live: Amount,
}

fn key(place: &Place) -> Option<(String, u32)> {
    place.line().map(|(file, line)| (file.to_owned(), line))
}

impl Summary {
    pub(super) fn number_sites(&mut self) {
        let telling = self.main_process().map(|main| main.telling_pools()).unwrap_or_default();
        let first_shown =
            (telling.iter().map(|pool| &pool.peak)).chain(telling.iter().map(|pool| &pool.live));
        let first_shown = first_shown.flat_map(|contents| &contents.rows).map(|row| &row.place);
        let mut numbers = HashMap::new();
        let mut number_of = |place: &Place| {
            let next = numbers.len() + 1;
            *numbers.entry(key(place)).or_insert(next)
        };
        let at_errors =
            self.out_of_memory.iter().flat_map(|error| &error.alive.rows).map(|row| &row.place);
        self.leaks
            .iter()
            .map(|leak| &leak.place)
            .chain(self.cycles.iter().map(|cycle| &cycle.place))
            .chain(at_errors)
            .chain(first_shown)
            .for_each(|place| _ = number_of(place));

        let pools = self.processes.iter_mut().flat_map(|process| &mut process.pools);
        let rows = pools.flat_map(|pool| pool.peak.rows.iter_mut().chain(&mut pool.live.rows));
        let rows =
            rows.chain(self.out_of_memory.iter_mut().flat_map(|error| &mut error.alive.rows));
        for place in rows
            .map(|row| &mut row.place)
            .chain(self.leaks.iter_mut().map(|leak| &mut leak.place))
            .chain(self.cycles.iter_mut().map(|cycle| &mut cycle.place))
        {
            place.number = number_of(place);
        }
        self.numbers = numbers;
    }

    /// 0 for a site that the summary does not have.
    pub fn number_of(&self, place: &Place) -> usize {
        self.numbers.get(&key(place)).copied().unwrap_or(0)
    }

    pub fn site(&self, number: usize) -> Option<SiteDetail<'_>> {
        let leaks: Vec<_> = self.leaks.iter().filter(|leak| leak.place.number == number).collect();
        let (mut shares, mut rows) = (Vec::new(), Vec::new());
        for process in &self.processes {
            for pool in &process.pools {
                let found = [&pool.peak, &pool.live]
                    .map(|all| all.rows.iter().find(|row| row.place.number == number));
                if found.iter().any(Option::is_some) {
                    let [at_peak, live] =
                        found.map(|row| row.map_or(Amount::ZERO, |row| row.amount));
                    shares.push(Share { pid: process.pid, pool: pool.pool, at_peak, live });
                    rows.extend(found.into_iter().flatten());
                }
            }
        }
        let at_errors = self.out_of_memory.iter().flat_map(|error| &error.alive.rows);
        rows.extend(at_errors.filter(|row| row.place.number == number));
        let largest = rows.into_iter().max_by_key(|row| row.amount).map(|row| &row.place);
        let place = leaks.first().map(|leak| &leak.place).or(largest)?;
        Some(SiteDetail { place, leaks, shares })
    }
}
