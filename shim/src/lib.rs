//! libmemshim.so: records the memory of the program that it is preloaded into.
//!
//! The modules are layers, and each uses only those above it in this list:
//!
//! | Layer | Its job |
//! |---|---|
//! | `arch` | what depends on the processor or the page size |
//! | `sys` | the kernel, libc and the loader |
//! | `abi` | the layouts of CPython and torch |
//! | `writer` | writes events to the ring |
//! | `contexts` | finds where the program is: its stack, module and operator |
//! | `run` | starts or joins a run, and leaves it |
//! | `record` | turns an allocation or a release into an event |
//! | `holders` | scans Python's objects for what keeps blocks alive |
//! | `probes` | the hooks on libc, CPython, torch and CUDA |
//!
//! The job must get the same pointers, `errno` and exceptions as without us. The shim starts no
//! thread in the job, and keeps no descriptor or signal handler there while the job's code runs.
//! Trouble stops the recording, never the job.

#![cfg_attr(
    not(test),
    deny(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::indexing_slicing)
)]
// Unit tests are built without the probes, which would hook the test program itself.
#![cfg_attr(test, allow(dead_code, unused_imports, unused_macros))]

mod abi;
mod arch;
mod contexts;
mod holders;
#[cfg(not(test))]
mod probes;
mod record;
mod run;
mod sys;
mod writer;

#[cfg(not(test))]
#[ctor::ctor(unsafe)]
fn on_load() {
    let _errno = sys::errno::Keep::new();
    let is_in_a_run = run::on_load();
    probes::libc::install();
    if is_in_a_run {
        holders::install();
        probes::cpython::install();
    }
}
