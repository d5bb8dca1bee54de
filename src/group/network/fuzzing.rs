//! The ways in for the fuzz targets. A test runs them on seeded noise too.

use std::io::Write;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use socket2::SockRef;

use crate::global::{Secret, handshake};
use crate::group::protocol::{
    Closure, Coordinator, Delivery, Event, Limits, Machine, Node, ProcessId,
};
use crate::health::{Health, JobRanks, Waits};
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
    fn feed(machine: &mut impl Machine, bytes: &mut &[u8], now: Duration) -> Option<()> {
        let (kind, id) = take::<(u8, u8)>(bytes)?;
        machine.set_time(now);
        machine.handle(match kind % 8 {
            0 => Event::Accepted(u64::from(id) + 1),
            1 => Event::Closed(id.into(), Closure::Ended),
            2 => Event::Closed(id.into(), Closure::Broken(String::new())),
            _ => Event::Received(id.into(), take(bytes)?),
        });
        machine.advance();
        machine.take_actions();
        Some(())
    }
    if let Some(head) = bytes.get(..size_of::<Envelope>()) {
        let envelope: Envelope = bytemuck::pod_read_unaligned(head);
        assert!(!envelope.signature.to_string().is_empty());
    }
    let times = || (0..).map(|step| step * Duration::from_millis(300));
    let (mut coordinator, mut rest) =
        (Coordinator::new(ProcessId { pid: 1, nonce: 1 }, None), bytes);
    times().find(|&now| feed(&mut coordinator, &mut rest, now).is_none());

    let Some(request) = take(&mut bytes) else { return };
    let limit = Duration::from_secs(5);
    let mut node = Node::new(request, 0, limit, Limits { join: limit, call: limit });
    let health = Health::new(0, &[Rank(0)], JobRanks::default(), Arc::new(Waits::new(0)));
    for now in times() {
        if feed(&mut node, &mut bytes, now).is_none() {
            return;
        }
        for delivery in node.take_deliveries() {
            match delivery {
                Delivery::Notice(_, notice) => _ = health.note(&notice),
                Delivery::Waits(news) => health.waits.note(&news),
                Delivery::Missing(..) | Delivery::Inquiry => {}
            }
        }
        let _ = health.fault().or(health.failure(1)).map(|error| error.to_string());
    }
}

#[test]
fn noise_is_refused_without_a_panic() {
    use rand::{RngExt, SeedableRng};
    let mut rng = rand_pcg::Pcg64Mcg::seed_from_u64(1);
    for length in 0..200 {
        let noise = Vec::from_iter((0..length).map(|_| rng.random_range(0..4_u8)));
        handshake(&[&b"burnccl\x05"[..length.min(8)], &noise].concat());
        frame(&noise);
    }
}
