//! Samples what the kernel says of each process and of the machine.
//!
//! The quick figures are read in the recorder's own round. What takes a walk through the page
//! tables is done on a thread, so that the rings are drained meanwhile.

mod copied;
mod machine;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use copied::Probes;
use memshim_trace::record::{ProgramId, Record};
use memshim_trace::resident::{Copied, Machine, Resident, Sample};
use memshim_trace::ring::clock::{Clock, Rate};

use crate::drain::Drain;
use crate::process::{self, ProcessKey};

const MS: u64 = 1_000_000;

/// Walks may take so much of the recorder's CPU at once, and a fiftieth of the time after that.
const ALLOWANCE_NS: u64 = 1000 * MS;

/// A fork child's pages are compared with its parent's blocks whenever it has this much more.
const SCAN_STEP_BYTES: u64 = 1 << 20;
const PROBES_LAST_NS: u64 = 5000 * MS;

pub struct Samplers {
    clock: Clock,
    watched: HashMap<ProgramId, Watched>,
    probes: HashMap<ProgramId, (u64, Arc<Probes>)>,
    walker: Option<(Sender<Walk>, Receiver<Walked>)>,
    walked_ns: u64,
    cgroup: Option<machine::Folders>,
    machine: Option<Machine>,
    machine_due_ns: u64,
}

#[derive(Default)]
struct Watched {
    last: Sample,
    quick_due_ns: u64,
    /// Never, while a walk is under way.
    walk_due_ns: u64,
    age_ns: u64,
    scanned_at_bytes: u64,
}

struct Walk {
    program: ProgramId,
    process: ProcessKey,
    /// The parent's blocks, and the private bytes from which they are worth a scan.
    scan: Option<(Arc<Probes>, u64)>,
}

struct Walked {
    program: ProgramId,
    stamp: u64,
    sample: Option<Sample>,
    copied: Option<Copied>,
    cpu_ns: u64,
}

/// Whether a figure has moved by more than a five-hundredth.
fn differs(before: u64, now: u64) -> bool {
    before.abs_diff(now) > before / 500
}

fn quick_period_ns(age_ns: u64) -> u64 {
    (age_ns / 200).clamp(20 * MS, 1000 * MS)
}

impl Samplers {
    pub fn new(clock: Clock) -> Self {
        Self {
            clock,
            watched: HashMap::new(),
            probes: HashMap::new(),
            walker: None,
            walked_ns: 0,
            cgroup: machine::Folders::find(),
            machine: None,
            machine_due_ns: 0,
        }
    }

    /// If a program `has_ended`, the machine is sampled at once: the kernel may have killed it.
    pub fn sample<'a>(
        &mut self,
        drains: impl Iterator<Item = &'a Drain> + Clone,
        rate: Rate,
        has_ended: bool,
        records: &mut Vec<Record>,
    ) {
        let now_ns = rate.ns(self.clock.stamp());
        if has_ended || now_ns >= self.machine_due_ns {
            self.machine_due_ns = now_ns + quick_period_ns(now_ns).max(200 * MS);
            let machine = machine::sample(now_ns, self.cgroup.as_ref());
            let news = machine.filter(|now| {
                has_ended || self.machine.is_none_or(|before| machine::differs(&before, now))
            });
            self.machine = news.or(self.machine);
            records.extend(news.map(Record::Machine));
        }
        // A fork or an exit changes every other process's share of the pages.
        if has_ended || drains.clone().any(|drain| !self.watched.contains_key(&drain.id)) {
            let idle = self.watched.values_mut().filter(|watched| watched.walk_due_ns != u64::MAX);
            idle.for_each(|watched| {
                watched.walk_due_ns = watched.walk_due_ns.min(now_ns + 50 * MS)
            });
        }
        self.watched.retain(|id, _| drains.clone().any(|drain| drain.id == *id));
        self.probes.retain(|_, (made_ns, _)| now_ns < *made_ns + PROBES_LAST_NS.max(now_ns / 100));
        self.collect(rate, now_ns, records);

        for drain in drains.clone() {
            let identity = &drain.file.identity;
            let age_ns = now_ns.saturating_sub(rate.ns(identity.joined_stamp));
            let watched = self.watched.entry(drain.id).or_default();
            if now_ns >= watched.quick_due_ns {
                watched.quick_due_ns = now_ns + quick_period_ns(age_ns);
                let sample = process::quick_sample(identity.key.pid)
                    .filter(|now| differs(watched.last.rss_bytes, now.rss_bytes));
                if let Some(sample) = sample {
                    watched.last = Sample { at_ns: now_ns, ..sample };
                    records.push(Record::Resident(drain.id, Resident::Sample(watched.last)));
                }
            }
            // Most children that are younger are about to call exec.
            if now_ns < watched.walk_due_ns
                || age_ns < 30 * MS
                || self.walked_ns > ALLOWANCE_NS + now_ns / 50
            {
                continue;
            }
            (watched.walk_due_ns, watched.age_ns) = (u64::MAX, age_ns);
            let from_bytes =
                watched.scanned_at_bytes + SCAN_STEP_BYTES.max(watched.scanned_at_bytes / 16);
            let is_parent =
                |other: &&Drain| identity.is_fork && other.file.identity.pid == identity.parent_pid;
            let scan = drains.clone().find(is_parent).map(|parent| {
                let (_, probes) = self
                    .probes
                    .entry(parent.id)
                    .or_insert_with(|| (now_ns, Arc::new(Probes::of(parent))));
                (probes.clone(), from_bytes)
            });
            let (walks, _) = self.walker.get_or_insert_with(|| spawn(self.clock));
            _ = walks.send(Walk { program: drain.id, process: identity.key, scan });
        }
    }

    fn collect(&mut self, rate: Rate, now_ns: u64, records: &mut Vec<Record>) {
        for Walked { program, stamp, sample, copied, cpu_ns } in
            self.walker.iter().flat_map(|(_, walked)| walked.try_iter())
        {
            self.walked_ns += cpu_ns;
            if let Some(watched) = self.watched.get_mut(&program) {
                watched.walk_due_ns = now_ns + (watched.age_ns / 8).clamp(50 * MS, 30_000 * MS);
                let scanned = sample.and_then(|sample| sample.shares).filter(|_| copied.is_some());
                watched.scanned_at_bytes =
                    scanned.map_or(watched.scanned_at_bytes, |shares| shares.dirty_bytes);
            }
            let sample =
                sample.map(|sample| Resident::Sample(Sample { at_ns: rate.ns(stamp), ..sample }));
            let found = sample.into_iter().chain(copied.map(Resident::Copied));
            records.extend(found.map(|resident| Record::Resident(program, resident)));
        }
    }
}

/// The calling thread's.
fn cpu_ns() -> Option<u64> {
    std::fs::read_to_string("/proc/thread-self/schedstat").ok()?.split(' ').next()?.parse().ok()
}

/// If the thread cannot be started, nothing is ever received.
fn spawn(clock: Clock) -> (Sender<Walk>, Receiver<Walked>) {
    let ((ask, walks), (answer, walked)) = (mpsc::channel::<Walk>(), mpsc::channel());
    _ = std::thread::Builder::new().spawn(move || {
        for Walk { program, process, scan } in walks {
            let (began, stamp) = (cpu_ns(), clock.stamp());
            let sample = process::full_sample(process.pid);
            let dirty_bytes =
                sample.and_then(|sample| sample.shares).map_or(0, |shares| shares.dirty_bytes);
            let copied = scan
                .filter(|(_, from_bytes)| dirty_bytes >= *from_bytes)
                .and_then(|(probes, _)| probes.copied_by(process.pid));
            // A process that has ended meanwhile has given half an answer.
            let (sample, copied) = if process.is_alive() { (sample, copied) } else { (None, None) };
            // Where the kernel keeps no such figure, a guess keeps the walks within bounds.
            let cpu_ns =
                cpu_ns().zip(began).map_or(10 * MS, |(now, began)| now.saturating_sub(began));
            _ = answer.send(Walked { program, stamp, sample, copied, cpu_ns });
        }
    });
    (ask, walked)
}
