//! `memanalyze seal TRACE`.

use std::path::Path;

use anyhow::anyhow;

pub fn seal(path: &Path) -> anyhow::Result<()> {
    let sealed = memshim_recorder::seal(path).map_err(|error| anyhow!("{path:?} {error}"))?;
    let now = if sealed { "is sealed" } else { "was complete already" };
    super::print(&format!("{path:?} {now}, and can be copied alone\n"))
}
