//! `burn-ccl plan`.

mod drawing;

use std::io::{self, Write};
use std::path::PathBuf;

use burn_ccl::plan::{Collective, ExecutionPlan, Protocol};

use crate::error::Result;
use crate::values::positive;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write a built-in strategy as a plan
    Export {
        /// What the plan computes
        collective: CollectiveName,
        /// How many ranks it is for
        #[arg(short = 'n', long, value_parser = positive())]
        ranks: usize,
        /// One of the strategies that `perf` lists
        #[arg(long, default_value = "auto")]
        strategy: String,
        /// How many hosts share the ranks, in equal runs
        #[arg(long, default_value_t = 1, value_parser = positive())]
        hosts: usize,
        /// The root, for collectives that have one
        #[arg(short, long, default_value_t = 0)]
        root: u16,
        /// Send low-latency packets in place of bulk transfers
        #[arg(long)]
        packets: bool,
        #[command(flatten)]
        output: Output,
    },
    /// Prove a plan right, or say at which rank, step and chunk it is wrong
    Check {
        /// Plans in our format, or in that of MSCCL++
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// Draw a plan's data flow as an SVG
    Show {
        /// A plan in our format, or in that of MSCCL++
        file: PathBuf,
        #[command(flatten)]
        output: Output,
    },
}

#[derive(Clone, Copy, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum CollectiveName {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    #[value(alias = "alltoall")]
    AllToAll,
    Gather,
    Scatter,
}

#[derive(clap::Args)]
pub struct Output {
    /// Where to write [default: standard output]
    #[arg(short = 'o', long = "output", value_name = "FILE")]
    path: Option<PathBuf>,
}

impl Output {
    fn write(&self, text: &str) -> Result<()> {
        let Some(path) = &self.path else { return Ok(io::stdout().write_all(text.as_bytes())?) };
        std::fs::write(path, text)
            .map_err(|error| format!("cannot write {}: {error}", path.display()).into())
    }
}

pub fn main(command: Command) -> Result<()> {
    match command {
        Command::Export { collective, ranks, strategy, hosts, root, packets, output } => {
            let collective = match collective {
                CollectiveName::AllReduce => Collective::AllReduce,
                CollectiveName::Reduce => Collective::Reduce(root),
                CollectiveName::Broadcast => Collective::Broadcast(root),
                CollectiveName::AllGather => Collective::AllGather,
                CollectiveName::ReduceScatter => Collective::ReduceScatter,
                CollectiveName::AllToAll => Collective::AllToAll,
                CollectiveName::Gather => Collective::Gather(root),
                CollectiveName::Scatter => Collective::Scatter(root),
            };
            let plan = ExecutionPlan::built_in(collective, &strategy, ranks, hosts)?;
            let plan = if packets { plan.with_protocol(Protocol::Packets)? } else { plan };
            output.write(&plan.to_json())
        }
        Command::Check { files } => files.iter().try_for_each(|file| {
            Ok(writeln!(io::stdout(), "right: {}", ExecutionPlan::load(file)?)?)
        }),
        Command::Show { file, output } => {
            output.write(&drawing::draw(&ExecutionPlan::load(file)?)?)
        }
    }
}
