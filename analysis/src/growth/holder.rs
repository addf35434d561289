//! What keeps a line's blocks alive?
//!
//! A holder scan searches the running job's Python objects, and records the path of references by
//! which it reached each block. The paths form a tree. The holder is the longest path that has
//! `MAJORITY` of the found bytes at or below it. That is more than half, so all the paths that
//! qualify lie on one branch. No holder is named if the scan found too little of what the line
//! holds.
//!
//! The path is then classified (an autograd graph, a view, a hook and so on), shortened to the
//! container that grows, and written as a Python expression.

use std::collections::BTreeMap;

use memshim_trace::context::Link;
use memshim_trace::context::{ContextId, Label};
use memshim_trace::holder::{Found, HolderScan, Holding};
use memshim_trace::model::Program;
use memshim_trace::pool::{Amount, Pool};

use crate::programs::text_of;

/// A path is named as the holder only if it leads to at least this share of the bytes found.
const MAJORITY: f64 = 0.6;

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
    /// The path as it would be written in Python, with `[*]` for every element.
    pub path: String,
    /// The function whose variable the path begins with.
    pub function: Option<String>,
    pub kind: Kind,
    /// Identifies the container or the graph, so that lines with the same holder can be merged.
    pub cause: ContextId,
}

/// One link in the path of references from a root to a block.
struct Hop {
    id: ContextId,
    link: Link,
    name: String,
    class: String,
}

/// The holder, according to the latest scan that found enough of what `contexts` held in `pool`.
///
/// The scan need not find the `steady_bytes` that were there before the growth began, such as a
/// buffer that a BLAS library takes at its first call.
pub fn of(
    program: &Program,
    pool: Pool,
    contexts: &[ContextId],
    steady_bytes: u64,
) -> Option<Holder> {
    program
        .holder_scans
        .iter()
        .rev()
        .find_map(|scan| in_scan(program, scan, pool, contexts, steady_bytes))
}

fn in_scan(
    program: &Program,
    scan: &HolderScan,
    pool: Pool,
    contexts: &[ContextId],
    steady_bytes: u64,
) -> Option<Holder> {
    let rows: Vec<&Found> = scan
        .rows
        .iter()
        .filter(|row| row.pool == pool && contexts.contains(&row.context))
        .collect();
    // For each path, including all paths below it: the amount found, and how many of its bytes are
    // in use.
    let mut sums = BTreeMap::<ContextId, (Amount, u64)>::new();
    for holding in rows.iter().flat_map(|row| &row.paths) {
        for id in program.lineage(holding.path) {
            let (amount, used) = sums.entry(id).or_default();
            (*amount, *used) = (*amount + holding.amount, used.saturating_add(holding.used_bytes));
        }
    }
    let (all, live) =
        (sums.remove(&ContextId::ROOT)?.0, rows.iter().map(|row| row.live).sum::<Amount>());
    // A path's id is greater than its parent's, so the last path with a majority is the longest.
    let (path, (found, used_bytes)) = sums
        .into_iter()
        .rfind(|(_, (found, _))| found.bytes as f64 >= MAJORITY * all.bytes as f64)?;
    // A scan finds only the heap blocks that Python points to directly, so a smaller share is
    // enough there than for tensors.
    let share = if pool.kind.holds_tensors() { 2 } else { 10 };
    // The newest block of a leak is often still in a variable that has nothing to do with the leak.
    let is_several = found.blocks > 2 || found.bytes > live.bytes / 10 * 9;
    let grown_bytes = live.bytes.checked_sub(steady_bytes).unwrap_or(live.bytes);
    (found.bytes >= grown_bytes / share && is_several).then_some(())?;
    let is_view = pool.kind.holds_tensors()
        && used_bytes < found.bytes / 4
        && found.bytes / found.blocks.max(1) > 1024;
    let in_graph = |holding: &&Holding| {
        matches!(program.labels(holding.path).next(), Some(Label::Path { link: Link::Graph, .. }))
    };
    let in_graphs: Amount =
        rows.iter().flat_map(|row| &row.paths).filter(in_graph).map(|holding| holding.amount).sum();
    describe(program, path, in_graphs.bytes as f64 >= MAJORITY * all.bytes as f64, is_view)
}

fn describe(program: &Program, path: ContextId, is_graph: bool, is_view: bool) -> Option<Holder> {
    let ids = program.lineage(path);
    let mut hops: Vec<_> = ids
        .filter_map(|id| {
            let Label::Path { link, name, class } = program.context(id)?.label else { return None };
            let [name, class] = [name, class].map(|name| text_of(program.name(name)));
            Some(Hop { id, link, name, class: class.rsplit('.').next()?.to_owned() })
        })
        .collect();
    hops.reverse();
    let root = hops.first()?;
    if root.link == Link::Cycle {
        let path = if root.name.is_empty() {
            root.class.clone()
        } else {
            format!("{}.{}", root.class, root.name)
        };
        return Some(Holder { path, function: None, kind: Kind::Cycle, cause: root.id });
    }
    hops.pop_if(|hop| hop.link == Link::Graph);
    let any = |is: fn(&Hop) -> bool| hops.iter().any(is);
    let special = [
        (any(|hop| hop.name.ends_with("_hooks")), Kind::Hook),
        (any(|hop| hop.class == "traceback"), Kind::Traceback),
        (is_graph, Kind::Graph),
        (is_view, Kind::View),
        (any(|hop| hop.class == "_lru_cache_wrapper"), Kind::Cache),
    ];

    // The container that grows is the outermost of the last run of nested containers: a list, and
    // not the rows in it. Tuples are skipped, since they cannot grow.
    let is_element = |hop: &Hop| hop.link == Link::Item;
    let last_element =
        (1..hops.len()).rfind(|at| is_element(&hops[*at]) && hops[at - 1].class != "tuple");
    let container =
        last_element.and_then(|last| hops[..last].iter().rposition(|hop| !is_element(hop)));
    if let Some(container) =
        container.filter(|container| hops[container + 1..].iter().all(is_element))
    {
        hops.truncate(container + 2);
    }
    let cause = &hops[container.unwrap_or(hops.len().checked_sub(1)?)];
    let kind = special
        .into_iter()
        .find(|(is, _)| *is)
        .map_or(Kind::Plain(cause.class.clone()), |(_, kind)| kind);
    let (root, rest) = hops.split_first().filter(|(_, rest)| !rest.is_empty())?;
    let function = (root.link == Link::Function).then(|| root.name.clone());
    let module =
        if root.link == Link::Module && root.name != "__main__" { root.name.as_str() } else { "" };
    Some(Holder { path: spell(module, rest), function, kind, cause: cause.id })
}

fn spell(module: &str, hops: &[Hop]) -> String {
    // A `torch.nn.Module` exposes the keys of these dicts as its own attributes.
    let is_registry =
        |hop: &Hop| matches!(hop.name.as_str(), "_modules" | "_parameters" | "_buffers");
    let mut path = module.to_owned();
    for (index, hop) in hops.iter().enumerate() {
        let is_registered = index > 0 && is_registry(&hops[index - 1]);
        let dot = if path.is_empty() { "" } else { "." };
        path += &match hop.link {
            _ if is_registry(hop) && index + 1 < hops.len() => continue,
            Link::Key if is_registered && hop.name.parse::<u64>().is_ok() => {
                format!("[{}]", hop.name)
            }
            Link::Key if !is_registered => format!("[{:?}]", hop.name),
            Link::Item => "[*]".into(),
            // Python has no syntax for the rest of the path.
            Link::Inside => return format!("{path}<{}>", hop.class),
            _ => format!("{dot}{}", hop.name),
        };
    }
    path
}
