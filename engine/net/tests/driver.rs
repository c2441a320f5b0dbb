//! The driver and the TCP link over loopback, under sockets that are only lists.

use std::io::{self, IoSlice};
use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use keelgram_net::{Shards, Sockets};
use keelgram_ops::settings::{self, LinkChoice, RailChoice, Settings};
use keelgram_proto::{
    Backlog, Delivery, Envelope, FlowAddrs, FlowSeq, Inlet, Inquiry, Kind, LinkKind, Located,
    SendError, SendPolicy,
};

const SEND_LIMIT: usize = 64 << 10;
const PATIENCE: Duration = Duration::from_secs(30);

/// The ports that are routed.
static PORTS: Mutex<Vec<Arc<Port>>> = Mutex::new(Vec::new());

static SHARDS: LazyLock<Shards<Ports>> = LazyLock::new(|| {
    let discovery_port = Port::plain().address().port();
    settings::install(Settings {
        links: vec![LinkChoice::Tcp],
        rails: vec![RailChoice::Interface("lo".into())],
        discovery_port,
        discovery_timeout: PATIENCE,
        stall_timeout: None,
        ..Settings::default()
    });
    Shards::new(|_| Ports)
});

struct Port {
    kernel: UdpSocket,
    delivered: Mutex<Vec<Vec<u8>>>,
    is_full: AtomicBool,
    is_slow_to_locate: AtomicBool,
    locatings: AtomicU32,
}

impl Port {
    fn plain() -> Arc<Self> {
        let kernel = UdpSocket::bind("127.0.0.1:0").unwrap();
        kernel.set_read_timeout(Some(PATIENCE)).unwrap();
        let (delivered, is_full, is_slow_to_locate, locatings) = Default::default();
        Arc::new(Self { kernel, delivered, is_full, is_slow_to_locate, locatings })
    }

    fn routed() -> Arc<Self> {
        let port = Self::plain();
        PORTS.lock().unwrap().push(Arc::clone(&port));
        port
    }

    fn find(address: SocketAddr) -> Option<Arc<Self>> {
        PORTS.lock().unwrap().iter().find(|port| port.address() == address).cloned()
    }

    fn address(&self) -> SocketAddr {
        self.kernel.local_addr().unwrap()
    }

    fn send(self: &Arc<Self>, to: &Self, payload: &[u8]) -> Result<(), SendError> {
        let (source, destination) = (self.address(), to.address());
        let envelope = Envelope { kind: Kind::Udp, source, destination, tos: 0, ttl: 64 };
        SHARDS.first().send(self, &envelope, &[IoSlice::new(payload)]).unwrap()
    }

    fn delivered(&self) -> Vec<Vec<u8>> {
        self.delivered.lock().unwrap().clone()
    }
}

struct Ports;

impl Sockets for Ports {
    type Socket = Arc<Port>;
    type InboundRoute = Arc<Port>;

    fn cookie(port: &Arc<Port>) -> u64 {
        port.address().port().into()
    }

    fn secret(port: &Arc<Port>, _: impl FnMut() -> u64) -> [u64; 2] {
        [Self::cookie(port); 2]
    }

    fn send_limit(_: &Arc<Port>) -> usize {
        SEND_LIMIT
    }

    fn send_policy(_: &Arc<Port>, _: FlowAddrs) -> SendPolicy {
        SendPolicy::default()
    }

    fn backlog(port: &Arc<Port>) -> Backlog {
        Backlog { is_stalled: port.is_full.load(SeqCst), ..Backlog::default() }
    }

    fn is_reader_unseen(_: &Arc<Port>) -> bool {
        false
    }

    fn has_kernel_backlog(_: &Arc<Port>) -> bool {
        false
    }

    fn send_from(port: &Arc<Port>, envelope: &Envelope, bytes: &[u8]) -> io::Result<()> {
        port.kernel.send_to(bytes, envelope.destination).map(drop)
    }

    fn serves(&self, _: &Arc<Port>) -> bool {
        true
    }

    fn unread_bytes(&self) -> usize {
        0
    }

    fn has_rds(&self) -> bool {
        false
    }

    fn on_connected(&self) {}

    fn locate(&self, inquiry: &Inquiry, _: bool) -> Located<Arc<Port>, Arc<Port>> {
        let Some(port) = Port::find(inquiry.addrs.destination) else { return Located::Unrouted };
        port.locatings.fetch_add(1, SeqCst);
        wait_until(|| !port.is_slow_to_locate.load(SeqCst));
        Located::Here(Inlet { route: Arc::clone(&port), socket: port })
    }

    fn is_current(_: &mut Arc<Port>) -> bool {
        true
    }

    fn renew(port: &mut Arc<Port>, found: Arc<Port>) -> bool {
        Arc::ptr_eq(port, &found)
    }

    fn deliver(
        port: &mut Arc<Port>,
        _: [u8; 2],
        _: FlowSeq,
        _: LinkKind,
        bytes: &[u8],
    ) -> Delivery {
        port.delivered.lock().unwrap().push(bytes.to_vec());
        Delivery::Accepted { stalled: port.is_full.load(SeqCst) }
    }

    fn hand_to_kernel(_: &Arc<Port>, _: u64) -> u64 {
        0
    }
}

fn wait_until(mut is_done: impl FnMut() -> bool) {
    let began = Instant::now();
    while !is_done() {
        assert!(began.elapsed() < PATIENCE);
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn the_background_thread_finishes_a_burst_that_the_sender_leaves_behind() {
    let (sender, receiver) = (Port::routed(), Port::routed());
    let burst: Vec<_> = (0..200).map(|number| vec![number; number.into()]).collect();
    burst.iter().for_each(|payload| sender.send(&receiver, payload).unwrap());
    wait_until(|| receiver.delivered().len() >= burst.len());
    assert_eq!(receiver.delivered(), burst);
    wait_until(|| SHARDS.first().unacknowledged_bytes(Ports::cookie(&sender), usize::MAX) == 0);
}

#[test]
fn a_full_socket_stalls_its_sender_until_it_has_room() {
    let (sender, receiver) = (Port::routed(), Port::routed());
    receiver.is_full.store(true, SeqCst);
    wait_until(|| sender.send(&receiver, b"early") == Err(SendError::Stalled));
    receiver.is_full.store(false, SeqCst);
    SHARDS.first().announce_room();
    wait_until(|| sender.send(&receiver, b"late").is_ok());
    wait_until(|| receiver.delivered().last().is_some_and(|last| last == b"late"));
}

#[test]
fn what_was_queued_for_a_plain_socket_goes_through_the_kernel() {
    let (sender, receiver, mut room) = (Port::routed(), Port::plain(), [0; 16]);
    sender.send(&receiver, b"plain").unwrap();
    let (bytes, source) = receiver.kernel.recv_from(&mut room).unwrap();
    assert_eq!((&room[..bytes], source), (&b"plain"[..], sender.address()));
}

#[test]
fn datagrams_flow_while_the_kernel_is_slow_to_locate_another_socket() {
    let [sender, receiver, slow] = [(); 3].map(|()| Port::routed());
    let carry = |payload: &[u8]| {
        sender.send(&receiver, payload).unwrap();
        wait_until(|| {
            SHARDS.first().progress();
            receiver.delivered().last().is_some_and(|last| last == payload)
        });
    };
    carry(b"before");
    slow.is_slow_to_locate.store(true, SeqCst);
    sender.send(&slow, b"patient").unwrap();
    wait_until(|| slow.locatings.load(SeqCst) > 0);
    carry(b"meanwhile");
    assert!(slow.delivered().is_empty());
    slow.is_slow_to_locate.store(false, SeqCst);
    wait_until(|| slow.delivered() == [b"patient"]);
}
