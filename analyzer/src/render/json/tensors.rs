//! The tables of tensors, operators, modules and steps.

use memshim_trace::shape::Shape;
use serde_json::{Value, json};

use super::with_site;
use crate::findings::tensors::alive::Alive;
use crate::findings::tensors::modules::Module;
use crate::findings::tensors::operators::Operator;
use crate::findings::tensors::step::Call;
use crate::findings::tensors::steps::{self, Step};
use crate::findings::tensors::{Role, Subject};
use crate::render::{tensor_words, words};

fn sizes(shape: Option<Shape>) -> Value {
    json!(shape.as_ref().map(Shape::sizes))
}

fn row(subject: &Subject<'_>, mut fields: Value) -> Value {
    fields["pid"] = json!(subject.pid());
    fields["estimated"] = json!(subject.is_estimated());
    fields
}

/// Bytes by the name of the role.
pub fn roles(alive: &Alive) -> Value {
    let shares = Role::ALL.into_iter().zip(alive.roles);
    Value::Object(
        shares.map(|(role, share)| (tensor_words::role(role).into(), share.bytes.into())).collect(),
    )
}

pub fn live(subject: &Subject<'_>, pools: &[Alive], top: usize) -> Vec<Value> {
    let mut tensors: Vec<_> = pools
        .iter()
        .flat_map(|alive| alive.tensors.iter().take(top).map(|tensor| (alive.pool, tensor)))
        .collect();
    tensors.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.bytes));
    let rows = tensors.into_iter().map(|(pool, tensor)| {
        let figures = json!({
            "pool": pool.kind.name(),
            "device": pool.device,
            "bytes": tensor.bytes,
            "shape": sizes(tensor.shape),
            "dtype": tensor.shape.and_then(|shape| shape.dtype_name()),
            "role": tensor.role.map(Role::name),
            "step": tensor.step,
            "mark": tensor.mark,
        });
        let mut fields = with_site(figures, &tensor.place);
        if tensor.is_workspace {
            (fields["shape"], fields["dtype"]) = (json!([tensor.bytes]), json!("untyped"));
        }
        fields["module"] = json!(tensor.module);
        row(subject, fields)
    });
    rows.collect()
}

pub fn operators(subject: &Subject<'_>, all: &[Operator], top: usize) -> Vec<Value> {
    let rows = all.iter().take(top).map(|Operator { place, figures }| {
        let fields = json!({
            "name": tensor_words::call(place),
            "pool": subject.kind().name(),
            "calls": figures.calls,
            "net_bytes": figures.net_bytes,
            "peak_bytes": figures.peak_bytes,
        });
        row(subject, with_site(fields, place))
    });
    rows.collect()
}

pub fn calls(subject: &Subject<'_>, calls: &[Call]) -> Vec<Value> {
    let rows = calls.iter().map(|call| {
        let fields = json!({
            "index": call.index,
            "name": tensor_words::call(&call.place),
            "pool": subject.kind().name(),
            "calls": 1,
            "net_bytes": call.net_bytes,
            "peak_bytes": call.peak_bytes,
            "live_bytes": call.after_bytes,
            "mark": call.mark,
        });
        row(subject, with_site(fields, &call.place))
    });
    rows.collect()
}

pub fn modules(subject: &Subject<'_>, modules: &[&Module]) -> Vec<Value> {
    let rows = modules.iter().map(|module| {
        let fields = json!({
            "name": module.name,
            "type": module.class,
            "depth": module.depth,
            "pool": subject.kind().name(),
            "parameters": module.size.map(|size| size.parameters),
            "parameter_bytes": module.size.map(|size| size.parameter_bytes),
            "buffer_bytes": module.size.map(|size| size.buffer_bytes),
            "input_shape": sizes(module.input),
            "output_shape": sizes(module.output),
            "activation_bytes": module.activation_bytes,
            "gradient_bytes": module.gradient_bytes,
            "peak_bytes": module.peak_bytes,
            "calls": module.calls,
        });
        row(subject, fields)
    });
    rows.collect()
}

pub fn steps(subject: &Subject<'_>, pools: &[Vec<Step>], top: usize) -> Vec<Value> {
    let rows = pools.iter().flat_map(|all| steps::spread(all, top)).map(|step| {
        let fields = json!({
            "step": step.step,
            "first_step": step.first,
            "pool": step.pool.kind.name(),
            "device": step.pool.device,
            "peak_bytes": step.peak_bytes,
            "live_bytes": step.live.bytes,
            "live_blocks": words::blocks(subject.sites.program.is_sampled(step.pool), step.live.blocks),
        });
        row(subject, fields)
    });
    rows.collect()
}
