//! The wording that all outputs share, and the one way that a trace's text reaches a screen.

use memshim_trace::model::State;
use memshim_trace::pool::{Amount, Pool, PoolKind};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

pub use super::notes::{caveat, warnings};
use super::units::{count, counted, duration, seconds, size};
use crate::findings::flame::Part;
use crate::findings::resident::tree::Total;
use crate::findings::{
    Ending, Frame, Judged, Leak, Place, PoolSummary, Process, Summary, Warnings, sampling_error,
};

/// Spells out what a terminal would obey, what would reorder a line and what XML forbids.
pub fn clean(text: &str) -> String {
    let is_unsafe = |c: char| {
        c.is_control()
            || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
    };
    text.chars()
        .map(|c| if is_unsafe(c) { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

/// Cleaned, and cut at its end to `columns`.
pub fn fit(text: &str, columns: usize) -> String {
    let text = clean(text);
    if text.width() <= columns {
        text
    } else {
        within(text.chars(), columns).chain(['…']).collect()
    }
}

/// Cleaned, and cut at its start to `columns`.
pub fn fit_end(text: &str, columns: usize) -> String {
    let text = clean(text);
    if text.width() <= columns {
        return text;
    }
    let end: Vec<_> = within(text.chars().rev(), columns).chain(['…']).collect();
    end.into_iter().rev().collect()
}

/// As many as leave room for an ellipsis.
fn within(characters: impl Iterator<Item = char>, columns: usize) -> impl Iterator<Item = char> {
    let mut used = 1;
    characters.take_while(move |c| {
        // A selector has no width of its own, but can widen the character before it.
        used += c.width().unwrap_or(0).max(usize::from(*c == '\u{fe0f}'));
        used <= columns
    })
}

fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Without folders, which would push the telling part off the line.
pub fn command(arguments: &[String]) -> String {
    let short = |argument: &'_ String| match argument.starts_with('/') && !argument.ends_with('/') {
        true => base_name(argument).to_owned(),
        false => argument.clone(),
    };
    arguments.iter().map(short).collect::<Vec<_>>().join(" ")
}

/// `train.py:31`, or `libcodec.so+0x1a2b`.
pub fn line(place: &Place) -> String {
    match &place.site {
        Some(site) => frame(base_name(&site.file), site),
        None => "no Python frame".into(),
    }
}

/// `file` is as much of the frame's path as there is room for.
pub fn frame(file: &str, frame: &Frame) -> String {
    match &frame.native {
        Some((_, offset)) if frame.line == 0 => format!("{file}+{offset:#x}"),
        _ => format!("{file}:{}", frame.line),
    }
}

/// A box of a flame graph.
pub fn part(part: &Part) -> String {
    match part {
        Part::Whole(pool) => pool.to_string(),
        Part::Frame(own) => format!("{} {}", frame(base_name(&own.file), own), own.qualified_name),
        Part::Library(name) | Part::Operator(name) => name.clone(),
        Part::Imports => "imports".into(),
        Part::LeftOut => "more frames".into(),
    }
}

/// The line as the subject of a sentence.
pub fn subject(place: &Place, columns: usize) -> String {
    if place.site.is_some() { fit_end(&line(place), columns) } else { "code outside Python".into() }
}

/// "train.py:31 in main, by aten::mul, pid 7".
pub fn whereabouts(place: &Place, pid: Option<u32>) -> String {
    let mut text = fit_end(&line(place), 50);
    text.extend(place.site.as_ref().map(|site| format!(" in {}", site.qualified_name)));
    text.extend(place.operator.as_ref().map(|operator| format!(", by {operator}")));
    let module = place.module.as_ref().filter(|module| !module.is_empty());
    text.extend(module.map(|module| format!(" in module {module}")));
    text.extend(place.phase.map(|phase| format!(" ({})", phase.name())));
    text.extend(place.is_sampled.then_some(", going by a sample of the blocks"));
    text.extend(pid.map(|pid| format!(", pid {pid}")));
    text
}

/// The line's source text, or else the best hint at what it does.
pub fn code(place: &Place) -> String {
    let source = place.site.as_ref().and_then(|site| site.source.clone());
    let function = place.site.as_ref().map(|site| format!("in {}", site.qualified_name));
    source
        .or(function)
        .or(place.operator.as_ref().map(|name| format!("most by {name}")))
        .unwrap_or_default()
}

pub fn ending(ending: Option<Ending>, state: State) -> String {
    match ending {
        Some(Ending::Exited(code)) => format!("exit {code}"),
        Some(Ending::Interrupted) => "interrupted".into(),
        Some(Ending::Killed(Some(number))) => format!("killed by {}", signal(number)),
        Some(Ending::Killed(None)) => "killed".into(),
        None if state == State::Recording => "running".into(),
        Some(Ending::Unknown) | None => "end unknown".into(),
    }
}

/// "SIGTERM", or "signal 40".
pub fn signal(number: u8) -> String {
    let name = signal_hook::low_level::signal_name(number.into());
    name.map_or_else(|| format!("signal {number}"), str::to_owned)
}

/// "1 process, 300 steps, 13.5 s, exit 0   trace complete, no events lost".
pub fn facts(summary: &Summary) -> String {
    let mut facts = vec![counted(summary.processes.len() as u64, "process")];
    facts.extend(summary.steps.map(|(_, steps)| counted(steps, "step")));
    facts.extend([
        duration(seconds(summary.warnings.last_event_ns)),
        ending(summary.ending, summary.warnings.state),
    ]);
    let state = match summary.warnings.state {
        State::Finished(_) => "trace complete",
        State::Recording => "still recording",
        State::Unsealed => "trace not sealed",
        State::Cut { .. } | State::Damaged { .. } => "trace ends early",
    };
    let lost = match summary.warnings.lost_events {
        0 => "no events".into(),
        lost => counted(lost, "event"),
    };
    format!("{}   {state}, {lost} lost", facts.join(", "))
}

/// Marks a figure that is not exact.
pub fn about(estimated: bool) -> &'static str {
    if estimated { "~" } else { "" }
}

/// The same, behind a name.
pub fn if_estimated(estimated: bool) -> &'static str {
    if estimated { " (estimated)" } else { "" }
}

/// The bytes and tensors that a leak gains, and in what.
fn pace(leak: &Leak) -> (String, f64, &'static str) {
    let per_second = (leak.bytes_per_second, leak.tensors_per_second, "second");
    let (bytes, tensors, unit) =
        leak.per_step.map_or(per_second, |rate| (rate.bytes, rate.tensors, "step"));
    (format!("{}{}", about(leak.estimated), size(bytes.round() as u64)), tensors, unit)
}

/// "+390 KiB a step".
pub fn rate(leak: &Leak) -> String {
    let (bytes, _, unit) = pace(leak);
    format!("+{bytes} a {unit}")
}

/// "keeps 1,000 more tensors a step (+390 KiB)".
pub fn keeps(leak: &Leak) -> String {
    let (bytes, tensors, unit) = pace(leak);
    let is_whole = |value: f64| value >= 10.0 || (value - value.round()).abs() < 0.05;
    match tensors {
        ..=0.0 if leak.pool == Pool::PYTHON => {
            format!("keeps {bytes} more of Python objects a {unit}")
        }
        ..=0.0 => format!("keeps {bytes} more of {} a {unit}", leak.pool),
        ..0.95 if is_whole(1.0 / tensors) => {
            format!("keeps a tensor every {:.0} {unit}s (+{bytes} a {unit})", 1.0 / tensors)
        }
        0.95.. if is_whole(tensors) => {
            format!("keeps {} a {unit} (+{bytes})", counted(tensors.round() as u64, "more tensor"))
        }
        _ => format!("keeps {tensors:.2} more tensors a {unit} (+{bytes})"),
    }
}

/// The verdict where there is no suspect: a heading, and its grounds.
pub fn no_leak(process: Option<&Process>, warnings: &Warnings) -> (&'static str, String) {
    let span = match process.map_or(Judged::TooShort, |process| process.judged) {
        Judged::Steps(steps) => format!("steps 2-{}", count(steps)),
        Judged::Seconds(work) => format!("{} of work", duration(work)),
        Judged::TooShort => {
            return (
                "Too short",
                "too few steps, or too little work, to tell a leak from warm-up".into(),
            );
        }
    };
    match warnings.hiding_place() {
        None => ("No leak", format!("no line grows steadily over {span}")),
        Some(_) => (
            "Unknown",
            format!(
                "no line that was seen grows steadily over {span}, but a leak could hide in what was not seen"
            ),
        ),
    }
}

/// "2.50 GiB at 3.1 s, in step 4".
pub fn peak(pool: &PoolSummary) -> String {
    let step = pool.peak_step.map(|step| format!(", in step {}", count(step))).unwrap_or_default();
    format!(
        "{}{} at {}{step}",
        about(pool.estimated),
        size(pool.peak_bytes),
        duration(seconds(pool.peak_ns))
    )
}

/// "~1.20 GiB together at 8.1 s, though their RSS adds up to 2.50 GiB".
pub fn tree_total(peak: Option<Total>) -> String {
    let Some(peak) = peak else {
        return "an unknown amount: they were too brief to be sampled".into();
    };
    let sum = (peak.rss_bytes / 11 > peak.pss_bytes / 10)
        .then(|| format!(", though their RSS adds up to {}", size(peak.rss_bytes)));
    format!(
        "~{} together at {}{}",
        size(peak.pss_bytes),
        duration(seconds(peak.at_ns)),
        sum.unwrap_or_default()
    )
}

/// What one block of a pool is.
pub fn block(kind: PoolKind) -> &'static str {
    match kind {
        PoolKind::Mmap => "mapping",
        kind if kind.holds_tensors() => "tensor",
        _ => "block",
    }
}

/// The blocks of a sampled pool are only samples.
pub fn blocks(is_sampled: bool, blocks: u64) -> Option<u64> {
    (!is_sampled).then_some(blocks)
}

/// "±1.20 MiB".
pub fn error(amount: Amount) -> String {
    format!("±{}", size(sampling_error(amount)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_spelled_out() {
        assert_eq!(clean("a\x1b[2J\n\u{202e}é"), "a\\u{1b}[2J\\n\\u{202e}é");
    }

    #[test]
    fn wide_characters_count_as_two_columns() {
        assert_eq!(
            [fit("訓練.py", 5), fit_end("a/訓練.py", 7), fit("abc", 3)],
            ["訓練…", "…練.py", "abc"]
        );
    }
}
