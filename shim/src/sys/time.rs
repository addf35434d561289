//! Sleeps and waits. These functions call the kernel directly, so they are not cancellation points.

use std::time::{Duration, Instant};

pub fn sleep(length: Duration) {
    let (tv_sec, tv_nsec) = (length.as_secs() as i64, length.subsec_nanos().into());
    _ = rustix::thread::nanosleep(&rustix::thread::Timespec { tv_sec, tv_nsec });
}

/// Polls until `is_done`, or until `timeout` has passed.
pub fn wait_until(timeout: Duration, mut is_done: impl FnMut() -> bool) {
    if is_done() {
        return;
    }
    let began = Instant::now();
    while began.elapsed() < timeout {
        sleep(Duration::from_micros(100));
        if is_done() {
            return;
        }
    }
}
