//! The wording for growth, and for what holds it.

use memshim_trace::pool::Pool;

use super::figures::about;
use super::units::{counted, size};
use crate::growth::{Holder, HolderKind, Leak};
use crate::limits::{Limit, Room};

/// A leak's rate: the bytes as text, the number of tensors, and the unit ("step" or "second").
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

pub fn holder_kind(holder: &Holder) -> &str {
    match &holder.kind {
        HolderKind::Graph => "autograd graph",
        HolderKind::View => "view",
        HolderKind::Hook => "hook",
        HolderKind::Cache => "cache",
        HolderKind::Traceback => "traceback",
        HolderKind::Cycle => "cycle",
        HolderKind::Plain(class) => class,
    }
}

/// "the autograd graph of error_sum, in main()".
pub fn holder(holder: &Holder) -> String {
    let path = &holder.path;
    let text = match &holder.kind {
        HolderKind::Graph => format!("the autograd graph of {path}"),
        HolderKind::View => format!("a small view of each storage, at {path}"),
        HolderKind::Hook => format!("a hook: {path}"),
        HolderKind::Cache => format!("a cache: {path}"),
        HolderKind::Traceback => format!("a traceback: {path}"),
        HolderKind::Cycle => format!("a cycle through {path}, which waits for gc"),
        HolderKind::Plain(class) => format!("{path} ({class})"),
    };
    holder.function.as_ref().map_or(text.clone(), |function| format!("{text}, in {function}()"))
}

/// "the cgroup's 8.00 GiB".
pub fn limit(room: &Room) -> String {
    let owner = match room.limit {
        Limit::Cgroup => "cgroup",
        Limit::Ram => "machine",
        Limit::Gpu => "GPU",
    };
    format!("the {owner}'s {}", size(room.limit_bytes))
}

/// "+512 KiB a step".
pub fn gain(per_step: Option<f64>, per_second: f64) -> String {
    let (bytes, unit) = per_step.map_or((per_second, "second"), |bytes| (bytes, "step"));
    format!("+{} a {unit}", size(bytes.round() as u64))
}

pub const CYCLE_ADVICE: &str = "Break the cycle: do not store a bound method, a closure or an exception on the object that it refers to, or use weakref.";
