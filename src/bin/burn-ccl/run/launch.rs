//! The settings from which every rank of a job is started.

use std::ffi::OsString;
use std::net::SocketAddr;

use burn_ccl::Secret;

pub struct Launch {
    /// The host of each rank. `None` is this host.
    pub hosts: Vec<Option<String>>,
    pub command: Vec<OsString>,
    pub address: SocketAddr,
    pub secret: Secret,
    pub ssh: Vec<String>,
    pub exports: Vec<String>,
}

impl Launch {
    /// The environment variables that tell `rank` how to join the job.
    pub fn variables(&self, rank: usize) -> [(&'static str, String); 4] {
        [
            ("BURN_CCL_RANK", rank.to_string()),
            ("BURN_CCL_SIZE", self.hosts.len().to_string()),
            ("BURN_CCL_ADDR", self.address.to_string()),
            ("BURN_CCL_SECRET", self.secret.expose().into()),
        ]
    }
}
