//! What is a tensor for?
//!
//! The tensor log says which tensors are a model's parameters and buffers. Every other role is
//! inferred from the phase in which a tensor was made, and from how long it lived:
//!
//! - An activation was made in the forward pass and lived until a backward pass, or was not
//!   short-lived. Recomputed tensors and inputs that the backward pass needed count too.
//! - A gradient was made by an autograd node, and was not freed within the backward pass.
//! - Optimizer state was made by the optimizer, and outlived that step.
//! - A temporary is any other tensor that was freed in the step that made it or in the next.
//!
//! A tensor has at most one role. One that fits none of these, such as a data set, has `None`.

use memshim_trace::context::ContextId;

use super::replay::{Clock, Tensor};
use crate::sites::{Phase, Sites};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Role {
    Parameter,
    Buffer,
    OptimizerState,
    Gradient,
    Activation,
    Temporary,
}

impl Role {
    /// All the roles, and then `None` for tensors that have no role, such as a data set.
    pub const ALL: [Option<Self>; 7] = [
        Some(Self::Parameter),
        Some(Self::Buffer),
        Some(Self::OptimizerState),
        Some(Self::Gradient),
        Some(Self::Activation),
        Some(Self::Temporary),
        None,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Parameter => "parameter",
            Self::Buffer => "buffer",
            Self::OptimizerState => "optimizer state",
            Self::Gradient => "gradient",
            Self::Activation => "activation",
            Self::Temporary => "temporary",
        }
    }

    pub fn index(role: Option<Self>) -> usize {
        role.map_or(Self::ALL.len() - 1, |role| role as usize)
    }
}

/// The role of `tensor`. `death` says when and by which operator it was freed, if that was before
/// `end`, where the replay stopped.
pub fn of(
    sites: &Sites<'_>,
    tensor: &Tensor<'_>,
    death: Option<(Clock, ContextId)>,
    end: Clock,
) -> Option<Role> {
    if let Some(weight) = sites.program.tensor_log.weights.get(&tensor.number) {
        return Some(if weight.is_parameter { Role::Parameter } else { Role::Buffer });
    }
    let (work, born, last) =
        (sites.work(tensor.descriptor.context), tensor.born, death.map_or(end, |(clock, _)| clock));
    let freed_in_backward =
        death.is_some_and(|(_, by)| sites.work(by).phase == Some(Phase::Backward));
    let waited_for_backward = last.backward_passes > born.backward_passes;
    // A tensor that is freed only because `main` returns is not a temporary, however short the job.
    let is_brief = death.is_some_and(|(died, by)| {
        died.steps <= born.steps + 1
            && (died.operators < end.operators || by != ContextId::ROOT || work.phase.is_some())
    });
    let lasting = match work.phase {
        Some(Phase::Backward) if work.is_recomputed => {
            (last.nodes > born.nodes || death.is_none()).then_some(Role::Activation)
        }
        Some(Phase::Backward) => {
            (tensor.born_in_node && tensor.descriptor.shape.is_some() && !freed_in_backward)
                .then_some(Role::Gradient)
        }
        Some(Phase::Optimizer) if work.is_optimizers => {
            (last.optimizer_steps > born.optimizer_steps).then_some(Role::OptimizerState)
        }
        // cuBLAS allocates its workspace in the first forward pass and keeps it. So a block without
        // a shape is an activation only if the backward pass frees it.
        Some(Phase::Forward) if tensor.descriptor.shape.is_none() => {
            freed_in_backward.then_some(Role::Activation)
        }
        Some(Phase::Forward) => (waited_for_backward || !is_brief).then_some(Role::Activation),
        _ => (waited_for_backward && (tensor.is_input || freed_in_backward))
            .then_some(Role::Activation),
    };
    lasting.or(is_brief.then_some(Role::Temporary))
}
