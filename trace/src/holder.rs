//! Looks: searches of Python's objects for the paths that keep blocks alive.
//!
//! The paths are nodes of the tree of contexts. The job says which address it found at which
//! path, and the fold knows which context made it.

use serde::{Deserialize, Serialize};

use crate::context::ContextId;
use crate::pool::{Amount, Pool};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ScanScope {
    /// From the variables of running functions and of the script.
    Near,
    /// Also from every module and class, and among cycles that wait for the collector.
    Far,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HolderScan {
    pub at_ns: u64,
    pub took_ns: u64,
    pub rows: Vec<Found>,
}

/// Where one context's blocks were found.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Found {
    pub pool: Pool,
    pub context: ContextId,
    /// All that it held, found or not.
    pub live: Amount,
    pub paths: Vec<Holding>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holding {
    pub path: ContextId,
    pub amount: Amount,
    /// How much of that the tensors there cover: less, if they are views.
    pub used_bytes: u64,
}

/// What Python's collector of cycles freed within one interval, where that was much.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Collected {
    pub start_ns: u64,
    pub end_ns: u64,
    pub rows: Vec<(Pool, ContextId, Amount)>,
}
