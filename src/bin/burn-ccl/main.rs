//! The `burn-ccl` command.

mod perf;
mod run;
mod serve;

use std::process::ExitCode;

use clap::Parser;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Collective communication for Burn.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Start a program as several ranks
    Run(run::Options),
    /// Run the orchestrator on its own, in place of rank 0
    Serve(serve::Options),
    /// Time and check a collective, as nccl-tests does
    Perf(perf::Options),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(options) => run::main(options),
        Command::Serve(options) => serve::main(options),
        Command::Perf(options) => perf::main(options),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("burn-ccl: {error}");
        ExitCode::FAILURE
    })
}
