//! The post-mortem, and the requests that were refused at first.

use super::page::{BAD, DOUBTFUL, FAINT, PLACE, PLAIN, Page, STRONG};
use super::tables;
use crate::findings::{OutOfMemory, Outcome, Summary};
use crate::render::units::{count, counted, duration, seconds, size};
use crate::render::{gpu_words, words};

pub fn post_mortems(page: &mut Page, summary: &Summary, rows: usize) {
    let Some((first, others)) = summary.out_of_memory.split_first() else { return };
    in_full(page, first, summary, rows);
    for error in others.iter().take(rows) {
        page.gap();
        let cause = gpu_words::cause(error).0;
        page.paragraph(
            BAD,
            "OUT OF MEMORY",
            &format!("pid {}: {}. Cause: {cause}", error.pid, gpu_words::request(error)),
        );
    }
}

fn in_full(page: &mut Page, error: &OutOfMemory, summary: &Summary, rows: usize) {
    let (cause, evidence) = gpu_words::cause(error);
    page.gap();
    page.paragraph(BAD, "OUT OF MEMORY", &format!("{}. Cause: {cause}", gpu_words::request(error)));
    page.gap();
    page.paragraph(
        FAINT,
        "  asked at",
        &words::whereabouts(&error.place, (summary.processes.len() > 1).then_some(error.pid)),
    );
    if let Some(source) = error.place.site.as_ref().and_then(|site| site.source.as_ref()) {
        page.line(&[(PLACE, &format!("              {source}"))]);
    }

    let mut when = format!("at {}", duration(seconds(error.split.at_ns)));
    when.extend(error.step.map(|step| format!(", in step {}", count(step))));
    when += match error.outcome {
        Outcome::Fatal => "; the job then failed",
        Outcome::Caught => "; the job caught it and went on",
        Outcome::Open => "",
    };
    when.extend(
        (error.count > 1).then(|| format!(". It is the last of {}", counted(error.count, "error"))),
    );
    page.paragraph(FAINT, "  when    ", &when);

    let split = &error.split;
    let mut gpu = vec![format!("{} of tensors", size(split.tensors))];
    gpu.extend(error.reserved_free_bytes.zip(error.largest_gap_bytes).map(|(free, gap)| {
        format!("{} reserved but free (largest gap {})", size(free), size(gap))
    }));
    gpu.extend(
        (split.other_libraries > 0)
            .then(|| format!("{} of other libraries", size(split.other_libraries))),
    );
    gpu.extend(
        split.used.zip(split.free).map(|(used, free)| {
            format!("{} of {} free", size(free), size(used.saturating_add(free)))
        }),
    );
    if let Some(bytes) = error.segment_bytes {
        page.paragraph(FAINT, "  needed  ", &format!("a new segment of {}", size(bytes)));
    }
    gpu.extend(
        (split.private_pools > 0)
            .then(|| format!("{} free in private pools", size(split.private_pools))),
    );
    page.paragraph(FAINT, "  the GPU ", &gpu.join(", "));
    page.paragraph(FAINT, "  why     ", &evidence);
    page.paragraph(FAINT, "  try     ", gpu_words::advice(error));

    if error.alive.rows.is_empty() {
        return;
    }
    let title = format!("{}: {}", error.pool, size(error.alive.total.bytes));
    page.gap();
    page.paragraph(STRONG, "ALIVE AT THE ERROR", &title);
    tables::contents(
        page,
        (error.pool, summary.warnings.lost_events > 0, false),
        &error.alive,
        summary,
        rows,
    );
}

pub fn retries(page: &mut Page, summary: &Summary, rows: usize) {
    if summary.retries.is_empty() {
        return;
    }
    page.gap();
    page.paragraph(
        DOUBTFUL,
        "RETRIES",
        "The GPU refused these requests, and the job got by without an error: cached memory was \
         given back, or an operator took a smaller workspace. That is slow, and the GPU is nearly full.",
    );
    for retries in summary.retries.iter().take(rows) {
        let what = format!(
            "{:>9}x up to {} on cuda:{}  ",
            count(retries.count),
            size(retries.largest_bytes),
            retries.device
        );
        let line = format!("{}  ", words::fit_end(&words::line(&retries.place), 30));
        page.line(&[(PLAIN, &what), (PLACE, &line), (PLAIN, &words::code(&retries.place))]);
    }
}
