//! Does a floor rise steadily, to the end?
//!
//! The test works on what was *kept*: at each sample, the least that the site holds from then on.
//! That never falls, and ignores whatever is released again. A leak gains in every quarter of its
//! span and is still gaining in the last stretch. Warm-up and a cache that fills fail the later
//! quarters, and a sawtooth, whose last tooth is all it keeps, fails the earlier ones.

/// A floor with fewer rises than this may have risen by chance.
const MIN_RISES: usize = 4;

/// Each quarter of the span must have this share of the gain. Even growth would give it 0.25.
const MIN_SHARE: f64 = 0.06;

/// This share at the start of a span is left out of the test and of the rate.
const WARM_UP: f64 = 0.1;

/// This share at the end of an open-ended span is left out of the test, because what is alive there
/// may be a temporary.
const UNSETTLED: f64 = 0.04;

/// If the memory is released when the loop returns, the loop must have lasted for at least this
/// share of the site's life.
const MIN_LOOP_SHARE: f64 = 0.8;

/// Where a floor grew. The fields are indices of samples.
#[derive(Debug, PartialEq)]
pub struct Growth {
    /// The span that grew.
    pub start: usize,
    pub end: usize,
    /// Two rises within it. Their distance is a whole number of periods, so it gives the rate.
    pub from: usize,
    pub to: usize,
}

/// For each sample, the minimum of its floor and all later floors.
pub fn kept(floors: &[u64]) -> Vec<u64> {
    let mut kept = floors.to_vec();
    for index in (1..kept.len()).rev() {
        kept[index - 1] = kept[index - 1].min(kept[index]);
    }
    kept
}

/// The span over which `floors` rise steadily, if there is one. `progress` is each sample's
/// position on the axis. With `open_ended`, the axis goes on past the end of the loop, where a leak
/// may be released.
pub fn growth(progress: &[f64], floors: &[u64], open_ended: bool) -> Option<Growth> {
    let born = floors.iter().position(|floor| *floor > 0)?;
    let mut end = floors.len() - 1;
    if open_ended {
        let most = *floors.iter().max()?;
        let base = floors[born + (end - born) / 10];
        end = floors.iter().rposition(|floor| *floor >= most - (most - base) / 10)?;
        if progress[end] - progress[born]
            < MIN_LOOP_SHARE * (progress[floors.len() - 1] - progress[born])
        {
            return None;
        }
    }
    let kept = kept(&floors[..=end]);
    let rises: Vec<_> =
        (born.max(1)..=end).filter(|&index| kept[index] > kept[index - 1]).collect();

    // Growth may set in late, if the site was quiet until then.
    let onset = *rises.iter().find(|&&index| index > born)? - 1;
    let was_quiet =
        floors[born..onset].iter().all(|floor| *floor <= kept[onset].midpoint(kept[end]));
    let start = if was_quiet { onset } else { born };

    let span = progress[end] - progress[start];
    let at = |share: f64| {
        progress[..=end].partition_point(|x| *x <= progress[start] + share * span).max(start + 1)
            - 1
    };
    let settled = if open_ended { at(1.0 - UNSETTLED) } else { end };
    let rises: Vec<_> =
        rises.into_iter().filter(|index| (start + 1..=settled).contains(index)).collect();
    let gain = (kept[settled] - kept[at(WARM_UP)]) as f64;
    let gains = |from: usize, to: usize, share: f64| {
        (kept[to.min(settled)] - kept[from.min(settled)]) as f64 >= share * gain
    };
    let quarter = |index: u8| at(WARM_UP + (1.0 - WARM_UP) * f64::from(index) / 4.0);
    let is_even = (0..4).all(|index| gains(quarter(index), quarter(index + 1), MIN_SHARE));

    // The last stretch is long enough to hold a rise of a leak that comes in bursts.
    let longest_wait =
        rises.windows(2).map(|pair| progress[pair[1]] - progress[pair[0]]).fold(0.0, f64::max);
    let stretch = (1.5 * longest_wait / span).clamp(0.08, 1.0);
    let goes_on = gains(
        at((progress[settled] - progress[start]) / span - stretch),
        settled,
        stretch * MIN_SHARE * 4.0,
    );
    if rises.len() < MIN_RISES || span <= 0.0 || gain <= 0.0 || !is_even || !goes_on {
        return None;
    }
    let warm = rises.iter().position(|&index| index > at(WARM_UP))?.min(rises.len() - 2);
    Some(Growth { start, end, from: rises[warm], to: rises[rises.len() - 1] })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rate that is found in `samples` floors, if any.
    fn rate(samples: u64, open_ended: bool, floor: impl Fn(u64) -> u64) -> Option<f64> {
        let progress: Vec<_> = (0..samples).map(|x| x as f64).collect();
        let floors: Vec<_> = (0..samples).map(floor).collect();
        let Growth { from, to, end, .. } = growth(&progress, &floors, open_ended)?;
        let kept = kept(&floors[..=end]);
        Some((kept[to] - kept[from]) as f64 / (to - from) as f64)
    }

    #[test]
    fn steady_growth_has_its_exact_rate() {
        for open_ended in [false, true] {
            assert_eq!(rate(200, open_ended, |x| 1000 * x), Some(1000.0));
            assert_eq!(rate(600, open_ended, |x| x / 50 * 5000), Some(100.0), "once an epoch");
            assert_eq!(
                rate(200, open_ended, |x| 9000 + 10 * x.saturating_sub(120)),
                Some(10.0),
                "late"
            );
        }
        assert_eq!(rate(5, false, |x| 7 * (x + 1)), Some(7.0), "the shortest loop");
    }

    #[test]
    fn a_leak_that_is_released_when_the_loop_returns_counts() {
        assert_eq!(rate(200, true, |x| if x < 190 { 10 * x } else { 0 }), Some(10.0));
    }

    #[test]
    fn a_small_leak_shows_beside_a_large_block_from_the_warm_up() {
        let level = |x| 10 * x + if x > 3 { 1_000_000 } else { 0 };
        assert_eq!(rate(200, false, level), Some(10.0));
        assert_eq!(rate(200, true, |x| level(if x < 195 { x } else { 4 })), Some(10.0));
    }

    #[test]
    fn a_small_leak_shows_under_large_temporaries() {
        let found = rate(400, true, |x| 10 * x + if x % 4 == 3 { 1_000_000 } else { 0 });
        assert!(found.is_some_and(|rate| (rate - 10.0).abs() < 0.1), "{found:?}");
    }

    #[test]
    fn what_levels_off_or_is_released_is_no_leak() {
        for open_ended in [false, true] {
            let rate = |floor: fn(u64) -> u64| rate(1000, open_ended, floor);
            assert_eq!(rate(|_| 5000), None, "constant");
            assert_eq!(rate(|x| 100 * x.min(400)), None, "a buffer that fills");
            assert_eq!(rate(|x| 100 * x.min(850)), None, "a buffer that fills late");
            assert_eq!(
                rate(|x| 1_000_000 - 1_000_000 / (1 + x / 20)),
                None,
                "a cache that saturates"
            );
            assert_eq!(rate(|x| 100 * (x % 334)), None, "a sawtooth");
            assert_eq!(rate(|x| if x > 500 { 9000 } else { 10 }), None, "one late allocation");
            assert_eq!(rate(|x| if x < 300 { 100 * x } else { 0 }), None, "released early");
        }
    }
}
