//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};
use memshim_trace::pool::PoolKind;

use crate::findings::tensors::alive::When;

/// Explains a job's memory: what leaks, what made the peak and what was alive at the end.
#[derive(Parser)]
#[command(
    version,
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true,
    arg_required_else_help = true,
    after_help = "Examples:\n  \
        memanalyze run -- python train.py\n  \
        memanalyze trace.bin --top 20 --svg charts\n  \
        memanalyze trace.bin --site 1\n  \
        memanalyze live trace.bin --at step:3"
)]
pub struct Cli {
    /// What libmemshim.so wrote: one file, or one for each host. The job may be running,
    /// finished or killed
    #[arg(required = true, value_name = "TRACE")]
    pub traces: Vec<PathBuf>,
    #[command(flatten)]
    pub view: View,
    #[command(subcommand)]
    pub command: Option<Command>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Record a command, print its summary and exit as it did
    Run(Run),
    /// List the tensors that were alive at one moment, largest first
    Live {
        trace: PathBuf,
        /// peak, end, step:N (its end), op:N (after it) or a time such as 1.5s, 200ms or 3min
        #[arg(long, value_name = "WHEN", default_value = "peak", value_parser = moment)]
        at: When,
        #[command(flatten)]
        table: Table,
    },
    /// Rank operators by the memory that they leave behind, and by what they need meanwhile
    Ops {
        trace: PathBuf,
        /// List every call of this step, in order
        #[arg(long, value_name = "N")]
        step: Option<u64>,
        #[command(flatten)]
        table: Table,
    },
    /// Show the model as a tree: parameters, shapes, activations and gradients
    Modules {
        trace: PathBuf,
        /// Levels below the model [default: as many as fit a screen, and all with --json]
        #[arg(long, value_name = "N")]
        depth: Option<usize>,
        #[command(flatten)]
        table: Table,
    },
    /// Show each step's peak, and what was alive at its end
    Steps {
        trace: PathBuf,
        #[command(flatten)]
        table: Table,
    },
    /// Show the tree of processes: what each has to itself, and their true total
    Procs {
        trace: PathBuf,
        #[command(flatten)]
        table: Table,
    },
    /// Split each GPU's used memory into tensors, cache, context, other processes and so on
    Gpus {
        trace: PathBuf,
        #[command(flatten)]
        table: Table,
    },
    /// Say what can be recorded with this Python, torch and driver
    Doctor {
        /// The Python to try [default: python, or python3]
        #[arg(long)]
        python: Option<OsString>,
    },
    /// Move a killed run's last events into its trace, so that the file can be copied alone
    Seal { trace: PathBuf },
}

#[derive(Args)]
pub struct Run {
    /// Where to write the trace [default: $MEMSHIM_OUT, or trace.bin]
    #[arg(short, long, value_name = "TRACE")]
    pub output: Option<PathBuf>,
    #[command(flatten)]
    pub view: View,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    pub command: Vec<OsString>,
}

/// What the summary and every table take.
#[derive(Args)]
pub struct Table {
    /// Rows in each table [default: a screenful, and all with --json]
    #[arg(long, value_name = "N")]
    pub top: Option<usize>,
    /// Print JSON in place of text
    #[arg(long)]
    pub json: bool,
    /// Also write SVG charts into this folder
    #[arg(long, value_name = "DIR")]
    pub svg: Option<PathBuf>,
    /// Show only this pool, where rows are by pool
    #[arg(long, value_parser = pool_parser())]
    pub pool: Option<PoolKind>,
    /// Show only this process
    #[arg(long)]
    pub pid: Option<u32>,
}

#[derive(Args)]
pub struct View {
    #[command(flatten)]
    pub table: Table,
    /// Show the whole stack of the site with this number
    #[arg(long, value_name = "K", conflicts_with = "json")]
    pub site: Option<usize>,
    /// List imports by line, instead of folding them into one row
    #[arg(long)]
    pub imports: bool,
}

fn pool_parser() -> impl TypedValueParser<Value = PoolKind> {
    PossibleValuesParser::new(PoolKind::ALL.map(PoolKind::name)).try_map(|name| {
        PoolKind::ALL.into_iter().find(|kind| kind.name() == name).ok_or("no such pool")
    })
}

fn moment(text: &str) -> Result<When, &'static str> {
    let time = || {
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let units = [("ms", 1e6), ("s", 1e9), ("", 1e9), ("m", 6e10), ("min", 6e10), ("h", 3.6e12)];
        let (_, unit_ns) = units.into_iter().find(|(name, _)| *name == unit)?;
        let number = number.trim().parse::<f64>().ok().filter(|number| *number >= 0.0)?;
        Some(When::Nanoseconds((number * unit_ns) as u64))
    };
    let when = match text.split_once(':') {
        None if text == "peak" => Some(When::Peak),
        None if text == "end" => Some(When::End),
        None => time(),
        Some(("step", number)) => number.parse().ok().map(When::Step),
        Some(("op", number)) => number.parse().ok().map(When::Operator),
        Some(_) => None,
    };
    when.ok_or("give peak, end, step:N, op:N or a time such as 1.5s")
}
