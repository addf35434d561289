//! The wording for tensors, operators and steps.

use memshim_trace::shape::Shape;
use memshim_trace::steps::StepSource;

use super::units::{count, duration, seconds, size};
use super::{about, line};
use crate::sites::Place;
use crate::tensors::Role;
use crate::tensors::alive::{Alive, Storage, When};

/// "[8,64,56,56]".
pub fn sizes(shape: &Shape) -> String {
    format!("[{}]", shape.sizes().iter().map(u64::to_string).collect::<Vec<_>>().join(","))
}

/// "float32[8,64,56,56]".
pub fn tensor(storage: &Storage) -> String {
    let known =
        |shape: Shape| format!("{}{}", shape.dtype_name().unwrap_or_default(), sizes(&shape));
    match storage.shape {
        Some(shape) => known(shape),
        None if storage.is_workspace => format!("untyped[{}]", storage.bytes),
        None => "no shape".into(),
    }
}

pub fn role(role: Option<Role>) -> &'static str {
    role.map_or("other", Role::name)
}

/// The operator's name without the `aten::` or `torch::autograd::` that nearly all names have.
pub fn operator(place: &Place) -> &str {
    let name = place.operator.as_deref().unwrap_or_default();
    name.strip_prefix("aten::").or(name.strip_prefix("torch::autograd::")).unwrap_or(name)
}

/// "layer1.0.conv1.forward conv2d", and outside any module "train.py:31 forward mse_loss".
pub fn call(place: &Place) -> String {
    let phase = place.phase.map_or("", |phase| phase.name());
    let parts = match place.module.as_deref() {
        Some("") => [String::new(), phase.into()],
        Some(module) => [String::new(), format!("{module}.{phase}")],
        None => [line(place), phase.into()],
    };
    let parts = parts.iter().map(String::as_str).chain([operator(place)]);
    parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join(" ")
}

/// "+1.50 MiB".
pub fn change(bytes: i64) -> String {
    format!("{}{}", ["-", "", "+"][(bytes.signum() + 1) as usize], size(bytes.unsigned_abs()))
}

/// "at the peak, in step 2".
pub fn moment(alive: &Alive) -> String {
    let step = alive.step.map(|step| format!(", in step {}", count(step))).unwrap_or_default();
    match alive.when {
        When::Peak => format!("at the peak{step}"),
        When::End => "at the end".into(),
        When::Step(step) => format!("at the end of step {}", count(step)),
        When::Operator(index) => format!("after operator {}{step}", count(index)),
        When::Nanoseconds(ns) => format!("at {}{step}", duration(seconds(ns))),
    }
}

/// "231 MiB activation, 83.2 MiB parameter", largest first.
pub fn roles(alive: &Alive) -> String {
    let mut shares: Vec<_> =
        Role::ALL.into_iter().zip(alive.roles).filter(|(_, share)| share.blocks > 0).collect();
    shares.sort_by_key(|(_, share)| std::cmp::Reverse(share.bytes));
    let about = about(alive.estimated);
    let shares = shares
        .into_iter()
        .map(|(which, share)| format!("{} {about}{}", role(which), size(share.bytes)));
    shares.collect::<Vec<_>>().join(", ")
}

/// A step source's name in JSON, and a phrase that says what one of its steps is.
pub fn step_source(source: StepSource) -> (&'static str, &'static str) {
    match source {
        StepSource::Optimizer => ("optimizer", "a step of an optimizer"),
        StepSource::Loader => ("dataloader", "a batch of a DataLoader"),
        StepSource::Model => ("model", "a call of the model"),
        StepSource::Loop(_) | StepSource::Unknown => {
            ("loop", "a round of a loop in the job's own code")
        }
    }
}
