//! The story: every tensor's birth and death, among the calls and steps of the program.
//!
//! Intervals say what each context held. The story says which tensors those were, at any moment.
//! Tensors are numbered from 0 in order of birth, and an entry names one by how long ago that was.
//! One step of a loop thus reads like the last, and `repeats` stores it in a few bytes.
//!
//! A long story comes in *volumes*. Each can be read alone, so a reader can skip those that it does
//! not need, and the size limit can drop them.

pub mod repeats;

use serde::{Deserialize, Serialize};

use crate::context::ContextId;
use crate::module::Weight;
use crate::pool::Pool;
use crate::shape::Shape;
use crate::steps::Signal;

/// All that is known of a tensor at its birth. A volume numbers its forms from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Form {
    pub pool: Pool,
    pub size: u64,
    pub context: ContextId,
    pub shape: Option<Shape>,
}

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
    /// An entry that a newer memshim added. It only takes its place in the count.
    Unknown,
}

/// The part of the story that falls in one interval.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Chapter {
    pub end_ns: u64,
    /// How many tensors have been made by its end.
    pub made: u64,
    /// The volume's next forms.
    pub forms: Vec<Form>,
    /// By the tensor's number.
    pub weights: Vec<(u64, Weight)>,
    pub entries: Vec<Entry>,
}

/// The state of the story where a volume begins. The first has the default one, and no record.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Opening {
    pub at_ns: u64,
    /// The entries before it, and of those the calls of operators, the births and the ticks.
    pub position: u64,
    pub operators: u64,
    pub made: u64,
    pub ticks: Vec<(Signal, u64)>,
    pub forms: Vec<Form>,
    /// The tensors that are alive: how far each one's number is above the last, and its form.
    pub alive: Vec<(u64, u32)>,
}

impl Opening {
    pub fn ticks(&self, signal: Option<Signal>) -> u64 {
        self.ticks.iter().find(|(own, _)| Some(*own) == signal).map_or(0, |(_, ticks)| *ticks)
    }
}
