//! When will a leak reach the limit?

use memshim_trace::model::Trace;
use memshim_trace::resident::{CgroupId, Machine};

use crate::findings::Leak;
use crate::findings::gpus::GpuBooks;

#[derive(Clone, Copy, PartialEq)]
pub enum Limit {
    Cgroup,
    Ram,
    Gpu,
}

#[derive(Clone, Copy)]
pub struct Room {
    pub limit: Limit,
    pub limit_bytes: u64,
    pub free_bytes: u64,
}

/// If the leak goes on at its rate, and nothing else changes.
#[derive(Clone, Copy)]
pub struct Outlook {
    pub room: Room,
    /// From the end of its growth.
    pub seconds: f64,
    pub step: Option<u64>,
}

/// Under the tighter of the two limits.
pub fn host_room(machine: &Machine, cgroup: CgroupId) -> Room {
    let ram = Room {
        limit: Limit::Ram,
        limit_bytes: machine.total_bytes,
        free_bytes: machine.available_bytes,
    };
    let cgroup = machine.cgroup(cgroup).and_then(|cgroup| {
        let limit_bytes = cgroup.limit_bytes?;
        Some(Room {
            limit: Limit::Cgroup,
            limit_bytes,
            free_bytes: limit_bytes.saturating_sub(cgroup.used_bytes),
        })
    });
    cgroup.filter(|cgroup| cgroup.free_bytes < ram.free_bytes).unwrap_or(ram)
}

pub fn outlook(leak: &Leak, trace: &Trace, gpus: &[GpuBooks]) -> Option<Outlook> {
    let room = match leak.pool.device {
        Some(device) => {
            let peak = &gpus.iter().find(|gpu| (gpu.pid, gpu.device) == (leak.pid, device))?.peak;
            let (used, free) = peak.used.zip(peak.free)?;
            Room {
                limit: Limit::Gpu,
                limit_bytes: used.saturating_add(free),
                free_bytes: free.saturating_add(peak.cached.unwrap_or(0)),
            }
        }
        None => {
            let machine = trace.machine.iter().rfind(|machine| machine.at_ns <= leak.until_ns)?;
            let program = trace.programs.iter().rfind(|program| {
                program.identity.pid == leak.pid && program.identity.started_ns <= leak.until_ns
            })?;
            host_room(machine, program.cgroup_at(machine.at_ns))
        }
    };
    let lines = || {
        std::iter::once(leak)
            .chain(&leak.others)
            .filter(|line| line.pool.device == leak.pool.device)
    };
    let per_second: f64 = lines().map(|line| line.bytes_per_second).sum();
    let per_step: Option<f64> = lines().map(|line| Some(line.per_step?.bytes)).sum();
    let step = per_step
        .zip(leak.floor.last())
        .map(|(bytes, (last, _))| (last + room.free_bytes as f64 / bytes) as u64);
    (per_second > 0.0).then_some(Outlook {
        room,
        seconds: room.free_bytes as f64 / per_second,
        step,
    })
}
