//! What keeps a line's blocks alive? The job's scans say where each was found.

use std::collections::BTreeMap;

use memshim_trace::context::Link;
use memshim_trace::context::{ContextId, Label};
use memshim_trace::holder::{Found, HolderScan, Holding};
use memshim_trace::model::Program;
use memshim_trace::pool::{Amount, Pool};

use crate::programs::text_of;

/// The path that is named has this share of the bytes that were found.
const MOST: f64 = 0.6;

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    Graph,
    View,
    Hook,
    Cache,
    Traceback,
    Cycle,
    /// The class of the container that grows, or of the object itself.
    Plain(String),
}

#[derive(Clone, Debug)]
pub struct Holder {
    /// As it would be written in Python, with `[*]` for every element.
    pub path: String,
    /// The function whose variable it begins with.
    pub function: Option<String>,
    pub kind: Kind,
    /// The same for all that one container or one graph holds.
    pub cause: ContextId,
}

struct Step {
    id: ContextId,
    link: Link,
    name: String,
    class: String,
}

/// By the latest scan that found enough of what these contexts held in `pool`.
pub fn of(program: &Program, pool: Pool, contexts: &[ContextId]) -> Option<Holder> {
    program.holder_scans.iter().rev().find_map(|scan| in_scan(program, scan, pool, contexts))
}

fn in_scan(
    program: &Program,
    scan: &HolderScan,
    pool: Pool,
    contexts: &[ContextId],
) -> Option<Holder> {
    let rows: Vec<&Found> = scan
        .rows
        .iter()
        .filter(|row| row.pool == pool && contexts.contains(&row.context))
        .collect();
    // By path, with all below it: what was found, and the bytes of that in use.
    let mut sums = BTreeMap::<ContextId, (Amount, u64)>::new();
    for holding in rows.iter().flat_map(|row| &row.paths) {
        for id in program.lineage(holding.path) {
            let (amount, used) = sums.entry(id).or_default();
            (*amount, *used) = (*amount + holding.amount, used.saturating_add(holding.used_bytes));
        }
    }
    let (all, live) =
        (sums.remove(&ContextId::ROOT)?.0, rows.iter().map(|row| row.live).sum::<Amount>());
    // A path comes after its parent, so the last that has most is the longest.
    let (path, (found, used_bytes)) =
        sums.into_iter().rfind(|(_, (found, _))| found.bytes as f64 >= MOST * all.bytes as f64)?;
    // Of the heap, only the blocks that Python points to are found, and not those behind them.
    let share = if pool.kind.holds_tensors() { 2 } else { 10 };
    // The newest block of a leak is often in some variable that has no part in it.
    let is_several = found.blocks > 2 || found.bytes > live.bytes / 10 * 9;
    (found.bytes >= live.bytes / share && is_several).then_some(())?;
    let is_view = pool.kind.holds_tensors()
        && used_bytes < found.bytes / 4
        && found.bytes / found.blocks.max(1) > 1024;
    let in_graph = |holding: &&Holding| {
        matches!(program.labels(holding.path).next(), Some(Label::Path { link: Link::Graph, .. }))
    };
    let in_graphs: Amount =
        rows.iter().flat_map(|row| &row.paths).filter(in_graph).map(|holding| holding.amount).sum();
    describe(program, path, in_graphs.bytes as f64 >= MOST * all.bytes as f64, is_view)
}

fn describe(program: &Program, path: ContextId, is_graph: bool, is_view: bool) -> Option<Holder> {
    let ids = program.lineage(path);
    let mut steps: Vec<_> = ids
        .filter_map(|id| {
            let Label::Path { link, name, class } = program.context(id)?.label else { return None };
            let [name, class] = [name, class].map(|name| text_of(program.name(name)));
            Some(Step { id, link, name, class: class.rsplit('.').next()?.to_owned() })
        })
        .collect();
    steps.reverse();
    let root = steps.first()?;
    if root.link == Link::Cycle {
        let path = if root.name.is_empty() {
            root.class.clone()
        } else {
            format!("{}.{}", root.class, root.name)
        };
        return Some(Holder { path, function: None, kind: Kind::Cycle, cause: root.id });
    }
    steps.pop_if(|step| step.link == Link::Graph);
    let any = |is: fn(&Step) -> bool| steps.iter().any(is);
    let special = [
        (any(|step| step.name.ends_with("_hooks")), Kind::Hook),
        (any(|step| step.class == "traceback"), Kind::Traceback),
        (is_graph, Kind::Graph),
        (is_view, Kind::View),
        (any(|step| step.class == "_lru_cache_wrapper"), Kind::Cache),
    ];

    // What grows is the outermost of the last run of containers: a list, and not the rows in it.
    // A tuple cannot grow.
    let is_element = |step: &Step| step.link == Link::Item;
    let last_element =
        (1..steps.len()).rfind(|at| is_element(&steps[*at]) && steps[at - 1].class != "tuple");
    let container =
        last_element.and_then(|last| steps[..last].iter().rposition(|step| !is_element(step)));
    if let Some(container) =
        container.filter(|container| steps[container + 1..].iter().all(is_element))
    {
        steps.truncate(container + 2);
    }
    let cause = &steps[container.unwrap_or(steps.len().checked_sub(1)?)];
    let kind = special
        .into_iter()
        .find(|(is, _)| *is)
        .map_or(Kind::Plain(cause.class.clone()), |(_, kind)| kind);
    let (root, rest) = steps.split_first().filter(|(_, rest)| !rest.is_empty())?;
    let function = (root.link == Link::Function).then(|| root.name.clone());
    let module =
        if root.link == Link::Module && root.name != "__main__" { root.name.as_str() } else { "" };
    Some(Holder { path: spell(module, rest), function, kind, cause: cause.id })
}

fn spell(module: &str, steps: &[Step]) -> String {
    // A module of torch's answers to the names in these as to attributes.
    let is_registry =
        |step: &Step| matches!(step.name.as_str(), "_modules" | "_parameters" | "_buffers");
    let mut path = module.to_owned();
    for (index, step) in steps.iter().enumerate() {
        let is_registered = index > 0 && is_registry(&steps[index - 1]);
        let dot = if path.is_empty() { "" } else { "." };
        path += &match step.link {
            _ if is_registry(step) && index + 1 < steps.len() => continue,
            Link::Key if is_registered && step.name.parse::<u64>().is_ok() => {
                format!("[{}]", step.name)
            }
            Link::Key if !is_registered => format!("[{:?}]", step.name),
            Link::Item => "[*]".into(),
            // Python has no way to write the rest.
            Link::Inside => return format!("{path}<{}>", step.class),
            _ => format!("{dot}{}", step.name),
        };
    }
    path
}
