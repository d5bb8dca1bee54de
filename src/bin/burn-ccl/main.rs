//! The `burn-ccl` command.

mod error;
mod perf;
mod plan;
mod run;
mod serve;
mod status;
mod trace;
mod tune;
mod values;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

/// Collective communication for Burn.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Start a program as several ranks, here or over ssh
    Run(run::Options),
    /// Run an orchestrator on its own, or an aggregation server
    Serve(serve::Options),
    /// Ask a running job which rank is in which call, and who is being waited for
    Status(status::Options),
    /// Time and check a collective, as nccl-tests does
    Perf(perf::Options),
    /// Time every strategy on this group, and keep the fastest for later jobs
    Tune(tune::Options),
    /// Export, check or draw an execution plan
    #[command(subcommand)]
    Plan(plan::Command),
    /// Work on the traces that BURN_CCL_TRACE asks for
    #[command(subcommand)]
    Trace(trace::Command),
    /// Part of `run`: shows it which signals the terminal sends to rank 0
    #[cfg(unix)]
    #[command(hide = true)]
    Sentinel,
}

fn main() -> ExitCode {
    let succeed = |()| ExitCode::SUCCESS;
    let outcome = match Command::parse() {
        Command::Run(options) => run::main(options),
        Command::Serve(options) => serve::main(options).map(succeed),
        Command::Status(options) => status::main(options),
        Command::Perf(options) => perf::main(options).map(succeed),
        Command::Tune(options) => tune::main(options).map(succeed),
        Command::Plan(command) => plan::main(command).map(succeed),
        Command::Trace(command) => trace::main(command).map(succeed),
        #[cfg(unix)]
        Command::Sentinel => run::sentinel().map(succeed),
    };
    outcome.unwrap_or_else(|error| {
        // `eprintln!` would panic if this cannot be written, and hide the status.
        let _ = io::stderr().write_all(format!("burn-ccl: {error}\n").as_bytes());
        ExitCode::FAILURE
    })
}
