//! The books of each GPU.

use super::page::{DOUBTFUL, FAINT, PLAIN, Page, STRONG};
use crate::findings::Warnings;
use crate::findings::gpus::{GpuBooks, Split};
use crate::render::gpu_words::{self, PARTS};
use crate::render::units::{duration, seconds, size};
use crate::render::words::{self, about};

pub fn gpus(gpus: &[GpuBooks], warnings: &Warnings, colour: bool) -> String {
    let mut page = Page::new(colour);
    if gpus.is_empty() {
        page.line(&[(PLAIN, "No GPU memory was recorded. `memanalyze doctor` says what can be.")]);
    }
    for (index, gpu) in gpus.iter().enumerate() {
        if index > 0 {
            page.gap();
        }
        page.line(&[(STRONG, &gpu_words::name(gpu))]);
        let peak = format!("peak, {}", duration(seconds(gpu.peak.at_ns)));
        page.line(&[(FAINT, &format!("{peak:>36}{:>12}", "at the end"))]);
        let mut row = |name: &str,
                       figure: fn(&Split) -> Option<u64>,
                       is_sampled: bool,
                       meaning: &str| {
            let [peak, end] = [&gpu.peak, &gpu.end].map(|split| match figure(split) {
                Some(bytes) => format!(
                    "{}{}",
                    about(gpu.estimated || is_sampled && split.is_adjusted),
                    size(bytes)
                ),
                None => "unknown".into(),
            });
            page.line(&[(PLAIN, &format!("  {name:<19}{peak:>15}{end:>12}   ")), (FAINT, meaning)]);
        };
        row("used", |split| split.used, true, "what nvidia-smi shows");
        for part in PARTS.iter().filter(|part| part.is_shown(gpu)) {
            row(&format!("  {}", part.name), part.bytes, part.is_sampled, part.meaning);
        }
        row("free", |split| split.free, true, "");
    }

    let splits = || gpus.iter().flat_map(|gpu| [&gpu.peak, &gpu.end]);
    let notes = [
        splits().any(|split| split.used.is_none()).then_some(
            "NVML gave no usable answer: it is missing, or it made no sense, or the job's \
             reserved memory never stood still for a tenth of a second.",
        ),
        splits().any(|split| split.used.is_some() && split.other_processes.is_none()).then_some(
            "NVML did not tell this process from the others. In a container, its pids are the host's.",
        ),
        splits().any(|split| split.is_adjusted).then_some(
            "That moment was too short for NVML. Figures marked ~ come from the nearest reading.",
        ),
    ];
    for note in notes.into_iter().flatten().map(String::from).chain(words::warnings(warnings)) {
        page.gap();
        page.paragraph(DOUBTFUL, "NOTE", &note);
    }
    page.finish()
}
