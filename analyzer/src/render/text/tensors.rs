//! The tables of tensors, operators, modules and steps.

use memshim_trace::shape::Shape;

use super::grid::Column::{Figure, Path, Text};
use super::grid::grid;
use super::page::{DOUBTFUL, FAINT, PLAIN, Page, STRONG};
use crate::findings::Warnings;
use crate::findings::tensors::alive::Alive;
use crate::findings::tensors::modules::Module;
use crate::findings::tensors::operators::{self, Operator};
use crate::findings::tensors::step::Call;
use crate::findings::tensors::steps::{self, Step};
use crate::findings::tensors::{Role, Subject};
use crate::render::tensor_words::{self, change};
use crate::render::units::{count, counted, size};
use crate::render::words::{self, about};

/// A table about one program, with what limits its figures below it.
pub struct Sheet<'a> {
    pub subject: &'a Subject<'a>,
    pub warnings: &'a Warnings,
    pub colour: bool,
}

impl Sheet<'_> {
    fn write(&self, is_empty: bool, nothing: &str, table: impl FnOnce(&mut Page)) -> String {
        let mut page = Page::new(self.colour);
        if is_empty {
            page.line(&[(PLAIN, nothing)]);
        } else {
            table(&mut page);
        }
        let others: Vec<_> = self.subject.others.iter().take(8).map(u32::to_string).collect();
        let others = (!others.is_empty()).then(|| {
            format!(
                "This is process {}. --pid shows another with tensors, such as {}.",
                self.subject.pid(),
                others.join(", ")
            )
        });
        for note in others.into_iter().chain(words::warnings(self.warnings)) {
            page.gap();
            page.paragraph(DOUBTFUL, "NOTE", &note);
        }
        page.finish()
    }

    fn size(&self, bytes: u64) -> String {
        format!("{}{}", about(self.subject.is_estimated()), size(bytes))
    }

    pub fn live(&self, pools: &[Alive], rows: usize) -> String {
        self.write(pools.is_empty(), "No tensors were recorded.", |page| {
            for (index, alive) in pools.iter().enumerate() {
                if index > 0 {
                    page.gap();
                }
                self.alive(page, alive, rows);
            }
        })
    }

    fn alive(&self, page: &mut Page, alive: &Alive, rows: usize) {
        let parameters = alive.roles[Role::Parameter as usize].blocks;
        let title = format!(
            "{} {}: {} in {} and {}",
            alive.pool,
            tensor_words::moment(alive),
            self.size(alive.total.bytes),
            counted(parameters, "parameter"),
            counted(alive.total.blocks - parameters, "other tensor")
        );
        page.paragraph(STRONG, "LIVE", &title);
        if alive.tensors.is_empty() {
            return;
        }
        explain(page, alive);
        page.gap();
        let groups = alive.groups();
        // There is little room, so a file that all rows share is named once.
        let files = || {
            groups
                .iter()
                .take(rows)
                .map(|group| group.first.place.site.as_ref().map(|site| &site.file))
        };
        let file = files().next().flatten().filter(|first| files().all(|file| file == Some(first)));
        let cells = groups.iter().take(rows).map(|group| {
            let tensor = group.first;
            let module = tensor.module.clone().unwrap_or_default();
            [
                self.size(group.amount.bytes),
                count(group.amount.blocks),
                tensor_words::tensor(tensor),
                tensor_words::role(tensor.role).into(),
                tensor_words::operator(&tensor.place).into(),
                if group.has_several_modules { format!("{module} …") } else { module },
                match tensor.place.site.as_ref().filter(|_| file.is_some()) {
                    Some(site) => site.line.to_string(),
                    None => words::line(&tensor.place),
                },
            ]
        });
        let columns = [
            ("size", Figure),
            ("n", Figure),
            ("tensor", Text),
            ("role", Text),
            ("made by", Text),
            ("module", Path),
            if file.is_some() { ("line", Figure) } else { ("where", Path) },
        ];
        grid(page, columns, cells);
        let rest: memshim_trace::pool::Amount =
            groups.iter().skip(rows).map(|group| group.amount).sum();
        if let Some(file) = file {
            page.line(&[(FAINT, &format!("  Lines are those of {}.", words::fit_end(file, 76)))]);
        }
        if rest.blocks > 0 {
            let text = format!(
                "  and {} in {} (--top shows more)",
                self.size(rest.bytes),
                counted(rest.blocks, "more tensor")
            );
            page.line(&[(FAINT, &text)]);
        }
    }

    pub fn operators(&self, all: &[Operator], rows: usize) -> String {
        self.write(all.is_empty(), "No operators were recorded.", |page| {
            let rankings = [
                ("by net bytes: what their calls allocated and did not free", all.iter().collect()),
                ("by peak: the most that one call took", operators::by_peak(all)),
            ];
            for (index, (title, ranked)) in rankings.into_iter().enumerate() {
                if index > 0 {
                    page.gap();
                }
                page.paragraph(
                    STRONG,
                    "OPERATORS",
                    &format!("{}, {title}", self.subject.kind().name()),
                );
                let cells = ranked.into_iter().take(rows).map(|Operator { place, figures }| {
                    let each = figures.net_bytes / crate::findings::signed(figures.calls.max(1));
                    [
                        change(figures.net_bytes),
                        change(each),
                        self.size(figures.peak_bytes),
                        count(figures.calls),
                        tensor_words::call(place),
                    ]
                });
                grid(
                    page,
                    [
                        ("net", Figure),
                        ("a call", Figure),
                        ("peak", Figure),
                        ("calls", Figure),
                        ("operator", Path),
                    ],
                    cells,
                );
            }
        })
    }

    pub fn calls(&self, step: u64, calls: &[Call]) -> String {
        self.write(calls.is_empty(), "No operator was called in that step.", |page| {
            let title =
                format!("of step {}, and what {} held", count(step), self.subject.kind().name());
            page.paragraph(STRONG, "CALLS", &title);
            let mut last_mark = None;
            let cells = calls.iter().map(|call| {
                let is_new =
                    std::mem::replace(&mut last_mark, call.mark.as_ref()) != call.mark.as_ref();
                let mark = call.mark.clone().filter(|_| is_new).unwrap_or_default();
                [
                    call.index.to_string(),
                    change(call.net_bytes),
                    self.size(call.after_bytes),
                    self.size(call.peak_bytes),
                    tensor_words::call(&call.place),
                    mark,
                ]
            });
            grid(
                page,
                [
                    ("index", Figure),
                    ("net", Figure),
                    ("after", Figure),
                    ("peak", Figure),
                    ("operator", Path),
                    ("mark", Text),
                ],
                cells,
            );
        })
    }

    pub fn modules(&self, modules: &[&Module], hidden: usize) -> String {
        self.write(modules.is_empty(), "No module was called.", |page| {
            let name = |module: &Module| match module.depth {
                0 if module.name.is_empty() => "(model)".into(),
                0 => module.name.clone(),
                depth => format!("{}{}", "  ".repeat(depth), module.short_name),
            };
            let unknown = || "-".to_owned();
            let shape =
                |shape: Option<Shape>| shape.as_ref().map_or_else(unknown, tensor_words::sizes);
            let bytes = |bytes: Option<u64>| bytes.map_or_else(unknown, |bytes| self.size(bytes));
            page.paragraph(
                STRONG,
                "MODULES",
                "and the first tensor that each took and gave in its first pass",
            );
            let cells = modules.iter().map(|module| {
                let parameters = module.size.map_or_else(unknown, |size| count(size.parameters));
                [
                    name(module),
                    module.class.clone(),
                    parameters,
                    shape(module.input),
                    shape(module.output),
                ]
            });
            grid(
                page,
                [
                    ("module", Text),
                    ("type", Text),
                    ("parameters", Figure),
                    ("input", Text),
                    ("output", Text),
                ],
                cells,
            );
            page.gap();
            page.paragraph(
                STRONG,
                "MEMORY",
                &format!("of {}, children included", self.subject.kind().name()),
            );
            let cells = modules.iter().map(|module| {
                let weights = module.size.map_or_else(unknown, |own| size(own.parameter_bytes));
                [
                    name(module),
                    weights,
                    bytes(module.activation_bytes),
                    bytes(module.gradient_bytes),
                    bytes(module.peak_bytes),
                    count(module.calls),
                ]
            });
            let columns = [
                ("module", Text),
                ("parameters", Figure),
                ("activations", Figure),
                ("gradients", Figure),
                ("peak of a call", Figure),
                ("calls", Figure),
            ];
            grid(page, columns, cells);
            if hidden > 0 {
                page.line(&[(
                    FAINT,
                    &format!(
                        "  and {} (--depth and --top show more)",
                        counted(hidden as u64, "more module")
                    ),
                )]);
            }
        })
    }

    pub fn steps(&self, pools: &[Vec<Step>], rows: usize) -> String {
        let nothing =
            "No steps: the job had no optimizer, DataLoader, model or loop that went round.";
        let signal = self.subject.sites.program.ticks.best();
        self.write(pools.iter().all(Vec::is_empty), nothing, |page| {
            for (index, (all, first)) in pools.iter().filter_map(|all| Some((all, all.first()?))).enumerate() {
                if index > 0 {
                    page.gap();
                }
                let meaning = signal.map_or("", |signal| tensor_words::signal(signal).1);
                page.paragraph(STRONG, "STEPS", &format!("{}. Each is {meaning}; the first includes the set-up", first.pool));
                let shown = steps::spread(all, rows);
                let cells = shown.iter().map(|row| {
                    let step = if row.first < row.step { format!("{}-{}", row.first, row.step) } else { row.step.to_string() };
                    [step, self.size(row.peak_bytes), self.size(row.live.bytes), words::blocks(self.subject.sites.program.is_sampled(row.pool), row.live.blocks).map(count).unwrap_or_default()]
                });
                let noun = if first.pool.kind.holds_tensors() { "tensors" } else { "blocks" };
                grid(page, [("step", Figure), ("peak", Figure), ("at its end", Figure), (noun, Figure)], cells);
                if shown.len() < all.len() {
                    page.line(&[(FAINT, "  These are spread over the run, and include the highest (--top shows more).")]);
                }
            }
        })
    }
}

/// What was running, and what the bytes were for.
pub(super) fn explain(page: &mut Page, alive: &Alive) {
    if let Some((index, place)) = alive.cause.as_ref().filter(|(_, place)| place.operator.is_some())
    {
        page.paragraph(FAINT, "  during ", &format!("{} (op:{index})", tensor_words::call(place)));
    }
    page.paragraph(FAINT, "  by role", &tensor_words::roles(alive));
}
