//! Samples the memory of the machine, and of the cgroups that the job's processes are in.

use std::collections::HashMap;

use memshim_trace::record::{ProgramId, Record};
use memshim_trace::resident::{CgroupId, Machine, Resident};

use super::cgroups::Cgroups;
use super::change;
use memshim_spool::drain::Drain;
use memshim_spool::process::field;

pub struct MachineSampler {
    cgroups: Cgroups,
    /// The cgroup in which each program was last seen.
    memberships: HashMap<ProgramId, CgroupId>,
    /// The latest sample that was written.
    last: Option<Machine>,
}

impl MachineSampler {
    pub fn new() -> Self {
        let cgroups = Cgroups::new("/sys/fs/cgroup".into());
        Self { cgroups, memberships: HashMap::new(), last: None }
    }

    /// Records a sample if it differs from the last, or in any case if a program `has_ended`.
    pub fn sample<'a>(
        &mut self,
        drains: impl Iterator<Item = &'a Drain>,
        at_ns: u64,
        has_ended: bool,
        records: &mut Vec<Record>,
    ) {
        let before = std::mem::take(&mut self.memberships);
        for drain in drains {
            let known = before.get(&drain.id).copied();
            // /proc shows an exiting process in the root cgroup, so its membership is ignored.
            let key = drain.file.identity.key;
            let now = self.cgroups.of_process(key.pid).filter(|_| key.is_running());
            let Some(cgroup) = now.or(known) else { continue };
            self.memberships.insert(drain.id, cgroup);
            if known != Some(cgroup) {
                records.push(Record::Resident(drain.id, Resident::Joined { at_ns, cgroup }));
            }
        }
        // The cgroup of a program that has just ended is read once more, for its count of kills.
        let mut ids: Vec<_> = before.values().chain(self.memberships.values()).copied().collect();
        ids.sort_unstable_by_key(|id| id.0);
        ids.dedup();

        let Some(machine) = self.read(at_ns, &ids) else { return };
        if has_ended || self.last.as_ref().is_none_or(|last| differs(last, &machine)) {
            self.last = Some(machine.clone());
            records.push(Record::Machine(machine));
        }
    }

    fn read(&self, at_ns: u64, cgroups: &[CgroupId]) -> Option<Machine> {
        let memory = std::fs::read("/proc/meminfo").ok()?;
        let total_bytes = field(&memory, "MemTotal:")?;
        Some(Machine {
            at_ns,
            total_bytes,
            available_bytes: field(&memory, "MemAvailable:")?,
            oom_kills: std::fs::read("/proc/vmstat").ok().and_then(|text| field(&text, "oom_kill")),
            cgroups: cgroups
                .iter()
                .filter_map(|id| self.cgroups.sample(*id, total_bytes))
                .collect(),
        })
    }
}

fn differs(before: &Machine, now: &Machine) -> bool {
    let cgroup_differs = now.cgroups.iter().any(|now| {
        before.cgroup(now.id).is_none_or(|before| {
            (before.oom_kills, before.limit_bytes) != (now.oom_kills, now.limit_bytes)
                || change::differs(before.used_bytes, now.used_bytes)
        })
    });
    cgroup_differs
        || before.oom_kills != now.oom_kills
        || change::differs(before.available_bytes, now.available_bytes)
}
