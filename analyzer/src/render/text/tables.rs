//! The tables of processes, pools and sites.

use memshim_trace::pool::{Amount, Pool, PoolKind};
use unicode_width::UnicodeWidthStr;

use super::page::{BAD, COLUMNS, FAINT, PLACE, PLAIN, Page, STRONG, pad};
use crate::findings::{Contents, Process, Summary};
use crate::render::units::{count, counted, size};
use crate::render::words::{self, about};

pub fn processes(page: &mut Page, summary: &Summary, rows: usize) {
    let mut shown: Vec<_> =
        summary.processes.iter().filter(|process| !process.is_minor()).collect();
    if shown.len() < 2 {
        return;
    }
    shown.sort_by_key(|process| std::cmp::Reverse(process.largest_peak_bytes()));
    shown.truncate(rows);
    page.gap();
    let heading = format!(
        "{:<11}{:>8}{:>12}  {:<15}{:<13}command",
        "PROCESSES", "parent", "peak", "in", "ended"
    );
    page.line(&[(STRONG, &heading)]);
    for process in &shown {
        let (peak, pool) = process
            .largest_pool()
            .map(|pool| {
                (
                    format!("{}{}", about(pool.estimated), size(pool.peak_bytes)),
                    pool.pool.to_string(),
                )
            })
            .unwrap_or_default();
        let parent = process.parent.map(|pid| pid.to_string()).unwrap_or_default();
        let ending = words::ending(process.ending, summary.warnings.state);
        let figures = format!("  {:<9}{parent:>8}{peak:>12}  {pool:<15}{ending:<13}", process.pid);
        page.line(&[(PLAIN, &figures), (PLAIN, &words::command(&process.command))]);
    }
    let others = summary.processes.len() - shown.len();
    if others > 0 {
        page.line(&[(
            FAINT,
            &format!("  and {} (--json lists all)", counted(others as u64, "smaller process")),
        )]);
    }
}

pub fn pools(page: &mut Page, process: &Process, name_process: bool) {
    let title =
        if name_process { format!("MEMORY of pid {}", process.pid) } else { "MEMORY".into() };
    page.gap();
    page.line(&[(
        STRONG,
        &format!(
            "{title:<30}{:>12}{:>12}{:>16}{:>16}",
            "peak", "at the end", "blocks at end", "allocations"
        ),
    )]);
    for pool in &process.pools {
        let name = match pool.pool.kind {
            _ if pool.inside.is_some() => format!("  of which {}", pool.pool),
            PoolKind::Mmap => "mmap (may be untouched)".into(),
            _ => pool.pool.to_string(),
        };
        let [live_blocks, allocations] = [pool.live.total.blocks, pool.allocated.blocks]
            .map(|blocks| words::blocks(pool.is_sampled, blocks).map(count));
        let figures = [
            Some(size(pool.peak_bytes)),
            Some(size(pool.live.total.bytes)),
            live_blocks,
            allocations,
        ];
        let [peak, live, blocks, allocations] = figures.map(|figure| {
            figure.map(|figure| format!("{}{figure}", about(pool.estimated))).unwrap_or_default()
        });
        let error = pool.is_sampled.then(|| format!(" {}", words::error(pool.peak.total)));
        let name = name + &error.unwrap_or_default();
        page.line(&[(
            PLAIN,
            &format!("  {name:<28}{peak:>12}{live:>12}{blocks:>16}{allocations:>16}"),
        )]);
    }
    if let Some(bytes) = process.peak_rss_bytes {
        page.line(&[(PLAIN, &format!("  {:<28}{:>12}", "resident, all told", size(bytes)))]);
    }
}

pub fn contents(
    page: &mut Page,
    (pool, estimated, is_sampled): (Pool, bool, bool),
    contents: &Contents,
    summary: &Summary,
    rows: usize,
) {
    if contents.total == Amount::ZERO {
        return;
    }
    let (shown, others, others_amount) = contents.split(rows);
    let lines: Vec<_> =
        shown.iter().map(|row| words::fit_end(&words::line(&row.place), 30)).collect();
    let width = lines.iter().map(|line| line.width()).max().unwrap_or(0).max(5) + 2;
    let figures = |site: &str, amount: Amount| {
        format!(
            "{site:>6}{:>11}{:>11}  ",
            format!("{}{}", about(estimated), size(amount.bytes)),
            if is_sampled { words::error(amount) } else { count(amount.blocks) }
        )
    };
    let noun = if is_sampled { "error".into() } else { format!("{}s", words::block(pool.kind)) };
    page.line(&[(FAINT, &format!("{:>6}{:>11}{noun:>11}  where", "site", "size"))]);
    for (row, line) in shown.iter().zip(&lines) {
        let figures = figures(&row.place.number.to_string(), row.amount);
        let mark = if summary.leaks_at(&row.place) { "  LEAK" } else { "" };
        let code = words::fit(
            &words::code(&row.place),
            COLUMNS.saturating_sub(figures.width() + width + mark.len()),
        );
        page.line(&[(PLAIN, &figures), (PLACE, &pad(line, width)), (PLAIN, &code), (BAD, mark)]);
    }
    if others > 0 {
        let text = format!("{} (--top shows more)", counted(others as u64, "smaller site"));
        page.line(&[(PLAIN, &figures("", others_amount)), (FAINT, &text)]);
    }
    if contents.imports != Amount::ZERO {
        page.line(&[
            (PLAIN, &figures("", contents.imports)),
            (FAINT, "imports (--imports lists them)"),
        ]);
    }
}
