//! `burn-ccl status`.

use std::io::{self, Write};
use std::process::{Command, ExitCode};

use burn_ccl::{CollectiveConfig, Communicator};

use crate::error::Result;

#[derive(clap::Args)]
#[command(after_help = "It needs the job's secret, which --pid finds by itself.")]
pub struct Options {
    /// Where the job meets [default: BURN_CCL_ADDR]
    #[arg(value_name = "HOST:PORT")]
    address: Option<String>,
    /// Take the address and the secret from this process, which is one of your ranks (Linux)
    #[arg(long, conflicts_with = "address")]
    pid: Option<u32>,
}

pub fn main(options: Options) -> Result<ExitCode> {
    if let Some(pid) = options.pid {
        return ask_with_environment_of(pid);
    }
    let config = options.address.into_iter();
    let config = config.fold(CollectiveConfig::default(), CollectiveConfig::with_global_address);
    let status = Communicator::status(&config).map_err(|error| {
        format!("{error}\nOn a host of the job, try --pid with a rank's process.")
    })?;
    io::stdout().write_all(status.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

/// Asks again with the variables of `pid`, whichever launcher has set them.
fn ask_with_environment_of(pid: u32) -> Result<ExitCode> {
    let environment = std::fs::read(format!("/proc/{pid}/environ"))
        .map_err(|error| format!("cannot read the environment of process {pid}: {error}"))?;
    let environment = String::from_utf8_lossy(&environment);
    // Variables such as `LD_PRELOAD` would load that process's code into ours.
    let is_wanted = |name: &str| !name.starts_with("LD_") && !name.starts_with("GCONV_");
    let variables = environment.split('\0').filter_map(|line| line.split_once('='));
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("status").env_clear().envs(variables.filter(|(name, _)| is_wanted(name)));
    Ok(if command.status()?.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
