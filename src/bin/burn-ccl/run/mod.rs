//! `burn-ccl run`: decides where the ranks run and meet.

mod hosts;
mod job;
mod launch;
mod output;
mod process;
mod remote;
#[cfg_attr(unix, path = "unix/mod.rs")]
#[cfg_attr(not(unix), path = "other.rs")]
mod system;

use std::ffi::OsString;
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::ExitCode;

use burn_ccl::{MAX_RANKS, Orchestrator, Secret};

use self::launch::Launch;
#[cfg(unix)]
pub use self::system::sentinel;
use crate::error::Result;

#[derive(clap::Args)]
#[command(after_help = "Exits with the status of the first rank to fail, after stopping the rest.")]
pub struct Options {
    /// How many ranks to start [default with hosts: one for each slot]
    #[arg(short = 'n', long, required_unless_present_any = ["hosts", "hostfile"], value_parser = clap::value_parser!(u32).range(1..=MAX_RANKS as i64))]
    ranks: Option<u32>,
    /// Start them over ssh, such as `a,me@b:4`. Each host needs the program at the same path
    #[arg(long, value_name = "HOST[:SLOTS],...")]
    hosts: Option<String>,
    /// The same from a file, with `HOST`, `HOST:SLOTS` or `HOST slots=N` on each line
    #[arg(long, value_name = "FILE", conflicts_with = "hosts")]
    hostfile: Option<PathBuf>,
    /// The command that reaches a host, with any options of its own
    #[arg(long, value_name = "COMMAND", default_value = "ssh")]
    ssh: String,
    /// Pass this variable to other hosts too, as those that start with BURN_CCL_ are
    #[arg(short = 'x', long = "export", value_name = "NAME")]
    exports: Vec<String>,
    /// Meet at this address of this host, under your standing secret in place of a fresh one, so
    /// that aggregation servers can join
    #[arg(long, value_name = "HOST:PORT")]
    address: Option<String>,
    /// How often each rank is started again after it has failed
    #[arg(long, value_name = "N", default_value_t = 0)]
    max_restarts: u32,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub fn main(options: Options) -> Result<ExitCode> {
    let hosts = match (&options.hosts, &options.hostfile) {
        (Some(list), _) => hosts::parse(list)?,
        (_, Some(path)) => hosts::read(path)?,
        _ => hosts::parse("localhost")?,
    };
    let hosts = hosts::assign(&hosts, options.ranks.map(|ranks| ranks as usize))?;
    let (secret, address) = match &options.address {
        Some(address) => (Secret::from_env()?, address.as_str()),
        None if hosts.iter().all(Option::is_none) => (Secret::generate()?, "127.0.0.1:0"),
        // On Unix, a listener on `[::]` accepts IPv4 connections too.
        None if cfg!(unix) && TcpListener::bind("[::1]:0").is_ok() => {
            (Secret::generate()?, "[::]:0")
        }
        None => (Secret::generate()?, "0.0.0.0:0"),
    };
    let orchestrator = Orchestrator::start(address, secret.clone())?;
    let ssh = shlex::split(&options.ssh).filter(|words| !words.is_empty());
    let launch = Launch {
        hosts,
        secret,
        address: orchestrator.address(),
        command: options.command,
        ssh: ssh.ok_or("--ssh must be a command, with its quotes closed")?,
        exports: options.exports,
    };
    job::run(&launch, &orchestrator, options.max_restarts).map(ExitCode::from)
}
