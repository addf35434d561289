//! What kind of work does a context stand for: which phase, module and operator?

use std::collections::HashMap;

use memshim_trace::context::{ContextId, Label};
use memshim_trace::model::Program;

use super::sites::text_of;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Phase {
    Data,
    Forward,
    Backward,
    Optimizer,
}

impl Phase {
    pub fn name(self) -> &'static str {
        match self {
            Self::Data => "data",
            Self::Forward => "forward",
            Self::Backward => "backward",
            Self::Optimizer => "optimizer",
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Work {
    pub phase: Option<Phase>,
    /// The context that is the module's `Part`.
    pub module: Option<ContextId>,
    /// The context of the operator, or of the node of the backward pass.
    pub operator: Option<ContextId>,
    /// The backward pass is running a checkpointed part of the forward pass again.
    pub is_recomputed: bool,
    /// An optimizer itself is at work, and not a gradient scaler around it.
    pub is_optimizers: bool,
}

/// The parts of torch that tell the phase.
#[derive(Clone, Copy, PartialEq)]
enum Code {
    Data,
    Autograd,
    Checkpoint,
    Compiled,
    Optimizer,
    Scaler,
}

const CODE: [(&str, Code); 8] = [
    ("torch/utils/data/", Code::Data),
    ("torch/autograd/__init__.py", Code::Autograd),
    ("torch/autograd/graph.py", Code::Autograd),
    ("torch/utils/checkpoint.py", Code::Checkpoint),
    ("torch/_functorch/_aot_autograd/", Code::Compiled),
    ("torch/_functorch/aot_autograd.py", Code::Compiled),
    ("torch/optim/", Code::Optimizer),
    ("amp/grad_scaler.py", Code::Scaler),
];

/// By context. The innermost evidence decides, since Lightning runs everything inside an
/// optimizer's step. Only loading data stays what it is, whatever it calls.
pub fn of(program: &Program) -> Vec<Work> {
    let code_in = |name: &Vec<u8>| {
        let name = String::from_utf8_lossy(name);
        CODE.iter().find(|(part, _)| name.contains(part)).map(|(_, code)| *code)
    };
    let codes: Vec<_> = program.names().iter().map(code_in).collect();
    let contexts = program.contexts();

    // Children come after their parents, so one pass backwards tells what lies below each context.
    let (mut runs_model, mut has_node) =
        (vec![false; contexts.len() + 1], vec![false; contexts.len() + 1]);
    for (index, context) in contexts.iter().enumerate().rev() {
        let (parent, is_node) =
            (context.parent.0 as usize, matches!(context.label, Label::Backward(_)));
        runs_model[parent] |=
            runs_model[index + 1] || is_node || matches!(context.label, Label::Module(_));
        has_node[parent] |= is_node;
    }

    let mut all = vec![Work::default()];
    for (id, context) in (1..).zip(contexts) {
        let mut work = all[context.parent.0 as usize];
        let (before, in_backward) = (work.phase, work.phase == Some(Phase::Backward));
        match context.label {
            Label::Frame { function, .. } => {
                let name = program.name(function.name);
                match codes.get(function.file.0 as usize).copied().flatten() {
                    Some(Code::Data) => work.phase = Some(Phase::Data),
                    Some(Code::Autograd)
                        if matches!(name, b"backward" | b"grad" | b"_engine_run_backward") =>
                    {
                        (work.phase, work.is_recomputed) = (Some(Phase::Backward), false);
                    }
                    Some(Code::Checkpoint) => work.is_recomputed = in_backward,
                    Some(Code::Compiled) => work.phase = before.or(Some(Phase::Forward)),
                    Some(code @ (Code::Optimizer | Code::Scaler)) => {
                        work.phase = Some(Phase::Optimizer);
                        work.is_optimizers = code == Code::Optimizer;
                    }
                    _ => {}
                }
                // This line of a step calls the closure.
                if work.phase == Some(Phase::Optimizer)
                    && name == b"step"
                    && runs_model[id as usize]
                {
                    work.phase = Some(Phase::Forward);
                }
            }
            Label::Module(part) => {
                work.module = Some(part);
                work.phase = if in_backward { before } else { Some(Phase::Forward) };
            }
            Label::Operator(_) => {
                work.operator = Some(ContextId(id));
                if has_node[id as usize] && !in_backward {
                    work.phase = Some(Phase::Forward);
                }
            }
            Label::Backward(_) => {
                work = Work {
                    phase: Some(Phase::Backward),
                    operator: Some(ContextId(id)),
                    is_recomputed: false,
                    ..work
                };
            }
            _ => {}
        }
        if before == Some(Phase::Data) {
            work.phase = before;
        }
        all.push(work);
    }
    all
}

/// The path of each module, such as `layer1.0.conv1`. The model with the most parameters is `""`.
/// The paths in any other begin with its class.
pub fn module_names(program: &Program) -> HashMap<ContextId, String> {
    let is_whole = |part: &ContextId| {
        program.context(*part).is_some_and(|part| part.parent == ContextId::ROOT)
    };
    let models = program.modules.iter().rev().filter(|(part, _)| is_whole(part));
    let main = models
        .max_by_key(|(_, module)| module.size.map(|size| size.parameters))
        .map(|(part, _)| *part);
    let mut names = HashMap::<_, String>::new();
    for (id, context) in (1..).map(ContextId).zip(program.contexts()) {
        let Label::Part { name, class } = context.label else { continue };
        let [name, class] = [name, class].map(|id| text_of(program.name(id)));
        let path = match names.get(&context.parent) {
            Some(outer) if outer.is_empty() => name,
            Some(outer) => format!("{outer}.{name}"),
            None if Some(id) == main => String::new(),
            None if name == "1" => class,
            None => format!("{class}#{name}"),
        };
        names.insert(id, path);
    }
    names
}
