//! `memanalyze seal TRACE`.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use memshim_recorder::SealError;

/// A process that has just been killed takes a moment to go.
const PATIENCE: Duration = Duration::from_secs(2);

pub fn seal(path: &Path) -> anyhow::Result<()> {
    let began = Instant::now();
    let sealed = super::waiting("sealing", || {
        loop {
            match memshim_recorder::seal(path) {
                Err(SealError::Running) if began.elapsed() < PATIENCE => {
                    std::thread::sleep(PATIENCE / 40)
                }
                done => break done,
            }
        }
    });
    let now = if sealed.map_err(|error| anyhow!("{path:?} {error}"))? {
        "is sealed"
    } else {
        "was complete already"
    };
    super::print(&format!("{path:?} {now}, and can be copied alone\n"))
}
