//! What the system knows of a connection. Only Linux says.

use std::net::TcpStream;
use std::time::Duration;

/// The other host has this long to acknowledge data or a probe. It does so for a process that is
/// busy or stopped too, which a heartbeat of our own could not tell from a cut.
const LONGEST_SILENCE: Duration = Duration::from_secs(9);

pub struct TcpState {
    is_closed: bool,
    /// Segments that are on the network.
    in_flight: u32,
    /// Bytes that the other host has yet to take.
    queued: u32,
    /// Whether the system has had to repeat data or a probe.
    is_retrying: bool,
    since_last_ack: Duration,
}

impl TcpState {
    #[cfg(target_os = "linux")]
    pub fn of(socket: &TcpStream) -> Option<Self> {
        const TCP_CLOSE: u8 = 7;
        let socket = std::os::fd::AsRawFd::as_raw_fd(socket);
        let (mut length, mut queued) = (size_of::<libc::tcp_info>() as libc::socklen_t, 0_i32);
        // SAFETY: the struct is all integers, and each call writes no more than the size of its place.
        let (info, status) = unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let place = (&raw mut info).cast();
            let status =
                libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, place, &mut length);
            (info, status | libc::ioctl(socket, libc::TIOCOUTQ, &raw mut queued))
        };
        (status == 0).then(|| Self {
            is_closed: info.tcpi_state == TCP_CLOSE,
            in_flight: info.tcpi_unacked,
            queued: queued as u32,
            is_retrying: info.tcpi_retransmits >= 2 || info.tcpi_probes >= 2,
            since_last_ack: Duration::from_millis(info.tcpi_last_ack_recv.into()),
        })
    }

    #[cfg(not(target_os = "linux"))]
    pub fn of(_: &TcpStream) -> Option<Self> {
        None
    }

    fn is_cut(&self) -> bool {
        self.is_retrying && self.since_last_ack > LONGEST_SILENCE
    }

    /// Whether nothing more will arrive until the receiver reads.
    pub fn is_quiet(&self) -> bool {
        self.is_closed || self.in_flight == 0
    }

    /// Whether the other host has yet to take some data, and still may.
    pub fn is_delivering(&self) -> bool {
        self.queued > 0 && !self.is_closed && !self.is_cut()
    }
}

/// Fails if the other host has stopped answering. The system itself would retry for 15 minutes.
pub fn check_answers(socket: &TcpStream) -> std::io::Result<()> {
    match TcpState::of(socket).is_some_and(|state| state.is_cut()) {
        true => Err(std::io::Error::new(std::io::ErrorKind::TimedOut, "its host does not answer")),
        false => Ok(()),
    }
}
