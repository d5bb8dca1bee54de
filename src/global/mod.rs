//! Between hosts: authenticated connections, and the TCP link over them.
//!
//! Every connection starts with a [`handshake`] that proves the job's secret. Ranks open data
//! connections to each other when a plan first needs them.

pub(crate) mod acceptor;
mod connector;
pub(crate) mod greeting;
pub(crate) mod handshake;
pub(crate) mod secret;
mod sockets;
pub(crate) mod stream;
mod tcp;
mod tcp_state;

pub(crate) use connector::Connector;
pub use secret::Secret;
pub(crate) use sockets::DataSockets;
pub(crate) use tcp::TcpLink;
pub(crate) use tcp_state::check_answers;
