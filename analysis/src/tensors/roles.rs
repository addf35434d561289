//! What is a tensor for? A model says which are its own. The rest is told from how each lived.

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
    /// With `None` last, for tensors that are none of these, such as a data set.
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

/// `death` is when and by which operator it was freed, if that was before `end`.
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
    // What `main` lets go of as it returns is no temporary, however short the job.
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
        // cuBLAS takes its workspace in the first forward pass, and keeps it.
        Some(Phase::Forward) if tensor.descriptor.shape.is_none() => {
            freed_in_backward.then_some(Role::Activation)
        }
        Some(Phase::Forward) => (waited_for_backward || !is_brief).then_some(Role::Activation),
        _ => (waited_for_backward && (tensor.is_input || freed_in_backward))
            .then_some(Role::Activation),
    };
    lasting.or(is_brief.then_some(Role::Temporary))
}
