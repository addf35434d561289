//! Asks the CUDA driver which devices there are, for `memanalyze doctor`. The shim never does.

use cudarc::driver::{DriverError, result, sys};

pub struct Driver {
    /// The newest CUDA version that the driver supports: 12040 is 12.4.
    pub cuda_version: i32,
    /// The devices as a job would number them, after `CUDA_VISIBLE_DEVICES`.
    pub devices: Vec<Device>,
}

pub struct Device {
    pub name: String,
    pub total_bytes: u64,
}

/// Queries the driver without creating a CUDA context. The error says why no driver is usable.
pub fn driver() -> Result<Driver, String> {
    // SAFETY: this loads libcuda, whose constructors are fit to run in any program. It has to
    // come first, since every other call of cudarc's panics without the library.
    if !unsafe { sys::is_culib_present() } {
        return Err("libcuda.so.1 was not found".into());
    }
    query().map_err(|error| format!("the driver answers {:?}", error.0))
}

fn query() -> Result<Driver, DriverError> {
    result::init()?;
    let mut cuda_version = 0;
    // SAFETY: `cuda_version` is valid to write.
    unsafe { sys::cuDriverGetVersion(&mut cuda_version) }.result()?;
    let describe = |ordinal| {
        let device = result::device::get(ordinal)?;
        // SAFETY: the driver has just given us this device.
        let total_bytes = unsafe { result::device::total_mem(device) }? as u64;
        Ok(Device { name: result::device::get_name(device)?, total_bytes })
    };
    let devices =
        (0..result::device::get_count()?).map(describe).collect::<Result<_, DriverError>>()?;
    Ok(Driver { cuda_version, devices })
}
