//! memanalyze: reads a trace into `findings`, which are plain data, and has `render` show them.

#![forbid(unsafe_code)]

mod cli;
mod commands;
mod findings;
mod render;

use std::process::ExitCode;

use clap::Parser;

use cli::{Cli, Command};
use commands::tensors::{Question, answer};

/// Bad usage or unreadable input.
const TROUBLE: u8 = 2;

fn main() -> ExitCode {
    let cli = Cli::parse();
    let outcome = match cli.command {
        Some(Command::Run(run)) => commands::run::run(&run),
        Some(Command::Live { trace, at, table }) => {
            answer(&trace, &Question::Live(at), &table).map(|()| 0)
        }
        Some(Command::Ops { trace, step, table }) => {
            answer(&trace, &Question::Operators { step }, &table).map(|()| 0)
        }
        Some(Command::Modules { trace, depth, table }) => {
            answer(&trace, &Question::Modules { depth }, &table).map(|()| 0)
        }
        Some(Command::Steps { trace, table }) => {
            answer(&trace, &Question::Steps, &table).map(|()| 0)
        }
        Some(Command::Procs { trace, table }) => commands::procs::procs(&trace, &table).map(|()| 0),
        Some(Command::Gpus { trace, table }) => commands::gpus::gpus(&trace, &table).map(|()| 0),
        Some(Command::Doctor { python }) => commands::doctor::doctor(python.as_deref()).map(|()| 0),
        Some(Command::Seal { trace }) => commands::seal::seal(&trace).map(|()| 0),
        None => commands::summary::summarize(&cli.traces, &cli.view).map(|()| 0),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        commands::complain(&error);
        TROUBLE
    }))
}
