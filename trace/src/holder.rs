//! Holder scans: searches of Python's objects for the reference paths that keep blocks alive.
//!
//! The paths are nodes of the tree of contexts. The job says which address it found at which
//! path, and the fold knows which context made it.

use serde::{Deserialize, Serialize};

use crate::context::ContextId;
use crate::pool::{Amount, Pool};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ScanScope {
    /// The scan starts from the variables of running functions and of the script.
    Near,
    /// The scan also covers every module and class, and cycles that await the garbage collector.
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
    /// All that the context held, whether the scan found it or not.
    pub live: Amount,
    pub paths: Vec<Holding>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holding {
    pub path: ContextId,
    pub amount: Amount,
    /// The bytes of `amount` that the tensors at this path use. Views may use only a part.
    pub used_bytes: u64,
}

/// What Python's garbage collector freed in one interval. Small amounts are left out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Collected {
    pub start_ns: u64,
    pub end_ns: u64,
    pub rows: Vec<(Pool, ContextId, Amount)>,
}
