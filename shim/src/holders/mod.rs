//! Finds out what keeps blocks alive, by a scan of Python's objects.
//!
//! The recorder asks for a scan when something grows, and says how long it may take.
//!
//! # Where a scan may run
//! Only on a thread that has the GIL already, at a point where Python lets other threads run:
//!
//! - in a pending call, which the interpreter makes between two instructions of the main thread;
//! - just before torch gives up the GIL to run an operator, on any thread.
//!
//! At either point another thread could call `gc.collect()`, so every object is in a state that
//! the collector can read. The scan never takes the GIL or any other lock of the job's, so it
//! does not matter which locks the thread holds.
//!
//! # Why nothing is freed under it
//! - Python's objects and frames change only under the GIL. The scan keeps the GIL throughout:
//!   it runs no Python code, gives up no reference, and has the collector turned off.
//! - torch's objects are *not* guarded by the GIL. `backward()` or an operator on another thread
//!   can free a node, a saved tensor or a storage at any moment. The scan therefore never loads
//!   from one, and passes none to torch. It has the kernel copy their bytes, which cannot fault.

mod cycles;
mod graphs;
mod paths;
mod scan;
mod search;

pub use scan::{install, scan_if_requested};
