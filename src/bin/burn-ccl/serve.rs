//! `burn-ccl serve`.

use std::time::Duration;

use burn_ccl::{CollectiveConfig, CollectiveError, Orchestrator, Secret, serve_aggregation};

use crate::error::Result;

#[derive(clap::Args)]
#[command(after_help = "It serves job after job that knows its secret, until it is stopped.")]
pub struct Options {
    /// Where the ranks meet. An orchestrator listens there, and an aggregation server calls there
    #[arg(value_name = "HOST:PORT", env = "BURN_CCL_ADDR", default_value = "127.0.0.1:29500")]
    address: String,
    /// Reduce a share of each all-reduce. Workers gain once there are about as many servers as hosts
    #[arg(long)]
    aggregate: bool,
}

pub fn main(Options { address, aggregate }: Options) -> Result<()> {
    let address = address.trim().trim_start_matches("tcp://");
    if !aggregate {
        let orchestrator = Orchestrator::start(address, Secret::from_env()?)?;
        println!("listening on {}", orchestrator.address());
        loop {
            std::thread::park();
        }
    }
    println!("aggregating for the jobs that meet at {address}");
    loop {
        match serve_aggregation(&CollectiveConfig::default().with_global_address(address)) {
            Ok(()) => {}
            Err(error @ (CollectiveError::Config(_) | CollectiveError::WrongSecret { .. })) => {
                return Err(error.into());
            }
            Err(error) => {
                eprintln!("burn-ccl: {error}");
                std::thread::sleep(Duration::from_millis(200));
            }
        }
    }
}
