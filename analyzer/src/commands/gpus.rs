//! `memanalyze gpus TRACE`.

use std::path::Path;

use crate::cli::Table;
use crate::findings::gpus;
use crate::render::{self, svg::Charts};

pub fn gpus(path: &Path, table: &Table) -> anyhow::Result<()> {
    let trace = super::open(path, table.pid)?;
    let mut gpus = gpus::of(&trace, table.pid);
    gpus.truncate(table.top.unwrap_or(usize::MAX));
    gpus.sort_by_key(|gpu| (gpu.index, gpu.device, gpu.pid));
    let warnings = crate::findings::Warnings::of(&trace);
    super::print(&match table.json {
        true => render::json::gpus(&gpus, &warnings),
        false => render::text::gpus(&gpus, &warnings, super::wants_colour()),
    })?;
    let mut charts = Charts::new(Vec::new(), &warnings, table.svg.is_some());
    charts.gpus(&gpus)?;
    table.svg.as_ref().map_or(Ok(()), |folder| super::write_files(folder, &charts.files))
}
