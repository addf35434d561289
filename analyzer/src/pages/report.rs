//! What the report says, in HTML and in Markdown alike.

use memshim_analysis::document::Column::{self, Code, Figure, Path, Text};
use memshim_analysis::document::{Cell, Document, Section, Table};
use memshim_analysis::findings;
use memshim_analysis::pools::PoolSummary;
use memshim_analysis::sites::Contents;
use memshim_analysis::tensors::{modules, operators, steps};
use memshim_analysis::views::report_data::ReportData;
use memshim_analysis::words;
use memshim_analysis::words::units::{count, size};
use memshim_trace::pool::Amount;

use super::{procs, tensors};

/// How many findings of a kind are shown, and how many rows a table within one has.
const FINDING_ROWS: usize = 10;

pub struct Report {
    pub title: String,
    pub command: String,
    pub overview: String,
    pub findings: Document,
    /// Each table, with the id by which a link can refer to it.
    pub tables: Vec<(&'static str, Section)>,
}

/// Each table has at most `max_rows`.
pub fn page(data: &ReportData<'_>, max_rows: usize) -> Report {
    let summary = data.summary;
    let mut findings = findings::describe(&summary.findings, &summary.view(FINDING_ROWS));
    let caveat = data.caveat.as_ref().map(words::caveat);
    findings.extend(caveat.map(|text| Section::note(format!("On operators and modules: {text}"))));
    let mut tables = Tables { data, max_rows, made: Vec::new() };
    if let Some(main) = data.main {
        let primary = main.primary_pools();
        tables.pools(&main.pools);
        tables.sites("peak", "Sites at each pool's peak", &primary, |pool| &pool.peak);
        tables.sites("live", "Sites at the end", &primary, |pool| &pool.live);
        tables.tensors(&primary);
        tables.steps(&main.pools);
        tables.gpus();
        tables.processes();
    }
    Report {
        title: title(data),
        command: words::command(&summary.command),
        overview: summary.overview(),
        findings,
        tables: tables.made,
    }
}

/// The worst finding, and if nothing is wrong, also the peak.
fn title(data: &ReportData<'_>) -> String {
    let headline = data.summary.headline();
    let has_trouble = data.summary.findings.iter().any(|finding| finding.is_trouble());
    match data.main.and_then(|main| main.primary_pools().first().copied()) {
        Some(pool) if !has_trouble => {
            let about = words::about(pool.estimated);
            format!("{headline}. The peak of {} is {about}{}", pool.pool, size(pool.peak_bytes))
        }
        _ => headline.into(),
    }
}

fn bytes(bytes: Option<u64>, is_estimated: bool) -> Cell {
    bytes.map(|bytes| Cell::bytes(bytes, is_estimated)).into()
}

struct Tables<'a> {
    data: &'a ReportData<'a>,
    max_rows: usize,
    made: Vec<(&'static str, Section)>,
}

impl Tables<'_> {
    /// A table with no rows is left out.
    fn add<T, const N: usize>(
        &mut self,
        id: &'static str,
        title: &str,
        columns: [(&str, Column); N],
        all: impl IntoIterator<Item = T>,
        row: impl Fn(T) -> [Cell; N],
    ) {
        let mut all = all.into_iter();
        let table = Table::new(columns, all.by_ref().take(self.max_rows).map(row));
        let left_out = all.count() as u64;
        let more = format!("And {} more, which memanalyze lists with --json.", count(left_out));
        if !table.rows.is_empty() {
            let section = Section::new(title, "").table(table);
            self.made.push((id, section.remark_if((left_out > 0).then_some(more))));
        }
    }

    fn pools(&mut self, pools: &[PoolSummary]) {
        let columns = [
            ("pool", Text),
            ("peak", Figure),
            ("at the end", Figure),
            ("blocks at the end", Figure),
            ("part of", Text),
        ];
        self.add("pools", "Pools", columns, pools, |pool| {
            [
                pool.pool.to_string().into(),
                Cell::bytes(pool.peak_bytes, pool.estimated),
                Cell::bytes(pool.live.total.bytes, pool.estimated),
                words::blocks(pool.is_sampled, pool.live.total.blocks).map(Cell::count).into(),
                pool.inside.map(|outer| outer.to_string()).into(),
            ]
        });
    }

    fn sites(
        &mut self,
        id: &'static str,
        title: &str,
        pools: &[&PoolSummary],
        moment: fn(&PoolSummary) -> &Contents,
    ) {
        let rows = pools.iter().flat_map(|pool| {
            let lines = moment(pool).rows.iter().map(|row| (Some(&row.place), row.amount));
            let all = lines.chain([(None, moment(pool).imports)]);
            let all = all.filter(|(_, amount)| *amount != Amount::ZERO).enumerate();
            all.map(move |(rank, (place, amount))| (*pool, place, amount, rank))
        });
        let mut rows: Vec<_> = rows.collect();
        // The rows go pool by pool, and each pool gets its share of them.
        let share = self.max_rows / pools.len().max(1);
        rows.sort_by_key(|(_, place, _, rank)| place.is_some() && rank + 1 >= share);
        let columns =
            [("size", Figure), ("blocks", Figure), ("pool", Text), ("where", Path), ("code", Code)];
        let numbers = &self.data.summary.numbers;
        self.add(id, title, columns, rows, |(pool, place, amount, _)| {
            [
                Cell::bytes(amount.bytes, pool.estimated),
                words::blocks(pool.is_sampled, amount.blocks).map(Cell::count).into(),
                pool.pool.to_string().into(),
                place.map_or("imports".into(), |place| Cell::line(place, numbers)),
                place.map(words::code).into(),
            ]
        });
    }

    /// The tables of tensors, of operators and of modules.
    fn tensors(&mut self, pools: &[&PoolSummary]) {
        let (data, alive) = (self.data, pools.iter().find_map(|pool| pool.peak_tensors.as_ref()));
        let estimated = alive.is_some_and(|alive| alive.estimated);
        let columns = [
            ("size", Figure),
            ("count", Figure),
            ("tensor", Code),
            ("role", Text),
            ("made by", Text),
            ("module", Path),
            ("where", Path),
        ];
        let groups = alive.iter().flat_map(|alive| alive.groups());
        self.add("tensors", "Tensors at the peak", columns, groups, |group| {
            let tensor = group.first;
            let more = if group.has_several_modules { " and others" } else { "" };
            [
                Cell::bytes(group.amount.bytes, estimated),
                Cell::count(group.amount.blocks),
                words::tensors::tensor(tensor).into(),
                words::tensors::role(tensor.role).into(),
                words::tensors::operator(&tensor.place).into(),
                format!("{}{more}", tensor.module.as_deref().unwrap_or_default()).into(),
                Cell::line(&tensor.place, &data.summary.numbers),
            ]
        });

        let columns =
            [("operator", Path), ("peak of a call", Figure), ("net", Figure), ("calls", Figure)];
        self.add("operators", "Operators", columns, operators::by_peak(&data.operators), |row| {
            [
                words::tensors::call(&row.place).into(),
                Cell::bytes(row.figures.peak_bytes, estimated),
                Cell::change(row.figures.net_bytes, false),
                Cell::count(row.figures.calls),
            ]
        });

        let depth = modules::depth_for(&data.modules, self.max_rows);
        let mut modules: Vec<_> = data.modules.iter().collect();
        modules.sort_by_key(|module| module.depth > depth);
        let columns = [
            ("module", Path),
            ("type", Text),
            ("parameters", Figure),
            ("activations", Figure),
            ("gradients", Figure),
            ("peak of a call", Figure),
            ("output", Code),
        ];
        self.add("modules", "Modules, children included", columns, modules, |module| {
            [
                if module.name.is_empty() { "(model)" } else { &module.name }.into(),
                module.class.as_str().into(),
                bytes(module.size.map(|size| size.parameter_bytes), false),
                bytes(module.activation_bytes, estimated),
                bytes(module.gradient_bytes, estimated),
                bytes(module.peak_bytes, estimated),
                module.output.as_ref().map(words::tensors::sizes).into(),
            ]
        });
    }

    fn steps(&mut self, pools: &[PoolSummary]) {
        let columns = [("step", Figure), ("pool", Text), ("peak", Figure), ("at its end", Figure)];
        let spread = steps::spread(&self.data.steps, self.max_rows.min(40));
        self.add("steps", "Steps, spread over the run", columns, spread, |row| {
            let estimated = pools.iter().any(|own| own.pool == row.pool && own.estimated);
            [
                tensors::step_number(row),
                row.pool.to_string().into(),
                Cell::bytes(row.peak_bytes, estimated),
                Cell::bytes(row.live.bytes, estimated),
            ]
        });
    }

    fn gpus(&mut self) {
        let columns = [
            ("GPU", Text),
            ("tensors", Figure),
            ("cached", Figure),
            ("fragmented", Figure),
            ("private pools", Figure),
            ("other libraries", Figure),
            ("context", Figure),
            ("other processes", Figure),
            ("free", Figure),
        ];
        self.add("gpus", "GPUs at their peak", columns, &self.data.summary.gpus, |gpu| {
            let (peak, estimated) = (&gpu.peak, gpu.estimated || gpu.peak.is_adjusted);
            [
                words::gpus::name(gpu).into(),
                Cell::bytes(peak.tensors, estimated),
                bytes(peak.cached, estimated),
                bytes(peak.fragmented, estimated),
                Cell::bytes(peak.private_pools, estimated),
                Cell::bytes(peak.other_libraries, estimated),
                bytes(peak.context, estimated),
                bytes(peak.other_processes, estimated),
                bytes(peak.free, estimated),
            ]
        });
    }

    fn processes(&mut self) {
        let tree = &self.data.tree;
        // The members past `max_rows` are never shown. They are added only so that `add` counts
        // them.
        let mut members = tree.largest(None, self.max_rows);
        members.extend(tree.members.iter().skip(self.max_rows));
        let columns = [
            ("pid", Figure),
            ("process", Text),
            ("RSS", Figure),
            ("PSS", Figure),
            ("private", Figure),
        ];
        self.add("processes", "Processes at their highest", columns, members, |member| {
            let [rss, pss, private] = procs::resident(member.highest.as_ref());
            [Cell::id(member.pid), procs::name(member), rss, pss, private]
        });
    }
}
