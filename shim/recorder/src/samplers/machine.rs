//! The memory of the machine, and of the cgroup that the job was started in (version 1 or 2).

use std::path::{Path, PathBuf};

use memshim_trace::resident::{Cgroup, Machine};

use crate::process::field;

/// The names that a version has for: the limit, the usage, the file with the count of kills, and
/// the two parts of the cache of files.
struct Names(&'static str, &'static str, &'static str, [&'static str; 2]);

const VERSION_1: Names = Names(
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "memory.oom_control",
    ["total_active_file", "total_inactive_file"],
);
const VERSION_2: Names =
    Names("memory.max", "memory.current", "memory.events", ["active_file", "inactive_file"]);

pub struct Folders {
    names: Names,
    /// The job's own, then those around it. In a container, only the last may exist.
    nested: Vec<PathBuf>,
}

fn number(path: PathBuf) -> Option<u64> {
    std::fs::read_to_string(path).ok()?.trim().parse().ok()
}

impl Folders {
    pub fn find() -> Option<Self> {
        let memberships = std::fs::read_to_string("/proc/self/cgroup").ok()?;
        let versions =
            [("memory", "/sys/fs/cgroup/memory", VERSION_1), ("", "/sys/fs/cgroup", VERSION_2)];
        versions.into_iter().find_map(|(controller, mount, names)| {
            let own = memberships.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
                controllers
                    .split(',')
                    .any(|name| name == controller)
                    .then_some(path.trim_start_matches('/'))
            })?;
            let nested = Path::new(own).ancestors().map(|path| Path::new(mount).join(path));
            let nested: Vec<_> = nested.filter(|folder| folder.join(names.1).exists()).collect();
            (!nested.is_empty()).then_some(Self { names, nested })
        })
    }

    fn sample(&self, total_bytes: u64) -> Option<Cgroup> {
        let Names(limit, usage, events, cache) = self.names;
        // "No limit" is written as "max", or as a huge number.
        let limit_of =
            |folder: &Path| number(folder.join(limit)).filter(|bytes| *bytes < total_bytes);
        let limited = self.nested.iter().filter_map(|folder| Some((limit_of(folder)?, folder)));
        let tightest = limited.min_by_key(|(bytes, _)| *bytes);
        let (own, folder) = (self.nested.first()?, tightest.map(|(_, folder)| folder));
        let statistics =
            std::fs::read(folder.unwrap_or(own).join("memory.stat")).unwrap_or_default();
        let cache_bytes = cache
            .into_iter()
            .filter_map(|name| field(&statistics, name))
            .fold(0, u64::saturating_add);
        Some(Cgroup {
            used_bytes: number(folder.unwrap_or(own).join(usage))?.saturating_sub(cache_bytes),
            limit_bytes: tightest.map(|(bytes, _)| bytes),
            oom_kills: std::fs::read(own.join(events))
                .ok()
                .and_then(|text| field(&text, "oom_kill")),
        })
    }
}

pub fn sample(at_ns: u64, cgroup: Option<&Folders>) -> Option<Machine> {
    let memory = std::fs::read("/proc/meminfo").ok()?;
    let total_bytes = field(&memory, "MemTotal:")?;
    Some(Machine {
        at_ns,
        total_bytes,
        available_bytes: field(&memory, "MemAvailable:")?,
        oom_kills: std::fs::read("/proc/vmstat").ok().and_then(|text| field(&text, "oom_kill")),
        cgroup: cgroup.and_then(|folders| folders.sample(total_bytes)),
    })
}

pub fn differs(before: &Machine, now: &Machine) -> bool {
    let counts = |machine: &Machine| {
        (machine.oom_kills, machine.cgroup.map(|group| (group.oom_kills, group.limit_bytes)))
    };
    let used = |machine: &Machine| machine.cgroup.map_or(0, |group| group.used_bytes);
    counts(before) != counts(now)
        || super::differs(before.available_bytes, now.available_bytes)
        || super::differs(used(before), used(now))
}
