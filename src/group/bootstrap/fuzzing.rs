//! The ways in for the fuzz targets. A test runs them on seeded noise too.

use std::io::Write;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::LazyLock;
use std::time::Duration;

use socket2::SockRef;

use super::coordinator::CoordinatorState;
use super::membership;
use super::protocol::{Greeting, ToNode};
use crate::global::{Secret, handshake};
use crate::group::election::NodeStatus;
use crate::health::Health;
use crate::link::Envelope;
use crate::rank::Rank;

static LISTENER: LazyLock<TcpListener> =
    LazyLock::new(|| TcpListener::bind("127.0.0.1:0").unwrap());

fn accept() -> TcpStream {
    let socket = LISTENER.accept().unwrap().0;
    // Closing then leaves no port in use.
    SockRef::from(&socket).set_linger(Some(Duration::ZERO)).unwrap();
    socket
}

fn say(mut socket: &TcpStream, bytes: &[u8]) {
    let _ = socket.write_all(&bytes[..bytes.len().min(16 << 10)]);
    let _ = socket.shutdown(Shutdown::Write);
}

/// A stranger says `bytes` as the client, as the callee, and in place of an encrypted record.
pub fn handshake(bytes: &[u8]) {
    let (address, secret) = (LISTENER.local_addr().unwrap(), Secret::new("unknown to the fuzzer"));
    let dial = || handshake::dial(address, &secret, handshake::DEADLINE);
    let stranger = TcpStream::connect(address).unwrap();
    say(&stranger, bytes);
    assert!(handshake::answer(accept(), &secret).is_err());
    std::thread::scope(|scope| {
        let (client, stranger) = (scope.spawn(dial), accept());
        say(&stranger, bytes);
        assert!(client.join().unwrap().is_err());

        let (client, mut callee) =
            (scope.spawn(dial), handshake::answer(accept(), &secret).unwrap());
        let client = client.join().unwrap().unwrap();
        say(client.socket(), bytes);
        assert!(callee.reader.receive::<()>().is_err());
    });
}

/// Those who know the secret send `bytes`, as a series of messages of every kind.
pub fn frame(mut bytes: &[u8]) {
    fn take<T: serde::de::DeserializeOwned>(bytes: &mut &[u8]) -> Option<T> {
        postcard::take_from_bytes(bytes).map(|(message, rest)| (*bytes = rest, message).1).ok()
    }
    let (mut coordinator, health, mut clients) =
        (CoordinatorState::default(), Health::new(&[Rank(0)]), 0..);
    let mut next = |bytes: &mut &[u8]| {
        let (kind, client) = take::<(u8, u8)>(bytes)?;
        let replies = match kind % 6 {
            0 => match take(bytes)? {
                Greeting::Join(request) => coordinator.join(clients.next()?, *request),
                Greeting::Status => coordinator
                    .meetings()
                    .flat_map(|it| (it.describe(&Default::default()), it.inquire()).1)
                    .collect(),
            },
            1 => coordinator.receive(client.into(), take(bytes)?),
            2 => coordinator.disconnect(client.into(), String::new()),
            3 => vec![(0, take(bytes)?)],
            4 => take::<NodeStatus>(bytes).map(|_| Vec::new())?,
            _ => {
                let envelope: Envelope =
                    bytemuck::pod_read_unaligned(bytes.split_off(..size_of::<Envelope>())?);
                assert!(!envelope.signature.to_string().is_empty());
                Vec::new()
            }
        };
        for (_, reply) in replies {
            match reply {
                ToNode::Roster(node, roster) => _ = membership::is_valid(&roster, node),
                ToNode::Notice(notice) => _ = health.note(&notice),
                _ => {}
            }
        }
        Some(())
    };
    while next(&mut bytes).is_some() {
        let _ = health.fault().or(health.failure(1)).map(|error| error.to_string());
    }
}

#[test]
fn noise_is_refused_without_a_panic() {
    use rand::{Rng, SeedableRng};
    let mut rng = rand_pcg::Pcg64Mcg::seed_from_u64(1);
    for length in 0..200 {
        let noise = Vec::from_iter((0..length).map(|_| rng.random_range(0..4_u8)));
        handshake(&[&b"burnccl\x03"[..length.min(8)], &noise].concat());
        frame(&noise);
    }
}
