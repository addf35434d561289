//! Finds the exit status of a process that did not pass the shim's exit hook.
//!
//! Only a parent is told its child's status, so there are four sources, and any one will do:
//!
//! - the parent, if it is traced, whose `wait` calls are hooked;
//! - `memanalyze run`, which is the parent of the root;
//! - /proc, which shows the status while the process is being torn down or is a zombie;
//! - a pidfd, on a recent kernel.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use memshim_trace::record::{ExitKind, ProgramId, Record};

use crate::files::{Control, Identity};
use crate::pidfd::Pidfd;
use crate::process::ProcessKey;

/// Each pidfd is a descriptor, of which the recorder must have some left for its own work.
const MAX_PIDFDS: usize = 256;
const MAX_VANISHED: usize = 1024;

/// For this long after a process has vanished, the kernel is asked for its status in every round.
const ASKING_TIME: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Statuses {
    pidfds: HashMap<ProcessKey, Pidfd>,
    /// What /proc showed of processes that were being torn down.
    dying: HashMap<ProcessKey, ExitKind>,
    /// The programs whose status is still wanted, oldest first.
    vanished: VecDeque<Vanished>,
    /// What parents have reported in this round and in the one before, by pid. A child can be
    /// found gone one round after its parent's report.
    reports: [Vec<(u32, ExitKind)>; 2],
}

struct Vanished {
    program: ProgramId,
    process: ProcessKey,
    own_pid: u32,
    since: Instant,
}

impl Statuses {
    /// Call it while the process is still running.
    pub fn watch(&mut self, process: ProcessKey) {
        if self.pidfds.len() < MAX_PIDFDS && !self.pidfds.contains_key(&process) {
            self.pidfds.extend(Pidfd::open(process).map(|pidfd| (process, pidfd)));
        }
    }

    pub fn is_alive(&mut self, process: ProcessKey) -> bool {
        let (is_alive, status) = process.observe();
        self.dying.extend(status.map(|status| (process, status)));
        is_alive
    }

    pub fn note_reports(&mut self, children: Vec<(u32, ExitKind)>) {
        self.reports[0].extend(children);
    }

    pub fn note_ending(&mut self, program: ProgramId, identity: &Identity, how: ExitKind) {
        match how {
            ExitKind::Exec => {}
            ExitKind::Vanished => {
                let (process, own_pid) = (identity.key, identity.pid);
                let since = Instant::now();
                self.vanished.push_back(Vanished { program, process, own_pid, since });
                if self.vanished.len() > MAX_VANISHED {
                    self.vanished.pop_front();
                }
            }
            ExitKind::Exit(_) | ExitKind::Signal(_) => self.forget(identity.key),
        }
    }

    /// Call it at the end of each round. It adds a record for each status that has become known.
    pub fn resolve(&mut self, control: &Control, records: &mut Vec<Record>) {
        for vanished in std::mem::take(&mut self.vanished) {
            let status = self.status_of(&vanished, control);
            if status.is_some() || vanished.since.elapsed() > ASKING_TIME {
                self.forget(vanished.process);
            }
            match status {
                Some(how) => records.push(Record::Status(vanished.program, how)),
                None => self.vanished.push_back(vanished),
            }
        }
        self.reports = [Vec::new(), std::mem::take(&mut self.reports[0])];
    }

    fn status_of(&self, vanished: &Vanished, control: &Control) -> Option<ExitKind> {
        let process = vanished.process;
        let mut reports = self.reports.iter().flatten();
        let by_parent = reports.find(|(pid, _)| [process.pid, vanished.own_pid].contains(pid));
        let by_launcher = || control.root_status().filter(|_| process == control.manifest.root);
        let by_kernel = || {
            let is_recent = vanished.since.elapsed() <= ASKING_TIME;
            let zombie = is_recent.then(|| process.observe().1).flatten();
            zombie.or_else(|| self.pidfds.get(&process)?.status())
        };
        by_parent
            .map(|(_, how)| *how)
            .or_else(by_launcher)
            .or_else(|| self.dying.get(&process).copied())
            .or_else(by_kernel)
    }

    fn forget(&mut self, process: ProcessKey) {
        self.pidfds.remove(&process);
        self.dying.remove(&process);
    }
}
