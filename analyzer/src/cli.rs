//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum};
use memshim_trace::pool::PoolKind;

use memshim_analysis::tensors::alive::When;
use memshim_analysis::views::gate::Budget;
use memshim_analysis::views::stacks::Moment;

/// Explains a job's memory: what leaks, what made the peak and what was alive at the end.
#[derive(Parser)]
#[command(
    name = "memanalyze",
    version,
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true,
    arg_required_else_help = true,
    after_help = "Examples:\n  \
        memanalyze run -- python train.py\n  \
        memanalyze trace.bin --top 20 --svg charts\n  \
        memanalyze trace.bin --site 1\n  \
        memanalyze live trace.bin --at step:3\n  \
        memanalyze report trace.bin -o report"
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
        table: TableOptions,
    },
    /// Rank operators by the memory that they leave behind, and by what they need meanwhile
    Ops {
        trace: PathBuf,
        /// List every call of this step, in order
        #[arg(long, value_name = "N")]
        step: Option<u64>,
        #[command(flatten)]
        table: TableOptions,
    },
    /// Show the model as a tree: parameters, shapes, activations and gradients
    Modules {
        trace: PathBuf,
        /// Levels below the model [default: as many as fit a screen, and all with --json]
        #[arg(long, value_name = "N")]
        depth: Option<usize>,
        #[command(flatten)]
        table: TableOptions,
    },
    /// Show each step's peak, and what was alive at its end
    Steps {
        trace: PathBuf,
        #[command(flatten)]
        table: TableOptions,
    },
    /// Show the tree of processes: what each has to itself, and their true total
    Procs {
        trace: PathBuf,
        #[command(flatten)]
        table: TableOptions,
    },
    /// Split each GPU's used memory into tensors, cache, context, other processes and so on
    Gpus {
        trace: PathBuf,
        #[command(flatten)]
        table: TableOptions,
    },
    /// Write a page to explore and to share, the same as Markdown, and all charts
    Report {
        trace: PathBuf,
        /// The folder for index.html, report.md and the charts
        #[arg(short, long, value_name = "DIR", default_value = "report")]
        output: PathBuf,
        #[command(flatten)]
        only: Only,
    },
    /// Convert a trace for Perfetto, pprof, PyTorch's viewer, TensorBoard and others
    Export(Export),
    /// Show what has changed between two runs, by pool and by site
    Diff {
        old: PathBuf,
        new: PathBuf,
        #[command(flatten)]
        table: TableOptions,
    },
    /// Exit with 1 unless a run keeps its budget and has no leak
    Check(Check),
    /// Follow a running job in the terminal; q quits
    Watch { trace: PathBuf },
    /// Say what can be recorded with this Python, torch and driver
    Doctor {
        /// The Python to try [default: python, or python3]
        #[arg(long)]
        python: Option<OsString>,
    },
    /// Move a killed run's last events into its trace, so that the file can be copied alone
    Seal { trace: PathBuf },
    /// Print the JSON Schema of what a command gives with --json
    Schema {
        #[arg(default_value = "summary", ignore_case = true)]
        command: JsonCommand,
    },
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum JsonCommand {
    Summary,
    Live,
    Ops,
    Modules,
    Steps,
    Procs,
    Gpus,
    Diff,
    Check,
}

/// Each command, with the arguments of the example in its help.
const EXAMPLES: [(&str, &str); 16] = [
    ("run", "-o job.bin -- python train.py --epochs 3"),
    ("live", "trace.bin --at step:3"),
    ("ops", "trace.bin --step 2"),
    ("modules", "trace.bin --depth 2"),
    ("steps", "trace.bin --pool heap"),
    ("procs", "trace.bin --svg charts"),
    ("gpus", "trace.bin --json"),
    ("report", "trace.bin -o report"),
    ("export", "trace.bin --format pprof -o memory.pb.gz"),
    ("diff", "before.bin after.bin --svg charts"),
    ("check", "trace.bin --max-peak cuda-tensors=20GiB --no-leaks"),
    ("watch", "trace.bin"),
    ("doctor", "--python .venv/bin/python"),
    ("seal", "trace.bin"),
    ("schema", "live"),
    ("completions", "bash > ~/.local/share/bash-completion/completions/memanalyze"),
];

/// The command-line parser, with an example added to each command's help.
pub fn command() -> clap::Command {
    EXAMPLES.into_iter().fold(<Cli as clap::CommandFactory>::command(), |all, (name, rest)| {
        all.mut_subcommand(name, |one| {
            one.after_help(format!("Example:\n  memanalyze {name} {rest}"))
        })
    })
}

#[derive(Args)]
pub struct Only {
    /// Take only this pool
    #[arg(long, ignore_case = true, value_parser = pool_parser())]
    pub pool: Option<PoolKind>,
    /// Take only this process
    #[arg(long)]
    pub pid: Option<u32>,
}

#[derive(Args)]
pub struct Export {
    pub trace: PathBuf,
    #[arg(long, ignore_case = true)]
    pub format: Format,
    /// The file to write, or - for standard output. For tensorboard, a folder
    #[arg(short, long, value_name = "PATH")]
    pub output: PathBuf,
    /// The moment that folded stacks show
    #[arg(long, value_name = "WHEN", default_value = "peak", ignore_case = true, value_parser = peak_or_end())]
    pub at: Moment,
    #[command(flatten)]
    pub only: Only,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    /// Counters, steps and findings, for ui.perfetto.dev
    Perfetto,
    /// Stacks at the peak and at the end
    Pprof,
    /// Each tensor's birth and death, for pytorch.org/memory_viz
    TorchSnapshot,
    /// Scalars by step
    Tensorboard,
    /// Stacks for a flame graph
    Folded,
    /// Leaks, and sites at the peak and at the end
    Csv,
}

#[derive(Args)]
#[command(group = ArgGroup::new("gates").required(true).multiple(true))]
pub struct Check {
    pub trace: PathBuf,
    /// The most that any process may have in a pool, on any one device; or in rss. May be repeated
    #[arg(long, value_name = "POOL=SIZE", value_parser = budget, group = "gates")]
    pub max_peak: Vec<Budget>,
    /// Fail on a leak, and on a run that is too short to tell
    #[arg(long, group = "gates")]
    pub no_leaks: bool,
    /// Check only this process
    #[arg(long)]
    pub pid: Option<u32>,
    /// Print JSON in place of text
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Run {
    /// Where to write the trace [default: $MEMSHIM_OUT, or trace.bin]
    #[arg(short, long, value_name = "TRACE")]
    pub output: Option<PathBuf>,
    /// Write the summary to this file, so that standard output is the job's alone
    #[arg(long, value_name = "FILE")]
    pub summary: Option<PathBuf>,
    #[command(flatten)]
    pub view: View,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    pub command: Vec<OsString>,
}

/// The options that the summary and every table take.
#[derive(Args)]
pub struct TableOptions {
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
    #[arg(long, ignore_case = true, value_parser = pool_parser())]
    pub pool: Option<PoolKind>,
    /// Show only this process
    #[arg(long)]
    pub pid: Option<u32>,
}

#[derive(Args)]
pub struct View {
    #[command(flatten)]
    pub table: TableOptions,
    /// Show the whole stack of the site with this number
    #[arg(long, value_name = "K", conflicts_with = "json")]
    pub site: Option<usize>,
    /// List imports by line, instead of folding them into one row
    #[arg(long)]
    pub imports: bool,
}

fn pool_parser() -> impl TypedValueParser<Value = PoolKind> {
    PossibleValuesParser::new(PoolKind::ALL.map(PoolKind::name)).try_map(|name| {
        PoolKind::ALL
            .into_iter()
            .find(|kind| kind.name().eq_ignore_ascii_case(&name))
            .ok_or("no such pool")
    })
}

fn peak_or_end() -> impl TypedValueParser<Value = Moment> {
    PossibleValuesParser::new(["peak", "end"])
        .map(|name| if name.eq_ignore_ascii_case("peak") { Moment::Peak } else { Moment::End })
}

fn budget(text: &str) -> Result<Budget, String> {
    let text = text.to_lowercase();
    let (pool, size) = text.split_once('=').ok_or("give a pool and a size, as in heap=2GiB")?;
    let bytes = memshim_trace::size::parse(size).ok_or("give a size such as 512M or 2GiB")?;
    let (name, device) =
        pool.split_once(':').map_or((pool, None), |(name, device)| (name, Some(device)));
    let kind = PoolKind::ALL.into_iter().find(|kind| kind.name() == name);
    if kind.is_none() && name != "rss" {
        return Err(format!(
            "give rss, or one of {}",
            PoolKind::ALL.map(PoolKind::name).join(", ")
        ));
    }
    let device = device.map(|device| device.parse().ok().filter(|_| name.starts_with("cuda-")));
    let device =
        device.map(|device| device.ok_or("only a GPU's pool takes a number, as in cuda-tensors:1"));
    Ok(Budget { kind, device: device.transpose()?, bytes })
}

fn moment(text: &str) -> Result<When, &'static str> {
    let text = text.to_lowercase();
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
