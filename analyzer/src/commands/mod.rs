//! What each command does. Only these modules print.

pub mod check;
pub mod diff;
pub mod doctor;
pub mod export;
pub mod gpus;
mod input;
pub mod output;
pub mod procs;
mod progress;
pub mod report;
pub mod run;
pub mod schema;
pub mod seal;
pub mod summary;
pub mod tensors;
pub mod watch;

pub fn completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut crate::cli::command(), "memanalyze", &mut script);
    output::print(&script)
}
