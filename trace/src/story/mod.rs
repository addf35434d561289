//! The story: every tensor's birth and death, among the calls and steps of the program.
//!
//! Intervals say what each context held. The story says which tensors those were, at any moment.
//! Tensors are numbered from 0 in order of birth, and an entry names one by how long ago that was.
//! One step of a loop thus reads like the last, and `repeats` stores it in a few bytes.

pub mod repeats;

use serde::{Deserialize, Serialize};

use crate::context::ContextId;
use crate::module::Weight;
use crate::pool::Pool;
use crate::shape::Shape;
use crate::steps::Signal;

/// All that is known of a tensor at its birth. Forms are numbered from 0 in order of definition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Form {
    pub pool: Pool,
    pub size: u64,
    pub context: ContextId,
    pub shape: Option<Shape>,
}

/// The order of the variants is part of the file format: add at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Entry {
    /// A tensor of this form.
    Made(u32),
    /// `ago` is 1 for the newest tensor. `by` is the operator that was running, or the root.
    Freed {
        ago: u64,
        by: ContextId,
    },
    /// The tensor, or most of it, went into a model.
    Input {
        ago: u64,
    },
    /// An operator, a module or a mark begins.
    Call(ContextId),
    Return(ContextId),
    Tick(Signal),
    ScriptEnd,
    /// `count` entries, each the same as the one `back` places before it.
    Repeat {
        back: u32,
        count: u16,
    },
}

/// The part of the story that falls in one interval.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Chapter {
    pub end_ns: u64,
    /// How many tensors have been made by its end.
    pub made: u64,
    /// The program's next forms.
    pub forms: Vec<Form>,
    /// By the tensor's number.
    pub weights: Vec<(u64, Weight)>,
    pub entries: Vec<Entry>,
}
