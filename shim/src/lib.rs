//! libmemshim.so: records the memory of the program that it is preloaded into.
//!
//! `hooks` stand in front of the real functions and hand events to `recording`, which asks
//! `context` where the program is and writes to the ring. `holders` searches Python's objects when
//! the recorder asks. `run` starts or joins a run.
//!
//! The job must get the same pointers, `errno` and exceptions as without us. It has no thread of
//! ours, and keeps no descriptor or signal handler of ours while its code runs. Trouble stops the
//! recording, never the job.

#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::indexing_slicing)]

#[cfg(not(all(target_os = "linux", target_arch = "x86_64", target_env = "gnu")))]
compile_error!("memshim supports Linux with glibc on x86-64");

mod allocator;
mod context;
mod copier;
mod errno;
mod fork_gate;
mod holders;
mod hooks;
mod image;
mod loader;
mod next;
mod peek;
mod recording;
mod run;
mod say;
mod symbols;
mod thread;

#[ctor::ctor(unsafe)]
fn on_load() {
    let _errno = errno::Keep::new();
    run::on_load();
}
