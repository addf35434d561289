//! All that is known of one site, for `--site`.

use memshim_trace::pool::{Amount, Pool};

use crate::Summary;
use crate::findings::{Evidence, Finding};
use crate::sites::{Place, Row};

pub struct SiteDetail<'a> {
    pub number: usize,
    /// The site, with the stack that has most of its bytes.
    pub place: &'a Place,
    pub findings: Vec<&'a Finding>,
    pub shares: Vec<Share>,
}

/// What a site holds of one pool.
pub struct Share {
    pub pid: u32,
    pub pool: Pool,
    pub estimated: bool,
    pub is_sampled: bool,
    pub at_peak: Amount,
    pub live: Amount,
}

/// `None` if no site has that number.
pub fn of(summary: &Summary, number: usize) -> Option<SiteDetail<'_>> {
    let is_here = |place: &Place| summary.numbers.get(place) == number;
    let findings = summary.findings.iter().filter(|found| found.place().is_some_and(is_here));
    let findings: Vec<_> = findings.collect();
    let (mut shares, mut rows) = (Vec::new(), Vec::<&Row>::new());
    for process in &summary.processes {
        for pool in &process.pools {
            let found = [&pool.peak, &pool.live]
                .map(|contents| contents.rows.iter().find(|row| is_here(&row.place)));
            if found.iter().any(Option::is_some) {
                let [at_peak, live] = found.map(|row| row.map_or(Amount::ZERO, |row| row.amount));
                shares.push(Share {
                    pid: process.pid,
                    pool: pool.pool,
                    estimated: pool.estimated,
                    is_sampled: pool.is_sampled,
                    at_peak,
                    live,
                });
                rows.extend(found.into_iter().flatten());
            }
        }
    }
    let at_errors = summary.gpu_errors().flat_map(|error| &error.detail.alive.rows);
    rows.extend(at_errors.filter(|row| is_here(&row.place)));
    let largest = rows.into_iter().max_by_key(|row| row.amount).map(|row| &row.place);
    let leak = findings.iter().find(|found| matches!(found.evidence, Evidence::Leak(_)));
    let place =
        leak.and_then(|leak| leak.place()).or(largest).or_else(|| findings.first()?.place());
    Some(SiteDetail { number, place: place?, findings, shares })
}
