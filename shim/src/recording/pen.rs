//! The right to write one thread's events, and what happens when the ring is full.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use memshim_spool::process::ProcessKey;
use memshim_trace::event::{Event, Note};
use memshim_trace::ring::{Advance, Lane};

use super::Process;
use super::seats::Occupied;
use super::stamps::Timing;
use crate::context::Cache;
use crate::say::say;
use crate::thread::Thread;

/// How long the job waits for a recorder that shows no sign of work.
const PATIENCE: Duration = Duration::from_secs(1);

/// How long it waits for one that is working, in case that never ends.
const MAX_WAIT: Duration = Duration::from_secs(20);

pub struct Pen<'a> {
    pub process: &'static Process,
    pub thread: &'static Thread,
    /// Made when the first Python frame or operator is met.
    pub cache: &'a mut Option<Box<Cache>>,
    /// Set while the thread reads Python's frames.
    pub walking: &'a AtomicBool,
    lane: &'a mut Lane<'static>,
}

impl<'a> Pen<'a> {
    #[inline(always)]
    pub(super) fn new(
        process: &'static Process,
        thread: &'static Thread,
        seat: &'a mut Occupied,
    ) -> Self {
        let (desk, walking) = seat.parts();
        Self { process, thread, cache: &mut desk.cache, walking, lane: &mut desk.lane }
    }

    /// False if the event had to be dropped.
    #[inline(always)]
    pub fn write(&mut self, event: Event<'_>) -> bool {
        self.write_at(event, Timing::Exact)
    }

    #[inline(always)]
    pub fn write_at(&mut self, event: Event<'_>, timing: Timing) -> bool {
        let stamp = self.thread.stamps.next(&self.process.clock, &self.process.alone, timing);
        loop {
            if self.lane.write(stamp, event) {
                return true;
            }
            if !make_room(self.process, self.lane, stamp) {
                return false;
            }
        }
    }
}

#[cold]
#[inline(never)]
fn make_room(process: &'static Process, lane: &mut Lane<'static>, stamp: u64) -> bool {
    let control = &process.run.control;
    // Having given up once, do not wait again until the recorder has shown life.
    if process.gave_up_at.load(Relaxed) == control.heartbeat() {
        return false;
    }
    let mut wait: Option<Wait> = None;
    loop {
        let heartbeat = control.heartbeat();
        let advanced = lane.advance(&process.file.ring());
        if advanced != Advance::Claimed {
            control.wake_recorder();
        }
        if advanced != Advance::RingFull {
            process.publish_table_bytes();
            // On the shared lane, its events could not follow each other without stamps. And it
            // must not wait for malloc's locks, since a thread that has one may wait for the lane.
            if !Thread::current().place.has_seat() {
                return true;
            }
            Thread::current().stamps.claim(&process.alone);
            // Here it costs nothing for each event, and comes oftener the more the heap is used.
            if let Some(heap) = process.heap_books.read_if_due() {
                lane.write(stamp, Event::Note(Note::Heap(heap)));
            }
            return true;
        }
        if control.failure().is_some()
            || !wait.get_or_insert_with(Wait::new).goes_on(heartbeat, control.recorder())
        {
            if process.gave_up_at.swap(heartbeat, Relaxed) == Process::NEVER_GAVE_UP {
                match control.failure() {
                    Some(error) => process.run.report_failure(error),
                    None if !control.is_first_to_report() => {}
                    None => say!(
                        "the recorder is stuck or gone, so events are dropped and counted; \
                         the job goes on"
                    ),
                }
            }
            return false;
        }
        _ = rustix::thread::nanosleep(&rustix::thread::Timespec { tv_sec: 0, tv_nsec: 500_000 });
    }
}

/// Watches the recorder while the ring is full.
struct Wait {
    began: Instant,
    looked: Instant,
    progressed: Instant,
    progress: Option<(u64, u64)>,
}

impl Wait {
    fn new() -> Self {
        let now = Instant::now();
        Self { began: now, looked: now, progressed: now, progress: None }
    }

    fn goes_on(&mut self, heartbeat: u64, recorder: Option<ProcessKey>) -> bool {
        let now = Instant::now();
        if now - self.looked < PATIENCE / 10 {
            return true;
        }
        self.looked = now;
        // One round can take seconds, when a table of many millions of blocks has to grow. The
        // recorder's CPU time shows that it is working even then.
        let cpu_ticks = recorder.and_then(ProcessKey::cpu_ticks).unwrap_or(0);
        if self
            .progress
            .replace((heartbeat, cpu_ticks))
            .is_some_and(|before| before != (heartbeat, cpu_ticks))
        {
            self.progressed = now;
        }
        now - self.progressed < PATIENCE && now - self.began < MAX_WAIT
    }
}
