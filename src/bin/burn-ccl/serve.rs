//! `burn-ccl serve`.

use std::process::ExitCode;

use burn_ccl::{Orchestrator, Secret};

use crate::Result;

#[derive(clap::Args)]
#[command(
    after_help = "It serves any number of jobs that know BURN_CCL_SECRET, until it is stopped."
)]
pub struct Options {
    /// Where to listen: what the ranks have as BURN_CCL_ADDR
    #[arg(value_name = "HOST:PORT", env = "BURN_CCL_ADDR", default_value = "127.0.0.1:29500")]
    address: String,
}

pub fn main(options: Options) -> Result<ExitCode> {
    let orchestrator = Orchestrator::start(options.address, Secret::from_env()?)?;
    println!("listening on {}", orchestrator.address());
    loop {
        std::thread::park();
    }
}
