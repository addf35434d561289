//! The wording for holders, for the causes that look like leaks, and for what to change.

use memshim_trace::pool::PoolKind;

use super::units::{count, counted, duration, seconds, size};
use super::words;
use crate::findings::Summary;
use crate::findings::resident::copies::{Copies, Source};
use crate::findings::resident::fragmentation::Fragmentation;
use crate::findings::resident::kill::{Evidence, Kill};
use crate::findings::resident::limits::{Limit, Outlook, Room};
use crate::findings::{Cycle, Holder, HolderKind, Leak, Recurring};

pub fn kind(holder: &Holder) -> &str {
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

pub fn leak_advice(leak: &Leak) -> &'static str {
    let keeps_tensors = leak.tensors > 2 && leak.tensors_per_second > 0.0;
    match (leak.holder.as_ref().map(|holder| &holder.kind), leak.pool.kind) {
        (Some(HolderKind::Graph), _) => {
            "Keep .detach() or .item() of it, or run under torch.no_grad()."
        }
        (Some(HolderKind::View), _) => {
            "Keep a .clone() of the view: a view keeps its whole storage."
        }
        (Some(HolderKind::Hook), _) => "Register the hook once, or call .remove() on its handle.",
        (Some(HolderKind::Cache), _) => "Give the cache a maxsize, or clear it.",
        (Some(HolderKind::Traceback), _) => {
            "Keep str(error), not the error: its traceback has every local of every frame."
        }
        (Some(HolderKind::Cycle), _) => CYCLE_ADVICE,
        (_, PoolKind::MappedTensors) => {
            "These lie in shared memory or a mapped file, as a DataLoader worker's batches do, and each \
             takes a descriptor too. Keep fewer, or a .clone() of the part that you need."
        }
        (Some(HolderKind::Plain(_)), _) if keeps_tensors => {
            "Keep fewer of them, or keep numbers (.item()) in place of tensors."
        }
        (Some(HolderKind::Plain(_)), _) => "Give it a bound, or empty it now and then.",
        (None, PoolKind::Heap) if leak.place.operator.is_some() && !keeps_tensors => {
            "An operator's own library keeps this. If it is a cache by shape, pad the inputs to a few \
             shapes; for oneDNN's two, set ONEDNN_PRIMITIVE_CACHE_CAPACITY=16 and LRU_CACHE_CAPACITY=16."
        }
        (None, PoolKind::Heap) if !keeps_tensors => {
            "If C code allocates it, look for the missing free. MEMSHIM_NATIVE=1 names the function."
        }
        (None, _) => "Look for what keeps the result of this line from one step to the next.",
    }
}

pub fn limit_name(limit: Limit) -> &'static str {
    match limit {
        Limit::Cgroup => "cgroup",
        Limit::Ram => "ram",
        Limit::Gpu => "gpu",
    }
}

fn limit(room: &Room) -> String {
    let owner = match room.limit {
        Limit::Cgroup => "cgroup",
        Limit::Ram => "machine",
        Limit::Gpu => "GPU",
    };
    format!("the {owner}'s {}", size(room.limit_bytes))
}

pub fn outlook(outlook: &Outlook) -> String {
    // It is a projection, so two digits are enough.
    let rounded = |step: u64| 10u64.pow(step.max(1).ilog10().saturating_sub(1));
    let step = outlook
        .step
        .map(|step| format!(", near step {}", count(step / rounded(step) * rounded(step))));
    format!(
        "at this rate it fills {} in ~{}{}",
        limit(&outlook.room),
        duration(outlook.seconds),
        step.unwrap_or_default()
    )
}

/// "+512 KiB a step".
fn rate(per_step: Option<f64>, per_second: f64) -> String {
    let (bytes, unit) = per_step.map_or((per_second, "second"), |bytes| (bytes, "step"));
    format!("+{} a {unit}", size(bytes.round() as u64))
}

pub const CYCLE_ADVICE: &str = "Break the cycle: do not store a bound method, a closure or an exception on the object that it refers to, or use weakref.";

pub fn cycle(cycle: &Cycle) -> String {
    format!(
        "what {} makes is freed only by Python's collector. It piles up at {}, to {} ({})",
        words::subject(&cycle.place, 50),
        rate(cycle.bytes_per_step, cycle.bytes_per_second),
        size(cycle.most.bytes),
        counted(cycle.collections as u64, "collection")
    )
}

pub const FRAGMENTATION_ADVICE: &str = "Set MALLOC_MMAP_THRESHOLD_=65536, so that large blocks go back to the kernel when they are \
     freed. Or write the small results into one tensor that is made before the loop.";

pub fn fragmentation(found: &Fragmentation) -> String {
    format!(
        "the heap's holes grew by {} ({}), while what is in it grew by {}. Resident memory grows with them",
        size(found.bytes),
        rate(found.bytes_per_step, found.bytes_per_second),
        size(found.used_bytes)
    )
}

pub fn copies_advice(source: Option<&Source>) -> &'static str {
    match source {
        Some(Source::Imports) => {
            "Call gc.freeze() before the workers start: a collection in a worker writes to every object."
        }
        _ => {
            "Keep that data in a NumPy array, a tensor or an Arrow table, and do not write to it. Merely \
             reading a Python object writes its count of references, which copies its page."
        }
    }
}

/// `workers` have one parent.
pub fn copies(workers: &[Copies]) -> String {
    let [least, most] = [Iterator::min, Iterator::max]
        .map(|pick| size(pick(workers.iter().map(bytes_of)).unwrap_or(0)));
    let amount = if least == most { most } else { format!("{least} to {most}") };
    format!(
        "{} of pid {} {} ~{amount} of its memory, with no allocation",
        counted(workers.len() as u64, "forked worker"),
        workers.first().map_or(0, |worker| worker.parent),
        if workers.len() == 1 { "copied" } else { "each copied" }
    )
}

fn bytes_of(worker: &Copies) -> u64 {
    worker.bytes
}

pub fn recurring(found: &Recurring) -> String {
    let period = if found.counts_steps {
        counted(found.period.round() as u64, "step")
    } else {
        duration(found.period)
    };
    format!(
        "{} grows at {} to {}, and is released every {period} ({}). That is no leak, but is it meant?",
        words::subject(&found.place, 50),
        rate(found.counts_steps.then_some(found.slope), found.slope),
        size(found.bytes),
        counted(found.times as u64, "time")
    )
}

pub fn kill(kill: &Kill) -> String {
    let signal = kill.signal.map_or("a signal".into(), words::signal);
    let not_known = "Whether for want of memory is not known";
    let how = match kill.evidence {
        Evidence::OtherSignal => format!("by {signal}"),
        Evidence::CgroupCount => {
            "by the kernel, for want of memory: the cgroup's count of such kills rose".into()
        }
        Evidence::MachineCount => {
            "most likely by the kernel, for want of memory: the machine's count of such kills rose"
                .into()
        }
        Evidence::CountsDisagree => format!(
            "by {signal}. {not_known}: the machine's count of such kills rose, but not that of the \
             cgroup in which the process was last seen"
        ),
        Evidence::CountsStill if kill.was_full() => format!(
            "by {signal}. The kernel's count of kills for memory did not rise, but memory was nearly \
             full, so a scheduler or a daemon may have killed it for that"
        ),
        Evidence::CountsStill => format!(
            "by {signal}, and not by the kernel for want of memory: its count of such kills did not rise"
        ),
        Evidence::NoCount => format!(
            "by {signal}. {not_known}: the kernel's count could not be read afterwards{}",
            if kill.was_full() { ". It is likely, since memory was nearly full" } else { "" }
        ),
    };
    format!("pid {} was killed at {}, {how}", kill.pid, duration(seconds(kill.at_ns)))
}

pub fn last_sample(kill: &Kill) -> Option<String> {
    let own = kill.last_sample.map(|sample| {
        format!("{} resident at {}", size(sample.rss_bytes), duration(seconds(sample.at_ns)))
    });
    let room =
        kill.room.map(|room| format!("{} of {} was free", size(room.free_bytes), limit(&room)));
    own.into_iter().chain(room).reduce(|own, room| format!("{own}; {room}"))
}

pub const KILL_ADVICE: &str =
    "Stop the growth that is named here, use fewer workers, or ask for more memory.";

/// The worst that was found, in a few words.
pub fn headline(summary: &Summary) -> String {
    let line = |place| super::words::subject(place, 40);
    let killed = summary.kill.as_ref().filter(|kill| kill.is_likely_for_memory());
    let findings = [
        summary
            .out_of_memory
            .first()
            .map(|error| format!("Out of GPU memory at {}", line(&error.place))),
        killed.map(|_| "Killed for lack of memory".into()),
        summary
            .leaks
            .first()
            .map(|leak| format!("Leak at {}, {}", line(&leak.place), super::words::rate(leak))),
        summary.cycles.first().map(|cycle| format!("Reference cycle at {}", line(&cycle.place))),
        summary.copies.first().map(|_| "Workers copy their parent's memory".into()),
        summary.fragmentation.first().map(|_| "The heap is fragmented".into()),
    ];
    findings.into_iter().flatten().next().unwrap_or_else(|| {
        super::words::no_leak(summary.main_process(), &summary.warnings).0.into()
    })
}
