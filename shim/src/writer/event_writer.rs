//! Writes one thread's events, and decides what happens when the ring is full.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use memshim_spool::process::ProcessKey;
use memshim_trace::event::{Event, Note};
use memshim_trace::ring::{Advance, Lane};

use super::{Recording, Stamps, Timing, report_failure};
use crate::sys::say::say;
use crate::sys::time;

/// How long the job waits for a recorder that shows no sign of work.
const STALL_TIMEOUT: Duration = Duration::from_secs(1);

/// How long it waits for one that is working, in case that never ends.
const MAX_WAIT: Duration = Duration::from_secs(20);

pub struct EventWriter<'a> {
    pub recording: &'static Recording,
    pub stamps: &'a Stamps,
    pub(super) lane: &'a mut Lane<'static>,
    /// This is false on the shared slot.
    pub(super) has_own_slot: bool,
}

impl EventWriter<'_> {
    /// Writes an event with its exact time. Returns false if the event had to be dropped.
    #[inline(always)]
    pub fn write(&mut self, event: Event<'_>) -> bool {
        self.write_at(event, Timing::Exact)
    }

    #[inline(always)]
    pub fn write_at(&mut self, event: Event<'_>, timing: Timing) -> bool {
        let stamp = self.stamps.next(&self.recording.clock, &self.recording.sole_writer, timing);
        loop {
            if self.lane.write(stamp, event) {
                return true;
            }
            if !make_room(
                self.recording,
                self.has_own_slot.then_some(self.stamps),
                self.lane,
                stamp,
            ) {
                return false;
            }
        }
    }
}

/// Moves the lane to a free chunk, and waits for one if need be. `own_stamps` is `None` on the
/// shared slot.
#[cold]
#[inline(never)]
fn make_room(
    recording: &'static Recording,
    own_stamps: Option<&Stamps>,
    lane: &mut Lane<'static>,
    stamp: u64,
) -> bool {
    let control = recording.control;
    // After a thread has given up, none waits again until the recorder's heartbeat has changed.
    if recording.gave_up_at.load(Relaxed) == control.heartbeat() {
        return false;
    }
    let mut wait: Option<Wait> = None;
    loop {
        let heartbeat = control.heartbeat();
        let advanced = lane.advance(&recording.file.ring());
        if advanced != Advance::Claimed {
            control.wake_recorder();
        }
        if advanced != Advance::RingFull {
            recording.publish_table_bytes();
            // A thread on the shared slot cannot be the sole writer, whose events follow each other
            // without stamps. Nor may it wait for malloc's locks: a thread that holds one of those
            // may be waiting for the slot.
            let Some(stamps) = own_stamps else { return true };
            stamps.claim(&recording.sole_writer);
            // Reading mallinfo here adds nothing to an ordinary event, and happens more often on a
            // busy heap.
            if let Some(heap) = recording.mallinfo.read_if_due() {
                lane.write(stamp, Event::Note(Note::Heap(heap)));
            }
            return true;
        }
        if control.failure().is_some()
            || !wait.get_or_insert_with(Wait::new).goes_on(heartbeat, control.recorder())
        {
            if recording.gave_up_at.swap(heartbeat, Relaxed) == Recording::NEVER_GAVE_UP {
                match control.failure() {
                    Some(error) => report_failure(control, error),
                    None if !control.is_first_to_report() => {}
                    None => say!(
                        "the recorder is stuck or gone, so events are dropped and counted; \
                         the job goes on"
                    ),
                }
            }
            return false;
        }
        time::sleep(Duration::from_micros(500));
    }
}

/// Watches the recorder while the ring is full.
struct Wait {
    began: Instant,
    last_check: Instant,
    progressed: Instant,
    progress: Option<(u64, u64)>,
}

impl Wait {
    fn new() -> Self {
        let now = Instant::now();
        Self { began: now, last_check: now, progressed: now, progress: None }
    }

    fn goes_on(&mut self, heartbeat: u64, recorder: Option<ProcessKey>) -> bool {
        let now = Instant::now();
        if now - self.last_check < STALL_TIMEOUT / 10 {
            return true;
        }
        self.last_check = now;
        // One round of the recorder can take seconds, when a table of many millions of blocks has
        // to grow. The recorder's CPU time shows that it is working even then.
        let cpu_ticks = recorder.and_then(ProcessKey::cpu_ticks).unwrap_or(0);
        if self
            .progress
            .replace((heartbeat, cpu_ticks))
            .is_some_and(|before| before != (heartbeat, cpu_ticks))
        {
            self.progressed = now;
        }
        now - self.progressed < STALL_TIMEOUT && now - self.began < MAX_WAIT
    }
}

#[cfg(test)]
impl EventWriter<'static> {
    pub fn for_test(recording: &'static Recording) -> Self {
        let (stamps, lane) = (Box::leak(bytemuck::zeroed_box()), Box::leak(Box::default()));
        Self { recording, stamps, lane, has_own_slot: true }
    }
}
