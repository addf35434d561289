//! The report's tables, as cells of clean text.

use memshim_trace::pool::Amount;

use crate::findings::dossier::Dossier;
use crate::findings::tensors::{operators, steps};
use crate::findings::{Contents, Place, PoolSummary};
use crate::render::svg::css_colour;
use crate::render::units::{count, size};
use crate::render::{gpu_words, tensor_words, words};

pub struct Table {
    pub id: &'static str,
    pub title: &'static str,
    pub columns: Vec<&'static str>,
    pub rows: Vec<Vec<Cell>>,
    /// The rows that there was no room for.
    pub more: usize,
}

#[derive(Default)]
pub struct Cell {
    pub text: String,
    /// A figure sorts by this.
    pub value: Option<f64>,
    pub colour: Option<String>,
    pub is_code: bool,
}

impl Table {
    pub fn holds_figures(&self, column: usize) -> bool {
        self.rows.iter().any(|row| row[column].value.is_some())
    }
}

fn text(text: impl AsRef<str>) -> Cell {
    Cell { text: words::fit(text.as_ref(), 160), ..Cell::default() }
}

fn number(number: Option<u64>) -> Cell {
    Cell {
        text: number.map(count).unwrap_or_default(),
        value: number.map(|number| number as f64),
        ..Cell::default()
    }
}

fn bytes(bytes: Option<u64>, estimated: bool) -> Cell {
    let text = bytes.map(|bytes| format!("{}{}", words::about(estimated), size(bytes)));
    Cell { text: text.unwrap_or_default(), ..number(bytes) }
}

fn pid(pid: u32) -> Cell {
    Cell { text: pid.to_string(), ..number(Some(pid.into())) }
}

fn line(place: &Place, site: usize) -> Cell {
    Cell { colour: css_colour(site), ..text(words::fit_end(&words::line(place), 60)) }
}

fn code(code: String) -> Cell {
    Cell { is_code: true, ..text(code) }
}

/// Makes tables of at most so many rows.
struct Maker(usize, Vec<Table>);

impl Maker {
    fn add<T, const N: usize>(
        &mut self,
        (id, title): (&'static str, &'static str),
        columns: [&'static str; N],
        all: impl IntoIterator<Item = T>,
        row: impl Fn(T) -> [Cell; N],
    ) {
        let mut all = all.into_iter();
        let rows: Vec<Vec<_>> = all.by_ref().take(self.0).map(|one| row(one).into()).collect();
        self.1.extend((!rows.is_empty()).then(|| Table {
            id,
            title,
            columns: columns.into(),
            rows,
            more: all.count(),
        }));
    }

    fn sites(
        &mut self,
        name: (&'static str, &'static str),
        pools: &[&PoolSummary],
        moment: fn(&PoolSummary) -> &Contents,
    ) {
        let rows = pools.iter().flat_map(|pool| {
            let own = moment(pool).rows.iter().map(|row| (Some(&row.place), row.amount));
            let all = own
                .chain([(None, moment(pool).imports)])
                .filter(|(_, amount)| *amount != Amount::ZERO);
            all.enumerate().map(move |(rank, (place, amount))| (*pool, place, amount, rank))
        });
        let mut rows: Vec<_> = rows.collect();
        // Pool by pool, and each gets its share of the rows.
        rows.sort_by_key(|(_, place, _, rank)| place.is_some() && rank + 1 >= self.0 / pools.len());
        self.add(
            name,
            ["size", "blocks", "pool", "where", "code"],
            rows,
            |(pool, place, amount, _)| {
                [
                    bytes(Some(amount.bytes), pool.estimated),
                    number(words::blocks(pool.is_sampled, amount.blocks)),
                    text(pool.pool.to_string()),
                    place.map_or_else(|| text("imports"), |place| line(place, place.number)),
                    code(place.map(words::code).unwrap_or_default()),
                ]
            },
        );
    }
}

pub fn all(dossier: &Dossier<'_>, most_rows: usize) -> Vec<Table> {
    let (mut tables, summary) = (Maker(most_rows, Vec::new()), dossier.summary);
    let Some(main) = dossier.main else { return tables.1 };
    tables.add(
        ("pools", "Pools"),
        ["pool", "peak", "at the end", "blocks at the end", "part of"],
        &main.pools,
        |pool| {
            [
                text(pool.pool.to_string()),
                bytes(Some(pool.peak_bytes), pool.estimated),
                bytes(Some(pool.live.total.bytes), pool.estimated),
                number(words::blocks(pool.is_sampled, pool.live.total.blocks)),
                text(pool.inside.map(|outer| outer.to_string()).unwrap_or_default()),
            ]
        },
    );
    let telling = main.telling_pools();
    tables.sites(("peak", "Sites at each pool's peak"), &telling, |pool| &pool.peak);
    tables.sites(("live", "Sites at the end"), &telling, |pool| &pool.live);

    let alive = telling.iter().find_map(|pool| pool.peak_tensors.as_ref());
    let estimated = alive.is_some_and(|alive| alive.estimated);
    let columns = ["size", "count", "tensor", "role", "made by", "module", "where"];
    tables.add(
        ("tensors", "Tensors at the peak"),
        columns,
        alive.iter().flat_map(|alive| alive.groups()),
        |group| {
            let (tensor, more) =
                (group.first, if group.has_several_modules { " and others" } else { "" });
            [
                bytes(Some(group.amount.bytes), estimated),
                number(Some(group.amount.blocks)),
                code(tensor_words::tensor(tensor)),
                text(tensor_words::role(tensor.role)),
                text(tensor_words::operator(&tensor.place)),
                text(format!("{}{more}", tensor.module.as_deref().unwrap_or_default())),
                line(&tensor.place, summary.number_of(&tensor.place)),
            ]
        },
    );
    let columns = ["operator", "peak of a call", "net", "calls"];
    tables.add(
        ("operators", "Operators"),
        columns,
        operators::by_peak(&dossier.operators),
        |operator| {
            let net = operator.figures.net_bytes;
            [
                text(tensor_words::call(&operator.place)),
                bytes(Some(operator.figures.peak_bytes), estimated),
                Cell { value: Some(net as f64), ..text(tensor_words::change(net)) },
                number(Some(operator.figures.calls)),
            ]
        },
    );
    let depth = crate::findings::tensors::modules::depth_for(&dossier.modules, most_rows);
    let mut modules: Vec<_> = dossier.modules.iter().collect();
    modules.sort_by_key(|module| module.depth > depth);
    let columns =
        ["module", "type", "parameters", "activations", "gradients", "peak of a call", "output"];
    tables.add(("modules", "Modules, children included"), columns, modules, |module| {
        [
            text(if module.name.is_empty() { "(model)" } else { &module.name }),
            text(&module.class),
            bytes(module.size.map(|size| size.parameter_bytes), false),
            bytes(module.activation_bytes, estimated),
            bytes(module.gradient_bytes, estimated),
            bytes(module.peak_bytes, estimated),
            code(module.output.as_ref().map(tensor_words::sizes).unwrap_or_default()),
        ]
    });
    let is_estimated = |pool| main.pools.iter().any(|own| own.pool == pool && own.estimated);
    let spread = steps::spread(&dossier.steps, most_rows.min(40));
    tables.add(
        ("steps", "Steps, spread over the run"),
        ["step", "pool", "peak", "at its end"],
        spread,
        |row| {
            let first =
                if row.first < row.step { format!("{}-", row.first) } else { String::new() };
            [
                Cell { text: format!("{first}{}", row.step), ..number(Some(row.step)) },
                text(row.pool.to_string()),
                bytes(Some(row.peak_bytes), is_estimated(row.pool)),
                bytes(Some(row.live.bytes), is_estimated(row.pool)),
            ]
        },
    );
    let columns = [
        "GPU",
        "tensors",
        "cached",
        "fragmented",
        "other libraries",
        "context",
        "other processes",
        "free",
    ];
    tables.add(("gpus", "GPUs at their peak"), columns, &summary.gpus, |gpu| {
        let peak = &gpu.peak;
        let parts = [
            Some(peak.tensors),
            peak.cached,
            peak.fragmented,
            Some(peak.other_libraries),
            peak.context,
            peak.other_processes,
            peak.free,
        ];
        let [a, b, c, d, e, f, g] =
            parts.map(|part| bytes(part, gpu.estimated || peak.is_adjusted));
        [text(gpu_words::name(gpu)), a, b, c, d, e, f, g]
    });
    let mut members = dossier.tree.largest(None, most_rows);
    members.extend(dossier.tree.members.iter().skip(most_rows));
    tables.add(
        ("processes", "Processes at their highest"),
        ["pid", "process", "RSS", "PSS", "private"],
        members,
        |member| {
            let shares = member.highest.and_then(|sample| sample.shares);
            [
                pid(member.pid),
                text(member.name.clone().unwrap_or_else(|| words::command(&member.command))),
                bytes(member.highest.map(|sample| sample.rss_bytes), false),
                bytes(shares.map(|shares| shares.pss_bytes), false),
                bytes(shares.map(|shares| shares.private_bytes), false),
            ]
        },
    );
    tables.1
}
