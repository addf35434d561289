//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};
use memshim_trace::pool::PoolKind;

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
        memanalyze trace.bin --site 1"
)]
pub struct Cli {
    /// The file that libmemshim.so wrote. The job may be running, finished or killed
    #[arg(required = true)]
    pub trace: Option<PathBuf>,
    #[command(flatten)]
    pub view: View,
    #[command(subcommand)]
    pub command: Option<Command>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Record a command, print its summary and exit as it did
    Run(Run),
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
    /// Rows in each table [default: 10, and all with --json]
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
