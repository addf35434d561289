//! Asks NVML how much of each GPU is in use. That is the only way to see what a CUDA context
//! takes, and what other processes do.
//!
//! NVML is open only while a process of the job uses a GPU, because an open handle blocks a reset
//! of the GPU. It is asked on a thread of its own: its calls can take seconds, and the rings must
//! be drained meanwhile.

use std::collections::{BTreeSet, HashMap};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use memshim_trace::gpu::{GpuRecord, Reading};
use memshim_trace::record::Record;
use memshim_trace::ring::clock::{Clock, Rate};
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::{Device, Nvml};

use memshim_spool::drain::Drain;

const PERIOD: Duration = Duration::from_millis(100);

/// The driver takes memory some time before the job records that, and gives it back some time
/// after. A sample counts only if the job made no such call for this long on either side.
const STILL_NS: u64 = 30_000_000;

type Uuid = [u8; 16];

/// One channel sends the sampling thread the GPUs to watch, and the other returns its samples.
type Channels = (Sender<BTreeSet<Uuid>>, Receiver<(Uuid, Sample)>);

#[derive(Clone, Debug, Default)]
struct Sample {
    began_stamp: u64,
    ended_stamp: u64,
    index: Option<u32>,
    used_bytes: u64,
    free_bytes: u64,
    /// NVML's pids, each with its bytes if NVML knows them.
    processes: Vec<(u32, Option<u64>)>,
}

/// The driver's version, or why NVML cannot be used.
pub fn driver_version() -> Result<String, String> {
    Nvml::init().and_then(|nvml| nvml.sys_driver_version()).map_err(|error| error.to_string())
}

/// Formats a UUID as nvidia-smi prints it, without the prefix.
pub fn format_uuid(uuid: &Uuid) -> String {
    let dash = |index| if matches!(index, 4 | 6 | 8 | 10) { "-" } else { "" };
    uuid.iter().enumerate().map(|(index, byte)| format!("{}{byte:02x}", dash(index))).collect()
}

#[derive(Default)]
pub(crate) struct Sampler {
    thread: Option<Channels>,
    watched: BTreeSet<Uuid>,
    /// Samples that are too recent to know whether the job called the driver just after them.
    waiting: Vec<(Uuid, Sample)>,
    /// The last reading that was written for each ring and device, with its time set to zero.
    written: HashMap<(u64, u8), Reading>,
}

impl Sampler {
    /// Records the readings that have changed. `drains` have folded all that happened before
    /// `horizon`.
    pub fn read<'a>(
        &mut self,
        drains: impl Iterator<Item = &'a Drain> + Clone,
        (clock, horizon, rate): (Clock, u64, Rate),
        records: &mut Vec<Record>,
    ) {
        let in_use: BTreeSet<_> =
            drains.clone().flat_map(|drain| &drain.gpus).map(|gpu| gpu.uuid).collect();
        if in_use.is_empty() {
            // The thread ends, and closes NVML, when its channels are gone.
            self.thread = None;
        } else if in_use != self.watched {
            _ = self.thread.get_or_insert_with(|| spawn(clock)).0.send(in_use.clone());
        }
        self.watched = in_use;
        self.waiting.extend(self.thread.iter().flat_map(|(_, samples)| samples.try_iter()));
        let is_old = |(_, sample): &mut (Uuid, Sample)| {
            rate.ns(sample.ended_stamp) + STILL_NS < rate.ns(horizon)
        };
        for (uuid, sample) in self.waiting.extract_if(.., is_old) {
            for drain in drains.clone() {
                let Some(device) =
                    drain.gpus.iter().find(|gpu| gpu.uuid == uuid).map(|gpu| gpu.device)
                else {
                    continue;
                };
                let ((reserved_bytes, since_ns), at_ns) =
                    (drain.reserved(device), rate.ns(sample.began_stamp));
                let Some(idle_since) = drain.file.driver_idle_since() else { continue };
                let is_in_job = |pid| drains.clone().any(|other| other.file.identity.pid == pid);
                let reading = sample.reading(drain.file.identity.pid, reserved_bytes, is_in_job);
                if since_ns.max(rate.ns(idle_since)) + STILL_NS < at_ns
                    && self.written.insert((drain.file.number, device), reading) != Some(reading)
                {
                    records.push(Record::Gpu(
                        drain.id,
                        GpuRecord::Reading { device, reading: Reading { at_ns, ..reading } },
                    ));
                }
            }
        }
    }
}

impl Sample {
    fn reading(&self, pid: u32, reserved_bytes: u64, is_in_job: impl Fn(u32) -> bool) -> Reading {
        let could_be_ours = |bytes: &u64| (reserved_bytes..=self.used_bytes).contains(bytes);
        let by_pid =
            self.processes.iter().find(|(listed, _)| *listed == pid).and_then(|(_, bytes)| *bytes);
        // In a container, NVML lists the host's pids. Our process can then be identified only if no
        // other one is large enough to hold our reserved bytes.
        let mut large_enough = self
            .processes
            .iter()
            .filter(|(_, bytes)| bytes.is_none_or(|bytes| bytes >= reserved_bytes));
        let by_size = large_enough
            .next()
            .filter(|_| large_enough.next().is_none() && reserved_bytes > 0)
            .and_then(|(_, bytes)| *bytes);
        let Self { index, used_bytes, free_bytes, .. } = *self;
        let own_bytes = by_pid.filter(could_be_ours).or(by_size.filter(could_be_ours));
        // The other pids mean something only if NVML has listed ours.
        let siblings = self.processes.iter().filter(|(listed, _)| {
            by_pid.is_some() && own_bytes == by_pid && *listed != pid && is_in_job(*listed)
        });
        let sibling_bytes = siblings.filter_map(|(_, bytes)| *bytes).fold(0, u64::saturating_add);
        Reading {
            at_ns: 0,
            index,
            used_bytes,
            free_bytes,
            reserved_bytes,
            own_bytes,
            sibling_bytes,
        }
    }
}

/// If the thread cannot start, or NVML cannot be loaded, there simply are no samples.
fn spawn(clock: Clock) -> Channels {
    let ((watch, newly_watched), (report, samples)) = (mpsc::channel(), mpsc::channel());
    _ = std::thread::Builder::new().spawn(move || {
        let Ok(nvml) = Nvml::init() else { return };
        // Looking up a GPU may wake other GPUs, so each lookup is made once, even if it fails.
        let (mut gpus, mut watched) = (HashMap::new(), BTreeSet::new());
        loop {
            match newly_watched.recv_timeout(PERIOD) {
                Ok(uuids) => watched = uuids,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            for uuid in &watched {
                let gpu = gpus.entry(*uuid).or_insert_with(|| Gpu::find(&nvml, uuid));
                if let Some(sample) = gpu.as_mut().and_then(|gpu| gpu.sample(clock)) {
                    _ = report.send((*uuid, sample));
                }
            }
        }
    });
    (watch, samples)
}

struct Gpu<'a> {
    device: Device<'a>,
    /// The latest sample.
    last: Sample,
}

impl<'a> Gpu<'a> {
    fn find(nvml: &'a Nvml, uuid: &Uuid) -> Option<Self> {
        let by_name = |kind| nvml.device_by_uuid(format!("{kind}-{}", format_uuid(uuid))).ok();
        let (index, device) = match by_name("GPU") {
            Some(device) => (device.index(), device),
            None => {
                // A MIG instance's index counts within its GPU, so the parent's index is the one
                // that nvidia-smi shows.
                let slice = by_name("MIG")?;
                (slice.mig_parent_device().and_then(|whole| whole.index()), slice)
            }
        };
        Some(Self { device, last: Sample { index: index.ok(), ..Sample::default() } })
    }

    fn sample(&mut self, clock: Clock) -> Option<Sample> {
        let began_stamp = clock.stamp();
        let memory = self.device.memory_info().ok()?;
        if memory.total == 0 || memory.used.checked_add(memory.free)? > memory.total {
            return None;
        }
        // The list takes milliseconds under a lock of the driver, which the job's calls need too.
        // No process can have taken or given back memory while the GPU's total stays the same.
        if memory.used != self.last.used_bytes {
            self.last.processes = self.processes();
        }
        (self.last.used_bytes, self.last.free_bytes) = (memory.used, memory.free);
        Some(Sample { began_stamp, ended_stamp: clock.stamp(), ..self.last.clone() })
    }

    fn processes(&self) -> Vec<(u32, Option<u64>)> {
        let mut all = self.device.running_compute_processes().unwrap_or_default();
        // The clients of an MPS server are in a list of their own.
        for client in self.device.mps_running_compute_processes().unwrap_or_default() {
            if all.iter().all(|listed| listed.pid != client.pid) {
                all.push(client);
            }
        }
        let bytes = |used| match used {
            UsedGpuMemory::Used(bytes) => Some(bytes),
            UsedGpuMemory::Unavailable => None,
        };
        all.into_iter().map(|process| (process.pid, bytes(process.used_gpu_memory))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_share_is_known_by_pid_or_by_elimination_and_never_guessed() {
        let own = |processes: &[(u32, Option<u64>)]| {
            let processes = processes.to_vec();
            let sample = Sample {
                began_stamp: 0,
                ended_stamp: 0,
                index: None,
                used_bytes: 900,
                free_bytes: 0,
                processes,
            };
            sample.reading(7, 300, |_| false).own_bytes
        };
        assert_eq!(own(&[(7, Some(400)), (8, Some(500))]), Some(400));
        assert_eq!(own(&[(7, Some(100)), (5008, Some(500))]), Some(500), "pid 7 is the host's");
        assert_eq!(own(&[(5007, Some(400)), (5008, Some(500))]), None);
        assert_eq!(own(&[(5007, None), (5008, Some(500))]), None);
        assert_eq!(own(&[(7, Some(9000))]), None);
    }
}
