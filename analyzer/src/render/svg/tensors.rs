//! Bars of tensors, modules and operators.

use memshim_trace::pool::Amount;

use super::bars::{self, Bar};
use super::{
    BLUE, Drawn, NEUTRAL, ROLE_LEGEND_HEIGHT, colour_of_role, document, legend, role_legend,
};
use memshim_analysis::tensors::Role;
use memshim_analysis::tensors::alive::Alive;
use memshim_analysis::tensors::modules::Module;
use memshim_analysis::tensors::operators::{self, Operator};
use memshim_analysis::words::tensors as tensor_words;
use memshim_analysis::words::units::{count, counted, size};
use memshim_analysis::words::{self, about};

pub fn alive(alive: &Alive, subject: &str, rows: usize) -> Drawn<String> {
    let (groups, about) = (alive.groups(), about(alive.estimated));
    let figures = |amount: Amount| {
        format!("{about}{} in {}", size(amount.bytes), counted(amount.blocks, "tensor"))
    };
    let shown = groups.iter().take(rows).map(|group| Bar {
        name: format!(
            "{}  {}",
            tensor_words::tensor(group.first),
            tensor_words::operator(&group.first.place)
        ),
        detail: match group.first.module.as_deref().filter(|module| !module.is_empty()) {
            Some(module) if group.has_several_modules => {
                format!("{} and others", words::fit_end(module, 42))
            }
            Some(module) => words::fit_end(module, 54),
            None => {
                format!("{} {}", words::line(&group.first.place), words::code(&group.first.place))
            }
        },
        pieces: vec![(group.amount.bytes, colour_of_role(group.first.role))],
        figures: figures(group.amount),
    });
    let mut rest = [Amount::ZERO; Role::ALL.len()];
    groups.iter().skip(rows).for_each(|group| rest[Role::index(group.first.role)] += group.amount);
    let others = (groups.len() > rows).then(|| Bar {
        name: "all the smaller ones".into(),
        detail: String::new(),
        pieces: Role::ALL
            .into_iter()
            .zip(rest)
            .map(|(role, amount)| (amount.bytes, colour_of_role(role)))
            .collect(),
        figures: figures(rest.into_iter().sum()),
    });
    let bars: Vec<_> = shown.chain(others).collect();

    let (role, share) =
        Role::ALL.into_iter().zip(alive.roles).max_by_key(|(_, share)| *share).unwrap_or_default();
    let title = format!(
        "Of {about}{} of tensors {}, the largest share is {}: {about}{}",
        size(alive.total.bytes),
        tensor_words::moment(alive),
        tensor_words::role(role),
        size(share.bytes)
    );
    let during =
        alive.cause.as_ref().map(|(_, place)| format!(", during {}", tensor_words::call(place)));
    let caption = format!("{}{}", alive.pool, during.unwrap_or_default());
    document((&title, subject), &[bars::height(&bars), ROLE_LEGEND_HEIGHT], |index, area| {
        match index {
            0 => bars::panel(area, (&caption, "alive"), &bars),
            _ => role_legend(area, alive.roles.map(|share| share.bytes)),
        }
    })
}

/// `modules` lie side by side: none is part of another.
pub fn modules(modules: &[&Module], subject: &str) -> Drawn<String> {
    const ROLES: [Role; 3] = [Role::Parameter, Role::Gradient, Role::Activation];
    let bar = |module: &Module, pieces: Vec<_>| {
        let name = if module.name.is_empty() { &module.class } else { &module.name }.clone();
        let parameters = module.size.map(|size| format!(", {} parameters", count(size.parameters)));
        let detail = format!("{}{}", module.class, parameters.unwrap_or_default());
        let bar = Bar { name, detail, pieces, figures: String::new() };
        Bar { figures: size(bar.bytes()), ..bar }
    };
    let kept = modules.iter().map(|module| {
        let bytes = [
            module.size.map(|size| size.parameter_bytes),
            module.gradient_bytes,
            module.activation_bytes,
        ];
        bar(
            module,
            bytes
                .into_iter()
                .zip(ROLES)
                .filter_map(|(bytes, role)| Some((bytes?, colour_of_role(Some(role)))))
                .collect(),
        )
    });
    let kept: Vec<_> = kept.collect();
    let peaks: Vec<_> = modules
        .iter()
        .filter_map(|module| Some(bar(module, vec![(module.peak_bytes?, NEUTRAL)])))
        .collect();
    let title = match kept.iter().rev().max_by_key(|bar| bar.bytes()) {
        Some(bar) => format!("{} keeps the most: {}", words::fit_end(&bar.name, 50), bar.figures),
        None => "No module was called".into(),
    };
    let heights = [bars::height(&kept), 30, bars::height(&peaks)];
    document((&title, subject), &heights[..if peaks.is_empty() { 2 } else { 3 }], |index, area| {
        match index {
            0 => bars::panel(area, ("What each module keeps", "kept"), &kept),
            1 => legend(
                area,
                ROLES.into_iter().map(|role| (role.name().into(), colour_of_role(Some(role)))),
            ),
            _ => bars::panel(
                area,
                ("How far a call takes memory above where it began", "peak of a call"),
                &peaks,
            ),
        }
    })
}

pub fn operators(all: &[Operator], subject: &str, rows: usize) -> Drawn<String> {
    let bar = |operator: &Operator, bytes: u64| Bar {
        name: tensor_words::call(&operator.place),
        detail: format!(
            "{}, {}",
            words::line(&operator.place),
            counted(operator.figures.calls, "call")
        ),
        pieces: vec![(bytes, BLUE)],
        figures: size(bytes),
    };
    let keeping = all.iter().take(rows).filter(|operator| operator.figures.net_bytes > 0);
    let net: Vec<_> =
        keeping.map(|operator| bar(operator, operator.figures.net_bytes as u64)).collect();
    let by_peak = operators::by_peak(all).into_iter().take(rows);
    let peaks: Vec<_> = by_peak
        .map(|operator| bar(operator, operator.figures.peak_bytes))
        .filter(|bar| bar.bytes() > 0)
        .collect();
    let title = match peaks.first() {
        Some(bar) => {
            format!("{} takes the most in one call: {}", words::fit_end(&bar.name, 54), bar.figures)
        }
        None => "No operator took any memory".into(),
    };
    document((&title, subject), &[bars::height(&peaks), bars::height(&net)], |index, area| {
        match index {
            0 => bars::panel(area, ("The most that one call took", "peak"), &peaks),
            _ => bars::panel(
                area,
                ("What all calls together allocated and did not free", "net"),
                &net,
            ),
        }
    })
}
