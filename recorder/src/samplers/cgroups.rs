//! The memory cgroups that the job's processes are in, of version 1 or 2.
//!
//! A process can move to another cgroup at any time, so each one's is looked up again and again.
//! The kernel counts a kill in the victim's own cgroup, but a charge fails at the first level that
//! is full, and a level's use includes that of its other children.

use std::path::{Path, PathBuf};

use memshim_trace::resident::{Cgroup, CgroupId};

use memshim_spool::process::field;

/// The names that one version of cgroups has for its files and fields.
struct Version {
    /// The controller's name in /proc/PID/cgroup.
    controller: &'static str,
    /// The controller's mount point, relative to the folder of all cgroups.
    folder: &'static str,
    limit_file: &'static str,
    usage_file: &'static str,
    kills_file: &'static str,
    /// The fields of `memory.stat` that make up the page cache.
    cache_fields: [&'static str; 2],
}

const VERSIONS: [Version; 2] = [
    Version {
        controller: "memory",
        folder: "memory",
        limit_file: "memory.limit_in_bytes",
        usage_file: "memory.usage_in_bytes",
        kills_file: "memory.oom_control",
        cache_fields: ["total_active_file", "total_inactive_file"],
    },
    Version {
        controller: "",
        folder: "",
        limit_file: "memory.max",
        usage_file: "memory.current",
        kills_file: "memory.events",
        cache_fields: ["active_file", "inactive_file"],
    },
];

pub struct Cgroups {
    mount: PathBuf,
    /// The cgroups seen so far, indexed by `CgroupId`.
    known: Vec<Known>,
}

struct Known {
    /// The text of /proc/PID/cgroup.
    memberships: String,
    /// `None` where no memory controller can be seen.
    levels: Option<Levels>,
}

struct Levels {
    version: &'static Version,
    /// The cgroup's own folder, then those of its ancestors. In a container, only the last may
    /// exist.
    folders: Vec<PathBuf>,
}

impl Cgroups {
    /// `mount` is normally /sys/fs/cgroup.
    pub fn new(mount: PathBuf) -> Self {
        Self { mount, known: Vec::new() }
    }

    /// The cgroup that a process is in now.
    pub fn of_process(&mut self, pid: u32) -> Option<CgroupId> {
        Some(self.with_memberships(std::fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?))
    }

    fn with_memberships(&mut self, memberships: String) -> CgroupId {
        let place = self.known.iter().position(|known| known.memberships == memberships);
        let place = place.unwrap_or_else(|| {
            let levels = Levels::find(&self.mount, &memberships);
            self.known.push(Known { memberships, levels });
            self.known.len() - 1
        });
        CgroupId(place as u32)
    }

    /// A limit of `machine_bytes` or more counts as none.
    pub fn sample(&self, id: CgroupId, machine_bytes: u64) -> Option<Cgroup> {
        let Levels { version, folders } = self.known.get(id.0 as usize)?.levels.as_ref()?;
        let own = folders.first()?;
        let kills = std::fs::read(own.join(version.kills_file)).unwrap_or_default();
        let levels = folders.iter().filter_map(|folder| version.level(folder, machine_bytes));
        let room = |(used, limit): &(u64, Option<u64>)| {
            limit.map_or(u64::MAX, |limit| limit.saturating_sub(*used))
        };
        let (used_bytes, limit_bytes) = levels.min_by_key(room)?;
        Some(Cgroup { id, used_bytes, limit_bytes, oom_kills: field(&kills, "oom_kill") })
    }
}

impl Levels {
    fn find(mount: &Path, memberships: &str) -> Option<Self> {
        VERSIONS.iter().find_map(|version| {
            let own = memberships.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
                let is_ours = controllers.split(',').any(|name| name == version.controller);
                is_ours.then_some(Path::new(path.trim_start_matches('/')))
            })?;
            let folders = own.ancestors().map(|path| mount.join(version.folder).join(path));
            let folders: Vec<_> =
                folders.filter(|folder| folder.join(version.usage_file).exists()).collect();
            (!folders.is_empty()).then_some(Self { version, folders })
        })
    }
}

impl Version {
    /// What one level uses, without the page cache, and its limit.
    fn level(&self, folder: &Path, machine_bytes: u64) -> Option<(u64, Option<u64>)> {
        let number = |file| std::fs::read_to_string(folder.join(file)).ok()?.trim().parse().ok();
        let statistics = std::fs::read(folder.join("memory.stat")).unwrap_or_default();
        let cache = self.cache_fields.into_iter().filter_map(|name| field(&statistics, name));
        let used_bytes = cache.fold(number(self.usage_file)?, u64::saturating_sub);
        // "No limit" is written as "max", or as a huge number. Version 1 also gives the lowest
        // limit of all the levels above, which a container cannot see.
        let limits = [number(self.limit_file), field(&statistics, "hierarchical_memory_limit")];
        let limit_bytes = limits.into_iter().flatten().filter(|bytes| *bytes < machine_bytes).min();
        Some((used_bytes, limit_bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Samples the cgroup of a process with these `memberships`, in a tree of mock files.
    fn sample(
        memberships: &str,
        files: &[(&str, &str)],
    ) -> Option<(u64, Option<u64>, Option<u64>)> {
        let mount = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = mount.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        let mut cgroups = Cgroups::new(mount.path().into());
        let id = cgroups.with_memberships(memberships.into());
        cgroups
            .sample(id, 1 << 30)
            .map(|found| (found.used_bytes, found.limit_bytes, found.oom_kills))
    }

    /// The files are laid out as the kernel's admin-guide/cgroup-v2.rst describes them. The root
    /// has none of them, keys come in no fixed order, and some keys begin or end like ours.
    #[test]
    fn version_2_gives_the_level_with_the_least_room_and_the_own_count() {
        let files = [
            ("job/memory.max", "2000\n"),
            ("job/memory.current", "1900\n"),
            ("job/memory.stat", "anon 1700\nfile 200\ninactive_file 60\nactive_file 40\n"),
            ("job/memory.events", "low 0\nhigh 0\nmax 9\noom 9\noom_kill 8\noom_group_kill 0\n"),
            ("job/step/memory.max", "1000\n"),
            ("job/step/memory.current", "500\n"),
            ("job/step/task/memory.max", "max\n"),
            ("job/step/task/memory.current", "400\n"),
            ("job/step/task/memory.events", "oom_group_kill 1\noom 5\noom_kill 3\n"),
        ];
        assert_eq!(sample("0::/job/step/task\n", &files), Some((1800, Some(2000), Some(3))));
        assert_eq!(sample("0::/\n", &files), None);
    }

    #[test]
    fn version_2_in_a_container_has_its_cgroup_at_the_root() {
        let files = [("memory.max", "max\n"), ("memory.current", "7\n")];
        assert_eq!(sample("0::/\n", &files), Some((7, None, None)));
    }

    #[test]
    fn version_1_knows_a_limit_above_what_is_mounted() {
        let files = [
            ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory/memory.usage_in_bytes", "100\n"),
            ("memory/memory.stat", "hierarchical_memory_limit 150\ntotal_active_file 10\n"),
            ("memory/memory.oom_control", "oom_kill_disable 0\nunder_oom 0\noom_kill 2\n"),
        ];
        let memberships = "5:cpu,cpuacct:/a\n4:memory:/pod/container\n0::/\n";
        assert_eq!(sample(memberships, &files), Some((90, Some(150), Some(2))));
    }
}
