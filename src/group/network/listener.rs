//! A port at which a node or an orchestrator takes connections of every kind.

use std::collections::HashMap;
use std::io;
use std::net::TcpListener;
use std::time::SystemTime;

use crossbeam_channel::Sender;
use parking_lot::Mutex;

use super::connection::Connection;
use crate::global::acceptor::Acceptor;
use crate::global::greeting::{ConnectionKey, Greeting, Whereabouts};
use crate::global::handshake;
use crate::global::secret::{Secret, random_id};
use crate::global::stream::SecureStream;

/// The control connections that await their second socket, by their numbers.
type Halves = Mutex<HashMap<u64, Sender<SecureStream>>>;

/// `on_data` gets the fields of [`Greeting::Data`].
pub fn listen(
    listener: TcpListener,
    secret: Secret,
    on_control: impl Fn(Connection) + Send + Sync + 'static,
    on_data: impl Fn(SecureStream, u64, ConnectionKey, bool) + Send + Sync + 'static,
) -> io::Result<Acceptor> {
    let halves = Halves::default();
    // A caller whose connection is dropped here dials again, or gives its own error.
    Acceptor::start(listener, secret, move |mut stream, greeting| match greeting {
        Greeting::Data { group, key, encrypted } => on_data(stream, group, key, encrypted),
        Greeting::Control(caller) => _ = accept_control(stream, &caller, &halves).map(&on_control),
        Greeting::ControlBack(number) => {
            let first_half = halves.lock().remove(&number);
            if let Some(first_half) = first_half.filter(|_| stream.writer.send(&()).is_ok()) {
                let _ = first_half.send(stream);
            }
        }
        Greeting::Clock => {
            while stream.writer.send(&SystemTime::now()).is_ok()
                && stream.reader.receive::<()>().is_ok()
            {}
        }
    })
}

fn accept_control(
    mut first: SecureStream,
    caller: &Whereabouts,
    halves: &Halves,
) -> io::Result<Connection> {
    let (number, pid) = (random_id().map_err(io::Error::other)?, caller.local_pid());
    if pid.is_some() {
        first.writer.send(&(Whereabouts::own(), number))?;
        return Connection::new(first.reader, first.writer, pid);
    }
    let (sender, second) = crossbeam_channel::bounded(1);
    halves.lock().insert(number, sender);
    let answered = first.writer.send(&(Whereabouts::own(), number));
    let second =
        answered.and_then(|()| second.recv_timeout(handshake::DEADLINE).map_err(io::Error::other));
    halves.lock().remove(&number);
    Connection::new(first.reader, second?.writer, None)
}
