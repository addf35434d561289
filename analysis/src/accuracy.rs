//! How exact are a pool's figures?

use memshim_trace::coverage::BlindSpot;
use memshim_trace::model::Program;
use memshim_trace::pool::{Amount, Pool, PoolKind, SAMPLE_BYTES};

/// Whether `program`'s figures for `pool` are less than exact.
pub fn is_estimated(program: &Program, pool: Pool) -> bool {
    let is_blind = |spot| program.blind_spots.contains(&spot);
    let has_tensors = pool.inner().is_some_and(|inner| program.pools.contains_key(&inner));
    let misses_cache = pool.kind == PoolKind::CudaReserved
        && (is_blind(BlindSpot::PoolCache)
            || is_blind(BlindSpot::LibraryPoolCache) && !has_tensors);
    misses_cache
        || program.is_sampled(pool)
        || program.lost.iter().any(|(kind, _)| *kind == Some(pool.kind))
        || program.pools.get(&pool).is_some_and(|state| state.missed_releases > 0)
}

/// The error of a sampled amount: two standard deviations, as if the samples were taken at random.
/// They are evenly spaced, so the real error is mostly smaller.
pub fn sampling_error(amount: Amount) -> u64 {
    let samples = amount.blocks.min(amount.bytes / SAMPLE_BYTES);
    (2.0 * (samples as f64 + 1.0).sqrt() * SAMPLE_BYTES as f64) as u64
}

/// Converts bytes so that they can be subtracted. It saturates, because a damaged trace can hold
/// any number.
pub fn signed(bytes: u64) -> i64 {
    bytes.try_into().unwrap_or(i64::MAX)
}
