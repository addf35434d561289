//! The JSON of `gpus`.

use memshim_trace::model::Trace;
use schemars::JsonSchema;
use serde::Serialize;

use crate::ProcessId;
use crate::gpu_usage::{GpuUsage, Split};
use crate::words::units::seconds;

/// One GPU. The top-level figures are from the moment when the process had reserved the most.
#[derive(Serialize, JsonSchema)]
pub struct GpuRow {
    /// The process's number for the GPU.
    pub device: u8,
    #[serde(flatten)]
    pub process: ProcessId,
    /// The GPU's index in nvidia-smi.
    pub index: Option<u32>,
    pub uuid: Option<String>,
    pub name: Option<String>,
    pub estimated: bool,
    #[serde(flatten)]
    pub peak: GpuMoment,
    pub end: GpuMoment,
}

/// The parts from `tensor_bytes` to `unattributed_bytes` add up to `used_bytes`.
#[derive(Serialize, JsonSchema)]
pub struct GpuMoment {
    pub seconds: f64,
    pub used_bytes: Option<u64>,
    pub reserved_bytes: u64,
    pub tensor_bytes: u64,
    pub cached_bytes: Option<u64>,
    pub fragmented_bytes: Option<u64>,
    pub private_pool_bytes: u64,
    pub other_library_bytes: u64,
    pub context_bytes: Option<u64>,
    pub other_process_bytes: Option<u64>,
    /// The sum of the parts that are null.
    pub unattributed_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
    /// NVML's figures come from the nearest moment that had a reading.
    pub adjusted: bool,
}

impl GpuRow {
    pub fn new(trace: &Trace, gpu: &GpuUsage) -> Self {
        Self {
            device: gpu.device,
            process: ProcessId::find(trace, 0, gpu.pid),
            index: gpu.index,
            uuid: gpu.uuid.map(|bytes| uuid::Uuid::from_bytes(bytes).to_string()),
            name: gpu.name.clone(),
            estimated: gpu.estimated,
            peak: GpuMoment::new(&gpu.peak),
            end: GpuMoment::new(&gpu.end),
        }
    }
}

impl GpuMoment {
    fn new(split: &Split) -> Self {
        Self {
            seconds: seconds(split.at_ns),
            used_bytes: split.used,
            reserved_bytes: split.reserved,
            tensor_bytes: split.tensors,
            cached_bytes: split.cached,
            fragmented_bytes: split.fragmented,
            private_pool_bytes: split.private_pools,
            other_library_bytes: split.other_libraries,
            context_bytes: split.context,
            other_process_bytes: split.other_processes,
            unattributed_bytes: split.unattributed,
            free_bytes: split.free,
            adjusted: split.is_adjusted,
        }
    }
}
