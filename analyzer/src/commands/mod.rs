//! What each command does. Only these print.

pub mod run;
pub mod seal;
pub mod summary;

use std::io::{self, Write};

use anyhow::Context;

pub fn complain(error: &anyhow::Error) {
    _ = writeln!(io::stderr(), "memanalyze: {error:#}");
}

/// A reader that has seen enough, as `head` has, is no error.
fn print(text: &str) -> anyhow::Result<()> {
    match io::stdout().lock().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other.context("cannot write to standard output"),
    }
}
