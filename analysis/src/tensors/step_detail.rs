//! One step in detail: its calls in order, and the tensors that are alive during them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use memshim_trace::context::ContextId;
use memshim_trace::pool::PoolKind;

use super::alive::{self, OutOfRange, Storage};
use super::lives::{self, TensorLife};
use super::replay::{Callee, Clock, OpenCalls, Replay, ReplayEvent};
use super::{Role, SelectedProgram};
use crate::accuracy::signed;
use crate::sites::{Phase, Place};

/// If there is no step to show, this many entries on either side of the peak are shown instead.
const ENTRIES_AROUND_PEAK: u64 = 200_000;
const MAX_LIFETIMES: usize = 30;

pub struct Call {
    /// The call's index in the whole run, counted from 1.
    pub index: u64,
    pub place: Arc<Place>,
    pub mark: Option<String>,
    /// The change in the pool over the call. `peak_bytes` is the most that the pool held during the
    /// call, and `after_bytes` is what it held afterwards.
    pub net_bytes: i64,
    pub peak_bytes: u64,
    pub after_bytes: u64,
}

pub struct Lifetime {
    pub storage: Storage,
    /// The indices of the operators during which the tensor lived, clipped to those that are shown.
    pub operators: Range<u64>,
    pub is_at_peak: bool,
}

/// An operator's index, and bytes in the order of [`Role::ALL`].
pub type Level = (u64, [u64; Role::ALL.len()]);

pub struct StepDetail {
    pub number: Option<u64>,
    pub kind: PoolKind,
    pub calls: Vec<Call>,
    /// Each `record_function` scope, with the index of the last operator before it.
    pub marks: Vec<(u64, String)>,
    /// For each operator, the bytes of each role at the pool's highest level before the next
    /// operator.
    pub levels: Vec<Level>,
    /// The largest tensors, in order of birth.
    pub lifetimes: Vec<Lifetime>,
}

/// The calls of step `number`.
pub fn calls(selected: &SelectedProgram<'_>, number: u64) -> Result<Vec<Call>, OutOfRange> {
    let steps = selected.sites.program.steps().map_or(0, |(_, steps)| steps);
    // The step in which a job was killed never ended.
    let begun =
        steps.max(1) + u64::from(steps > 0 && selected.sites.program.script_end_ns.is_none());
    (1..=begun).contains(&number).then_some(()).ok_or(OutOfRange::Beyond(steps))?;
    Ok(follow(selected, span_of(selected, number, false).ok_or(OutOfRange::Thinned)?).calls)
}

/// The span of step `number`, which begins at the end of the step before. For a chart, the span
/// goes on up to the next operator, so that it includes a `zero_grad`, and step 1 leaves out the
/// set-up.
fn span_of(selected: &SelectedProgram<'_>, number: u64, for_chart: bool) -> Option<Range<Clock>> {
    let mut replay = Replay::towards_step(&selected.sites, number);
    let mut start = if number > 1 {
        Some(replay.until(|replay, _| replay.clock.steps + 1 == number)?)
    } else {
        None
    };
    let mut before = replay.clock;
    replay.until(|replay, event| {
        let operator = match event {
            ReplayEvent::Call(Callee::Operator | Callee::Node, context) => {
                Some(selected.sites.work(*context))
            }
            _ => None,
        };
        if for_chart
            && operator.is_some_and(|work| matches!(work.phase, Some(Phase::Data | Phase::Forward)))
        {
            start.get_or_insert(before);
        }
        let is_over = replay.clock.steps >= number && (operator.is_some() || !for_chart);
        if !is_over {
            before = replay.clock;
        }
        is_over || matches!(event, ReplayEvent::ScriptEnds)
    });
    let is_whole = before.steps >= number || !replay.is_at_gap();
    is_whole.then(|| start.unwrap_or_default()..before)
}

fn follow(selected: &SelectedProgram<'_>, span: Range<Clock>) -> StepDetail {
    let (sites, kind) = (&selected.sites, selected.kind());
    let (mut calls, mut marks, mut places) = (Vec::<Call>::new(), Vec::new(), HashMap::new());
    let mut open = OpenCalls::<(usize, u64)>::new();
    Replay::towards(sites, |keyframe| keyframe.position <= span.start.position).until(
        |replay, event| {
            let (clock, level) = (replay.clock, replay.bytes_of(kind));
            match *event {
                _ if !(span.start.position + 1..=span.end.position).contains(&clock.position) => {}
                ReplayEvent::Call(Callee::Operator | Callee::Node, context) => {
                    open.begin(context, (calls.len(), level));
                    calls.push(Call {
                        index: clock.operators,
                        place: places
                            .entry(context)
                            .or_insert_with(|| Arc::new(sites.place(context)))
                            .clone(),
                        mark: replay.mark().and_then(|mark| sites.name_of(mark)),
                        net_bytes: 0,
                        peak_bytes: level,
                        after_bytes: level,
                    });
                }
                ReplayEvent::Call(Callee::Mark, mark) => {
                    marks.extend(sites.name_of(mark).map(|name| (clock.operators, name)))
                }
                ReplayEvent::Return(_, context) => _ = open.end(context),
                ReplayEvent::Freed(tensor, _)
                    if open.0.is_empty() && replay.is_argument(&tensor) =>
                {
                    if let Some(call) =
                        calls.last_mut().filter(|_| tensor.descriptor.pool.kind == kind)
                    {
                        call.after_bytes = call.after_bytes.saturating_sub(tensor.descriptor.size);
                    }
                }
                ReplayEvent::Made(_) | ReplayEvent::Freed(..) => {
                    for (_, (index, before)) in &open.0 {
                        let call = &mut calls[*index];
                        (call.peak_bytes, call.after_bytes) = (call.peak_bytes.max(level), level);
                        call.net_bytes = signed(level) - signed(*before);
                    }
                }
                _ => {}
            }
            clock.position >= span.end.position
        },
    );
    StepDetail { number: None, kind, calls, marks, levels: Vec::new(), lifetimes: Vec::new() }
}

impl StepDetail {
    /// Step `number`, or else the one with the peak. `None` if it has no operator.
    pub fn of(selected: &SelectedProgram<'_>, number: Option<u64>) -> Option<Self> {
        let sites = &selected.sites;
        let peak = alive::peak_of(sites, *selected.pools().first()?)?;
        let chosen = number.or(alive::step_at(sites, peak));
        let span = chosen.and_then(|number| span_of(selected, number, true));
        let span = span.filter(|span| number.is_some() || span.start.position < peak.position);
        // A step that was asked for is not replaced by another.
        (span.is_some() || number.is_none()).then_some(())?;
        let number = chosen.filter(|_| span.is_some());
        let span = span.unwrap_or_else(|| {
            let mut replay = Replay::towards_position(sites, peak.position);
            let section = sites
                .program
                .tensor_log
                .sections()
                .rfind(|section| section.keyframe.position < peak.position);
            let first = peak
                .position
                .saturating_sub(ENTRIES_AROUND_PEAK)
                .max(section.map_or(0, |section| section.keyframe.position));
            let start =
                (first > 0).then(|| replay.until(|replay, _| replay.clock.position >= first));
            replay.until(|replay, event| {
                replay.clock.position >= peak.position + ENTRIES_AROUND_PEAK
                    || matches!(event, ReplayEvent::ScriptEnds)
            });
            start.flatten().unwrap_or_default()..replay.clock
        });
        let mut lives = lives::during(sites, span.start.position..span.end.position + 1);
        lives.retain(|life| life.tensor.descriptor.pool.kind == selected.kind());
        let (levels, peak) = levels(&lives, &span);
        let lifetimes = lifetimes(selected, &lives, &span, peak);
        Some(Self { number, levels, lifetimes, ..follow(selected, span) })
            .filter(|step| !step.calls.is_empty())
    }
}

/// The level at each operator of `span`, and the position in the log of the highest level.
fn levels(lives: &[TensorLife<'_>], span: &Range<Clock>) -> (Vec<Level>, u64) {
    let changes = lives.iter().flat_map(|life| {
        let death = life.died.filter(|died| died.position <= span.end.position);
        [(life.tensor.born, true, life)].into_iter().chain(death.map(|died| (died, false, life)))
    });
    let mut changes: Vec<_> = changes.collect();
    changes.sort_by_key(|(clock, ..)| clock.position);
    let (mut changes, mut now) = (changes.into_iter().peekable(), [0u64; _]);
    let sum = |bytes: &[u64]| bytes.iter().fold(0u64, |sum, bytes| sum.saturating_add(*bytes));
    let mut peak = (0, span.start.position);
    let level_of = |operator: u64| {
        let mut highest = now;
        while let Some((clock, is_birth, life)) =
            changes.next_if(|(clock, ..)| clock.operators <= operator)
        {
            let (bytes, size) = (&mut now[Role::index(life.role)], life.tensor.descriptor.size);
            *bytes = if is_birth { bytes.saturating_add(size) } else { bytes.saturating_sub(size) };
            if sum(&now) > sum(&highest) || clock.position <= span.start.position {
                highest = now;
            }
            if sum(&now) > peak.0 {
                peak = (sum(&now), clock.position.max(span.start.position));
            }
        }
        (operator, highest)
    };
    let mut levels: Vec<_> = (span.start.operators..=span.end.operators).map(level_of).collect();
    levels.push((span.end.operators + 1, now));
    (levels, peak.1)
}

fn lifetimes(
    selected: &SelectedProgram<'_>,
    lives: &[TensorLife<'_>],
    span: &Range<Clock>,
    peak: u64,
) -> Vec<Lifetime> {
    let is_fixed = |life: &&TensorLife<'_>| {
        matches!(life.role, Some(Role::Parameter | Role::Buffer | Role::OptimizerState))
    };
    let mut largest: Vec<_> = lives.iter().filter(|life| !is_fixed(life)).collect();
    let is_at_peak = |life: &TensorLife<'_>| {
        life.tensor.born.position <= peak && life.died.is_none_or(|died| died.position > peak)
    };
    let operators = |life: &TensorLife<'_>| {
        let end = life.died.map_or(u64::MAX, |died| died.operators).min(span.end.operators);
        life.tensor.born.operators.max(span.start.operators)..end + 1
    };
    // A tensor that lives within one operator matters only if it is alive at the peak.
    largest.retain(|life| {
        is_at_peak(life) || life.freed_by == ContextId::ROOT || operators(life).count() > 1
    });
    let most = largest.iter().map(|life| life.tensor.descriptor.size).max().unwrap_or(0);
    largest.retain(|life| life.tensor.descriptor.size >= most / 100);
    largest.sort_by_key(|life| {
        std::cmp::Reverse((life.tensor.descriptor.size, operators(life).count()))
    });
    largest.truncate(MAX_LIFETIMES);
    largest.sort_by_key(|life| life.tensor.number);
    let mut places = HashMap::new();
    let lifetime = |life: &TensorLife<'_>| Lifetime {
        storage: Storage::of(&selected.sites, life, &mut places),
        operators: operators(life),
        is_at_peak: is_at_peak(life),
    };
    largest.into_iter().map(lifetime).collect()
}
