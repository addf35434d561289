//! A program that reaches the driver through `dlsym` alone, for scripts/gpu-check.
//!
//! It prints the live and peak bytes that its trace must show in the `cuda-reserved` pool.

use cudarc::driver::{DriverError, result};

const KEPT_BYTES: usize = 3 << 20;
const FREED_BYTES: usize = 40 << 20;

fn main() -> Result<(), String> {
    memshim_gpu::driver()?;
    allocate().map_err(|error| format!("{:?}", error.0))?;
    println!(r#"{{"live_bytes": {KEPT_BYTES}, "peak_bytes": {}}}"#, KEPT_BYTES + FREED_BYTES);
    Ok(())
}

fn allocate() -> Result<(), DriverError> {
    // SAFETY: the device and the context come from the driver, no block is ever read, and the one
    // that is freed is freed once.
    unsafe {
        result::ctx::set_current(result::primary_ctx::retain(result::device::get(0)?)?)?;
        result::malloc_sync(KEPT_BYTES)?;
        result::free_sync(result::malloc_sync(FREED_BYTES)?)
    }
}
