//! The sockets and the network that simulated engines share.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::datagram::FlowSeq;
use crate::group::wire::Message;
use crate::group::{
    Channel, GroupHost, GroupMetric, LEASE, MemberId, Peer, Reach, Subscribe, Verdict, Way,
};
use crate::reason::Loss;

pub const PORT: u16 = 5000;
pub const FABRIC_PACKET_BYTES: usize = 1024;
const ORIGIN: u32 = 17;

pub fn address(host: u8) -> IpAddr {
    [10, 0, 0, host].into()
}

pub fn channel() -> Channel {
    Channel {
        source: (address(0), 4000).into(),
        group: ([239, 1, 1, 1], PORT).into(),
        interface: 2,
    }
}

pub fn carrier_port(engine: usize) -> u16 {
    7000 + engine as u16
}

pub fn payload(number: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![number as u8; length];
    bytes[..8].copy_from_slice(&number.to_le_bytes());
    bytes
}

#[derive(Clone, Debug)]
pub enum Packet {
    Announcement(Vec<u8>),
    Message(Peer, Way, Vec<u8>),
    Fabric(u32, Vec<u8>),
}

impl Packet {
    pub fn bytes(&mut self) -> &mut Vec<u8> {
        let (Self::Announcement(bytes) | Self::Message(_, _, bytes) | Self::Fabric(_, bytes)) =
            self;
        bytes
    }
}

pub struct Socket {
    pub host: u8,
    pub holders: Vec<usize>,
    pub has_joined: bool,
    /// The last number under each live token, and when that was renewed.
    pub tokens: BTreeMap<u64, (u64, Instant)>,
    /// Since when its reader has left it full.
    pub full_since: Option<Instant>,
    pub last_number: Option<u64>,
    /// From the first routed datagram on.
    pub has_been_routed: bool,
    pub missed: u64,
    /// It has left, or been out of touch for a lease, so that nothing promises it every datagram.
    pub is_excused: bool,
}

impl Socket {
    pub fn take(&mut self, bytes: &[u8], is_routed: bool) {
        let number = u64::from_le_bytes(*bytes.first_chunk().expect("a datagram was cut short"));
        assert!(bytes == payload(number, bytes.len()), "a datagram was damaged");
        if let Some(last) = self.last_number.replace(number) {
            assert!(number > last, "{number} arrived twice or out of order");
            self.missed += if self.has_been_routed || is_routed { number - last - 1 } else { 0 };
        }
        self.has_been_routed |= is_routed;
    }
}

pub struct Network {
    pub random: fastrand::Rng,
    pub now: Instant,
    /// Each engine's host. Engine 0 sends.
    pub hosts: Vec<u8>,
    pub sockets: Vec<Socket>,
    /// By token, the sockets that the sender writes to itself.
    pub locals: BTreeMap<u64, usize>,
    pub in_flight: BTreeMap<(Instant, u64), (usize, Packet)>,
    /// By token, since when the sender has paused for a switch that it has not seen end.
    pub switches: BTreeMap<u64, Option<Instant>>,
    pub longest_switch: Duration,
    pub packets: u64,
    pub loss: f32,
    /// `None` if there is no fabric.
    pub fabric_loss: Option<f32>,
    pub jitter_micros: u64,
    pub cut_host: Option<u8>,
    pub stall_timeout: Duration,
    pub counts: BTreeMap<(usize, GroupMetric), u64>,
    /// Arbitrary bytes may stand for datagrams.
    pub is_fuzzed: bool,
}

impl Network {
    fn post(&mut self, from: usize, to: usize, loss: f32, packet: Packet) {
        let ends = [self.hosts[from], self.hosts[to]];
        let is_cut = self.cut_host.is_some_and(|host| ends.contains(&host));
        if ends[0] != ends[1] && (is_cut || self.random.f32() < loss) {
            return;
        }
        let copies = 1 + usize::from(self.random.f32() < loss / 4.0);
        for packet in std::iter::repeat_n(packet, copies) {
            let delay = Duration::from_micros(20 + self.random.u64(..=self.jitter_micros));
            self.packets += 1;
            self.in_flight.insert((self.now + delay, self.packets), (to, packet));
        }
    }

    pub fn is_live(&mut self, cookie: usize, token: u64, renews: bool) -> bool {
        let entry = self.sockets[cookie].tokens.get_mut(&token);
        entry.map(|(_, at)| *at = if renews { self.now } else { *at }).is_some()
    }

    pub fn expire_tokens(&mut self) {
        for socket in &mut self.sockets {
            let before = socket.tokens.len();
            socket.tokens.retain(|_, (_, at)| self.now - *at < LEASE);
            socket.is_excused |= socket.tokens.len() < before;
        }
    }

    pub fn total(&self, is_counted: impl Fn(usize, GroupMetric) -> bool) -> u64 {
        self.counts.iter().filter(|(key, _)| is_counted(key.0, key.1)).map(|(_, it)| it).sum()
    }
}

/// One engine's view.
pub struct Process {
    pub engine: usize,
    /// Those that it has yet to carry out.
    pub requests: Vec<Subscribe>,
    pub network: Rc<RefCell<Network>>,
}

impl Process {
    pub fn members(&self) -> Vec<MemberId> {
        let network = self.network.borrow();
        let held = network.sockets.iter().zip(0..).filter(|it| it.0.holders.contains(&self.engine));
        let joined = held.filter(|(socket, _)| socket.has_joined);
        joined.map(|(_, cookie)| MemberId { cookie, secret: !cookie }).collect()
    }

    /// Carries out a request, and says whether the token is then live.
    pub fn carry_out(&mut self, Subscribe { cookie, token, .. }: Subscribe) -> bool {
        let network = &mut *self.network.borrow_mut();
        let socket = &mut network.sockets[cookie as usize];
        if socket.has_joined {
            socket.tokens.entry(token).or_insert((1, network.now));
        }
        socket.has_joined
    }

    fn send_as(&mut self, port: u16, to: SocketAddr, way: Way, bytes: Vec<u8>) {
        let network = &mut *self.network.borrow_mut();
        let remote = (address(network.hosts[self.engine]), port).into();
        let engine = usize::from(to.port().wrapping_sub(carrier_port(0)));
        if engine < network.hosts.len() {
            let packet = Packet::Message(Peer { local: to.ip(), remote }, way, bytes);
            network.post(self.engine, engine, network.loss, packet);
        }
    }
}

impl GroupHost for Process {
    fn random(&mut self) -> u64 {
        self.network.borrow_mut().random.u64(1..)
    }

    fn count(&mut self, metric: GroupMetric, amount: u64) {
        let network = &mut *self.network.borrow_mut();
        let count = network.counts.entry((self.engine, metric)).or_default();
        *count = count.saturating_add(amount);
    }

    fn send(&mut self, to: Peer, way: Way, header: &[u8], payload: &[u8]) {
        if let Some((Message::Switch { token, .. }, _)) = Message::from_bytes(header) {
            let network = &mut *self.network.borrow_mut();
            network.switches.entry(token).or_insert(Some(network.now));
        }
        self.send_as(carrier_port(self.engine), to.remote, way, [header, payload].concat());
    }

    fn announce(&mut self, _: u64, bytes: &[u8]) {
        let network = &mut *self.network.borrow_mut();
        for engine in 1..network.hosts.len() {
            network.post(0, engine, network.loss, Packet::Announcement(bytes.to_vec()));
        }
    }

    fn reach(&mut self, _: u64, cookie: u64) -> Reach {
        let network = &mut *self.network.borrow_mut();
        match cookie < network.sockets.len() as u64 {
            true if network.random.bool() => Reach::Unknown,
            true => Reach::SharedMemory,
            false => Reach::Session,
        }
    }

    fn add_local(&mut self, _: u64, cookie: u64, token: u64) {
        self.network.borrow_mut().locals.insert(token, cookie as usize);
    }

    fn renew_local(&mut self, _: u64, token: u64) -> bool {
        let network = &mut *self.network.borrow_mut();
        network.locals.get(&token).copied().is_some_and(|it| network.is_live(it, token, true))
    }

    fn end_feed(&mut self, _: u64) {
        let network = &mut *self.network.borrow_mut();
        for (token, cookie) in std::mem::take(&mut network.locals) {
            network.sockets[cookie].tokens.remove(&token);
        }
    }

    fn send_from(&mut self, _: u64, to: SocketAddr, bytes: &[u8]) {
        let is_here = address(self.network.borrow().hosts[self.engine]) == to.ip();
        let way = if is_here { Way::Loopback } else { Way::Kernel };
        self.send_as(PORT, to, way, bytes.to_vec());
    }

    fn subscribe(&mut self, request: Subscribe) {
        self.requests.push(request);
    }

    fn is_subscribed(&mut self, cookie: u64, token: u64, renews: bool) -> bool {
        self.network.borrow_mut().is_live(cookie as usize, token, renews)
    }

    fn unsubscribe(&mut self, cookie: u64, token: u64) {
        self.network.borrow_mut().sockets[cookie as usize].tokens.remove(&token);
    }

    fn deliver(&mut self, cookie: u64, _: &Channel, at: FlowSeq, _: [u8; 2], it: &[u8]) -> Verdict {
        let network = &mut *self.network.borrow_mut();
        let socket = &mut network.sockets[cookie as usize];
        let Some((last, _)) = socket.tokens.get_mut(&at.flow) else { return Verdict::Left };
        match socket.full_since {
            _ if at.sequence <= *last || network.is_fuzzed => {}
            Some(since) if network.now - since < network.stall_timeout => return Verdict::Full,
            Some(_) => {
                *last = at.sequence;
                let stuck = GroupMetric::Lost(Loss::StallTimeout);
                *network.counts.entry((self.engine, stuck)).or_default() += 1;
            }
            None => {
                *last = at.sequence;
                socket.take(it, true);
            }
        }
        Verdict::Done
    }

    fn fabric(&mut self, _: IpAddr, _: &Channel, _: bool) -> Option<(u32, usize)> {
        self.network.borrow().fabric_loss.map(|_| (ORIGIN, FABRIC_PACKET_BYTES))
    }

    fn multicast(&mut self, _: &Channel, header: &[u8], payload: &[u8]) {
        assert!(header.len() + payload.len() <= FABRIC_PACKET_BYTES);
        let network = &mut *self.network.borrow_mut();
        for engine in 1..network.hosts.len() {
            let packet = Packet::Fabric(ORIGIN, [header, payload].concat());
            network.post(0, engine, network.fabric_loss.unwrap_or(1.0), packet);
        }
    }
}
