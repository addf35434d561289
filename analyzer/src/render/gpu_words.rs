//! The wording about GPUs that all outputs share.

use memshim_trace::gpu::Purpose;

use super::units::size;
use super::words;
use crate::findings::gpus::{GpuBooks, Split};
use crate::findings::{Cause, OutOfMemory};

/// One of the things that a GPU's used memory is made of.
pub struct Part {
    pub name: &'static str,
    pub json_name: &'static str,
    pub meaning: &'static str,
    /// Whether it rests on NVML.
    pub is_sampled: bool,
    pub bytes: fn(&Split) -> Option<u64>,
}

const fn part(
    name: &'static str,
    json_name: &'static str,
    is_sampled: bool,
    bytes: fn(&Split) -> Option<u64>,
    meaning: &'static str,
) -> Part {
    Part { name, json_name, meaning, is_sampled, bytes }
}

pub const PARTS: [Part; 8] = [
    part(
        "tensors",
        "tensor_bytes",
        false,
        |split| Some(split.tensors),
        "torch.cuda.memory_allocated()",
    ),
    part(
        "cached",
        "cached_bytes",
        false,
        |split| split.cached,
        "free; empty_cache() would give it back",
    ),
    part(
        "fragmented",
        "fragmented_bytes",
        false,
        |split| split.fragmented,
        "free, but in segments that hold a tensor",
    ),
    part(
        "private pools",
        "private_pool_bytes",
        false,
        |split| Some(split.private_pools),
        "free, but kept for a CUDA graph or a MemPool",
    ),
    part(
        "other libraries",
        "other_library_bytes",
        false,
        |split| Some(split.other_libraries),
        "allocated past torch's allocator",
    ),
    part(
        "context",
        "context_bytes",
        true,
        |split| split.context,
        "CUDA's own, and libraries that were not seen",
    ),
    part("other processes", "other_process_bytes", true, |split| split.other_processes, ""),
    part(
        "unattributed",
        "unattributed_bytes",
        true,
        |split| split.unattributed,
        "the sum of the unknown parts",
    ),
];

impl Part {
    /// Two parts are left out where they have nothing to say.
    pub fn is_shown(&self, gpu: &GpuBooks) -> bool {
        match self.json_name {
            "unattributed_bytes" => gpu.peak.unattributed.or(gpu.end.unattributed).is_some(),
            "private_pool_bytes" => gpu.peak.private_pools.max(gpu.end.private_pools) > 0,
            _ => true,
        }
    }
}

/// "GPU 3, NVIDIA H100: cuda:0 of pid 77".
pub fn name(gpu: &GpuBooks) -> String {
    let index = gpu.index.map(|index| format!(" {index}")).unwrap_or_default();
    let model =
        gpu.name.as_ref().map(|name| format!(", {}", words::fit(name, 40))).unwrap_or_default();
    format!("GPU{index}{model}: cuda:{} of pid {}", gpu.device, gpu.pid)
}

/// "train.py:31 asked for 2.00 GiB on cuda:0".
pub fn request(error: &OutOfMemory) -> String {
    let what = match (error.purpose, error.asked_bytes) {
        (Purpose::Context, _) => "a CUDA context".into(),
        (Purpose::Library, _) => "memory for CUDA or a library".into(),
        (Purpose::Block, None) => "memory".into(),
        (Purpose::Block, Some(bytes)) => size(bytes),
    };
    format!("{} asked for {what} on cuda:{}", words::subject(&error.place, 36), error.device)
}

/// The cause's name for scripts.
pub fn cause_name(cause: &Cause) -> &'static str {
    match cause {
        Cause::Leak(..) => "leak",
        Cause::Fragmentation => "fragmentation",
        Cause::OtherProcesses { .. } => "other-process",
        Cause::PrivatePools => "private-pools",
        Cause::NoContext => "no-context",
        Cause::Unknown => "unknown",
        Cause::Limit => "limit",
        Cause::Peak => "peak",
    }
}

/// The cause in a few words, and the evidence for it.
pub fn cause(error: &OutOfMemory) -> (&'static str, String) {
    match &error.cause {
        Cause::Leak(leak, held) => (
            "a leak",
            format!(
                "{} {} and held {} of the GPU",
                words::subject(&leak.place, 50),
                words::keeps(leak),
                size(*held)
            ),
        ),
        Cause::Fragmentation if error.purpose == Purpose::Library => (
            "torch's cache",
            format!(
                "torch had {} free, which no library can use",
                size(error.reserved_free_bytes.unwrap_or(0))
            ),
        ),
        Cause::Fragmentation => {
            let (free, gap) =
                (error.reserved_free_bytes.unwrap_or(0), error.largest_gap_bytes.unwrap_or(0));
            let obstacle = match Some(gap) < error.asked_bytes {
                true => format!("in pieces of {} at most", size(gap)),
                false => "where this request could not use it: in another stream's cache, or awaiting a stream".into(),
            };
            ("fragmentation", format!("torch had {} free, but {obstacle}", size(free)))
        }
        Cause::OtherProcesses { bytes, is_certain: true } => {
            let own = Some(error.split.siblings).filter(|bytes| *bytes > 0);
            let own = own.map(|bytes| format!(", and {} of that were this job's own", size(bytes)));
            let evidence = format!("other processes held {} of the GPU", size(*bytes));
            ("another process", evidence + &own.unwrap_or_default())
        }
        Cause::PrivatePools => (
            "a private pool",
            format!(
                "{} were free in the pools of CUDA graphs or MemPools, which serve nothing else",
                size(error.split.private_pools)
            ),
        ),
        Cause::NoContext => (
            "no room for a context",
            "this process had nothing on the GPU yet, so others had most likely filled it".into(),
        ),
        Cause::Unknown => (
            "unknown",
            "memshim did not see how this torch takes memory from its driver, as on ROCm".into(),
        ),
        Cause::OtherProcesses { bytes, is_certain: false } => (
            "probably another process",
            format!(
                "{} of the GPU were in use beyond what this process was seen to allocate. NVML \
                 could not say by whom: other processes, or libraries that call the driver",
                size(*bytes)
            ),
        ),
        Cause::Limit => ("a limit set on torch", "torch refused without asking the driver".into()),
        Cause::Peak => (
            "a true peak",
            "no leak, fragmentation or other process was found that would explain what was missing"
                .into(),
        ),
    }
}

pub fn advice(error: &OutOfMemory) -> &'static str {
    match error.cause {
        Cause::Leak(..) => {
            "find what keeps that line's tensors (a list, a running sum, a hook), and keep .item() or .detach().cpu() instead"
        }
        Cause::Fragmentation if error.purpose == Purpose::Library => {
            "call torch.cuda.empty_cache() before this line, or leave room with torch.cuda.set_per_process_memory_fraction()"
        }
        Cause::PrivatePools => {
            "capture fewer graphs, let them share one pool, or delete those that are no longer needed"
        }
        Cause::OtherProcesses { bytes, .. } if error.split.siblings > bytes / 2 => {
            "give each rank its own GPU: call torch.cuda.set_device() before any other use of CUDA, and load checkpoints with map_location"
        }
        Cause::Unknown => "read torch's own message, and look at the largest lines below",
        Cause::Fragmentation if error.expandable => {
            "free long-lived tensors before the large request, or allocate them first, so that whole pages come free"
        }
        Cause::Fragmentation => "run with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
        Cause::OtherProcesses { is_certain: true, .. } | Cause::NoContext => {
            "find them with nvidia-smi, or choose a free GPU with CUDA_VISIBLE_DEVICES"
        }
        Cause::OtherProcesses { .. } => {
            "look for other processes with nvidia-smi; if there are none, record with MEMSHIM_DRIVER=1"
        }
        Cause::Limit => "raise or remove torch.cuda.set_per_process_memory_fraction()",
        Cause::Peak => {
            "a smaller batch, gradient accumulation, activation checkpointing or mixed precision"
        }
    }
}
