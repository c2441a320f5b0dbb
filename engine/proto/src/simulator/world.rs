//! Processes on hosts, and the clock that drives them.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::io::IoSlice;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use ipnet::IpNet;

use super::ledger::Outcome;
use super::machine::{Datagram, Kernels, Process, Route, Socket};
use super::network::{Adapter, Item, Network, RAILS, VIRTUAL, address, place};
use crate::context::Owner;
use crate::datagram::{Kind, MAX_MESSAGE_BYTES};
use crate::endpoint::Internals;
use crate::link::{ChannelId, Event, LinkKind};
use crate::wire::control::Control;
use crate::wire::greeting::Role;
use crate::wire::{Field, FlowAddrs, Listener};
use crate::{Config, Endpoint, Inquiry, Limits, LocalNetwork, Located, Metric, SendError};

pub const DISCOVERY_PORT: u16 = 6556;

/// A mechanism that is put out of action, to show that the checks notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sabotage {
    None,
    /// A new connection takes all that was in flight for delivered.
    Resend,
    /// Inboxes do not remember what a flow has delivered.
    DuplicateSuppression,
    /// A new connection is not told of stalled ports.
    StallReplay,
}

pub struct Node {
    pub host: usize,
    pub endpoint: Endpoint<Process>,
    pub is_alive: bool,
    pub is_stopped: bool,
    mail: Vec<Mail>,
    /// The kernel's, each with the time at which the endpoint gets it.
    answers: Vec<(Instant, Inquiry, Located<Route, Rc<Socket>>)>,
}

enum Mail {
    Datagram(Datagram),
    Unreachable(SocketAddr),
}

impl Node {
    fn deadline(&self) -> Option<Instant> {
        self.answers.iter().map(|answer| answer.0).chain(self.endpoint.deadline()).min()
    }

    fn read_mail(&mut self) {
        for letter in std::mem::take(&mut self.mail) {
            match letter {
                Mail::Datagram(Datagram { from, to, bytes }) => {
                    self.endpoint.handle_discovery(from, to.ip(), &bytes)
                }
                Mail::Unreachable(destination) => self.endpoint.handle_unreachable(destination),
            }
        }
    }
}

pub struct Stream {
    pub process: usize,
    pub origin: Rc<Socket>,
    pub addrs: FlowAddrs,
}

pub struct World {
    pub network: Network,
    pub kernels: Rc<RefCell<Kernels>>,
    /// For the processes started from now on.
    pub config: Config,
    pub nodes: Vec<Node>,
    pub streams: Vec<Stream>,
    /// By host and rail.
    pub pulled_cables: BTreeSet<(usize, usize)>,
    pub removed_adapters: BTreeSet<(usize, usize)>,
    pub datagram_loss_percent: u8,
    /// The most that is added to each datagram's way, as when an endpoint is slow to answer.
    pub datagram_delay: Duration,
    pub sends_icmp: bool,
    /// The least time that an inquiry takes.
    pub kernel_delay: Duration,
    /// If present, decides how much longer each takes, and when routes into sockets go stale.
    pub slow_kernels: Option<fastrand::Rng>,
    /// Whether hosts drop UDP that comes by another rail than its source's, as `rp_filter` can.
    pub filters_paths: bool,
    /// Every UDP datagram sent, if a test asks for it.
    pub datagram_capture: Option<Vec<Datagram>>,
    pub sends_left_in_line: u64,
    pub sabotage: Sabotage,
    datagrams: BTreeMap<(Instant, u64), Datagram>,
    last_number: u64,
    started_at: Instant,
    is_traced: bool,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let network = Network::new(seed);
        let config = Config {
            seed: [0; 32],
            key: Vec::new(),
            links: vec![LinkKind::Verbs, LinkKind::Tcp],
            rails_are_ranked: false,
            peers: None,
            discovery_port: DISCOVERY_PORT,
            private_port: 0,
            fallback: true,
            discovery_timeout: Duration::from_millis(250),
            stall_timeout: None,
            heartbeat: Duration::from_millis(50),
            idle_timeout: Some(Duration::from_secs(60)),
            segment_bytes: 16 << 10,
            limits: Limits { window_bytes: 48 << 10, ..Limits::default() },
        };
        Self {
            started_at: network.now,
            network,
            kernels: Rc::new(Kernels { is_judged: true, ..Kernels::default() }.into()),
            config,
            nodes: Vec::new(),
            streams: Vec::new(),
            pulled_cables: BTreeSet::new(),
            removed_adapters: BTreeSet::new(),
            datagram_loss_percent: 0,
            datagram_delay: Duration::ZERO,
            sends_icmp: true,
            kernel_delay: Duration::ZERO,
            slow_kernels: None,
            filters_paths: false,
            datagram_capture: None,
            sends_left_in_line: 0,
            sabotage: Sabotage::None,
            datagrams: BTreeMap::new(),
            last_number: 0,
            is_traced: std::env::var_os("SIMULATOR_TRACE").is_some(),
        }
    }

    pub fn trace(&self, text: std::fmt::Arguments<'_>) {
        if self.is_traced {
            println!("{:>12.6} {text}", (self.network.now - self.started_at).as_secs_f64());
        }
    }

    fn number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub fn start(&mut self, host: usize) -> usize {
        let id = self.nodes.len();
        let mut config = Config { private_port: 30_000 + id as u16, ..self.config.clone() };
        self.network.random.fill(&mut config.seed);
        let process = Process {
            id,
            private_port: config.private_port,
            kernels: self.kernels.clone(),
            counters: BTreeMap::new(),
            notices: Vec::new(),
        };
        let endpoint = Endpoint::new(config, process, self.network.now);
        self.nodes.push(Node {
            host,
            endpoint,
            is_alive: true,
            is_stopped: false,
            mail: Vec::new(),
            answers: Vec::new(),
        });
        self.follow_rails(host);
        id
    }

    /// As `SIGKILL` would. Sockets that `outlive` it have another holder.
    pub fn kill(&mut self, id: usize, outlive: bool) {
        self.nodes[id].is_alive = false;
        self.network.listeners.retain(|_, process| *process != id);
        for channel in self.network.channels(|end| end.process == id) {
            self.network.close(channel);
        }
        self.kernels.borrow_mut().sockets.retain(|_, socket| outlive || socket.process.get() != id);
    }

    pub fn bind(&mut self, id: usize, kind: Kind, rail: usize, port: u16) -> Rc<Socket> {
        let host = self.nodes[id].host;
        let socket =
            Rc::new(Socket::new(self.number(), kind, (address(host, rail), port).into(), id));
        self.kernels.borrow_mut().sockets.insert((host, kind, port), socket.clone());
        socket
    }

    pub fn close(&mut self, socket: &Socket) {
        let id = socket.process.get();
        let key = (self.nodes[id].host, socket.kind, socket.address.port());
        self.act(id, |endpoint| endpoint.handle_socket_closed(socket.cookie));
        self.kernels.borrow_mut().sockets.remove(&key);
    }

    pub fn stream(&mut self, origin: &Rc<Socket>, destination: SocketAddr) -> usize {
        let addrs = FlowAddrs { kind: origin.kind, source: origin.address, destination };
        self.streams.push(Stream { process: origin.process.get(), origin: origin.clone(), addrs });
        self.kernels.borrow_mut().ledger.streams.push(Vec::new());
        self.streams.len() - 1
    }

    pub fn send(&mut self, stream: usize, length: usize) -> Result<(), SendError> {
        let Stream { process, ref origin, addrs } = self.streams[stream];
        let (origin, payload) =
            (origin.clone(), self.kernels.borrow_mut().ledger.draft(stream, length));
        let (front, back) = payload.split_at(if length % 4 == 3 { 3 } else { payload.len() });
        let parts = &[front, back].map(IoSlice::new)[..if back.is_empty() { 1 } else { 2 }];
        let links = &mut Adapter { network: &mut self.network, process, link: LinkKind::Tcp };
        let endpoint = &mut self.nodes[process].endpoint;
        endpoint.set_time(links.network.now);
        let result = endpoint.sending().send(&origin, &addrs.plain_envelope(), parts, links);
        self.sends_left_in_line += u64::from(endpoint.has_output());
        self.act(process, |_| ());
        if result.is_err() {
            self.kernels.borrow_mut().ledger.streams[stream].pop();
        }
        result
    }

    pub fn outcomes(&self, stream: usize, outcome: Outcome) -> u64 {
        self.kernels.borrow().ledger.count(stream, outcome)
    }

    pub fn counted(&self, id: usize, metric: Metric) -> u64 {
        self.counted_where(id, |each| each == metric)
    }

    pub fn counted_where(&self, id: usize, is_wanted: impl Fn(Metric) -> bool) -> u64 {
        let counters = self.nodes[id].endpoint.host().counters.iter();
        counters.filter(|(metric, _)| is_wanted(**metric)).map(|(_, count)| count).sum()
    }

    pub fn lost(&self, id: usize) -> u64 {
        self.counted_where(id, |metric| matches!(metric, Metric::Lost(_)))
    }

    /// Starts or ends silent loss of what a host sends and of what it receives on a rail.
    pub fn cut(&mut self, host: usize, rail: usize, ways: [bool; 2], is_starting: bool) {
        let cut = self.network.cuts.entry((host, rail)).or_default();
        for (count, _) in cut.iter_mut().zip(ways).filter(|(_, is_cut)| *is_cut) {
            *count = if is_starting { *count + 1 } else { *count - 1 };
        }
    }

    /// Takes out a rail's cable or its adapter, or puts it back. Says whether that was a change.
    pub fn unplug(&mut self, host: usize, rail: usize, is_cable: bool, is_out: bool) -> bool {
        let set = if is_cable { &mut self.pulled_cables } else { &mut self.removed_adapters };
        let is_change = if is_out { set.insert((host, rail)) } else { set.remove(&(host, rail)) };
        if is_change {
            self.cut(host, rail, [is_cable; 2], is_out);
            self.follow_rails(host);
        }
        is_change
    }

    /// Brings a host's listeners, channels and endpoints in line with its cables and adapters.
    pub fn follow_rails(&mut self, host: usize) {
        let is_usable = |link, rail| {
            !self.pulled_cables.contains(&(host, rail))
                && (link == LinkKind::Tcp || !self.removed_adapters.contains(&(host, rail)))
        };
        let stranded = self
            .network
            .channels(|end| place(end.local).0 == host && !is_usable(end.link, place(end.local).1));
        stranded.into_iter().for_each(|channel| self.network.fail(channel));
        self.network.listeners.retain(|(_, listener), _| place(listener.ip()).0 != host);
        let subnet = |rail| IpNet::new(address(host, rail), 24).unwrap();
        let mut localities = Vec::new();
        for (id, node) in
            self.nodes.iter().enumerate().filter(|(_, node)| node.host == host && node.is_alive)
        {
            let mut locality = LocalNetwork {
                addresses: (0..RAILS).chain([VIRTUAL]).map(subnet).collect(),
                rails: (0..RAILS).map(|rail| address(host, rail)).collect(),
                listeners: Vec::new(),
            };
            for &link in &node.endpoint.config().links {
                if link == LinkKind::Shm {
                    let address = SocketAddr::new(address(host, VIRTUAL), 20_000 + id as u16);
                    self.network.listeners.insert((link, address), id);
                    self.network.shared_directory.insert(node.endpoint.id(), address);
                    self.kernels.borrow_mut().shared_directory.push(node.endpoint.id());
                    continue;
                }
                for rail in (0..RAILS).filter(|rail| is_usable(link, *rail)) {
                    let address = SocketAddr::new(address(host, rail), 20_000 + id as u16);
                    locality.listeners.push(Listener { link, address });
                    self.network.listeners.insert((link, address), id);
                }
            }
            localities.push((id, locality));
        }
        for (id, locality) in localities {
            self.act(id, |endpoint| endpoint.set_network(locality));
        }
    }

    /// Calls an endpoint as a driver would, and checks that its memory is within bounds.
    pub fn act<R>(&mut self, id: usize, work: impl FnOnce(&mut Endpoint<Process>) -> R) -> R {
        let endpoint = &mut self.nodes[id].endpoint;
        endpoint.set_time(self.network.now);
        let result = work(endpoint);
        self.answer_inquiries(id);
        let endpoint = &mut self.nodes[id].endpoint;
        endpoint.transmit(&mut Adapter {
            network: &mut self.network,
            process: id,
            link: LinkKind::Tcp,
        });
        let Internals { cx, sessions, acceptor, .. } = endpoint.internals();
        let limits = cx.config.limits;
        assert!(cx.send_memory.charged_bytes() <= limits.send_bytes + 2 * MAX_MESSAGE_BYTES);
        assert!(cx.receive_memory.reassembly_bytes() <= limits.reassembly_bytes);
        assert!(sessions.len() <= limits.sessions);
        assert!(!cx.has_events(), "an event was left undispatched");
        let outgoing: usize = sessions.iter().map(|session| 1 + session.calls()).sum();
        assert!(cx.channels.len() <= 2 * (outgoing + acceptor.len()) + cx.channels.closing());
        if self.is_traced {
            for notice in std::mem::take(&mut endpoint.host_mut().notices) {
                self.trace(format_args!("process {id}: {notice:?}"));
            }
        }
        for datagram in std::mem::take(&mut self.kernels.clone().borrow_mut().outgoing) {
            self.inject(datagram);
        }
        result
    }

    /// Asks the kernel what the endpoint wants to know, and gives it the answers that are due.
    fn answer_inquiries(&mut self, id: usize) {
        let (Node { endpoint, answers, .. }, now) = (&mut self.nodes[id], self.network.now);
        loop {
            for inquiry in endpoint.take_inquiries() {
                let slowness = self.slow_kernels.as_mut().map_or(0, |random| random.u64(..300));
                let due = now + self.kernel_delay + Duration::from_micros(slowness);
                answers.push((due, inquiry, endpoint.host().locate(&inquiry)));
            }
            let Some((_, inquiry, located)) = answers.extract_if(.., |it| it.0 <= now).next()
            else {
                return;
            };
            endpoint.handle_located(inquiry, located);
        }
    }

    pub fn inject(&mut self, datagram: Datagram) {
        self.datagram_capture.iter_mut().for_each(|capture| capture.push(datagram.clone()));
        if self.network.random.u8(0..100) >= self.datagram_loss_percent {
            let slowness = self.datagram_delay / 100 * self.network.random.u32(50..=100);
            let key = (self.network.now + self.network.delay() + slowness, self.number());
            self.datagrams.insert(key, datagram);
        }
    }

    pub fn run_for(&mut self, time: Duration) {
        self.run_until(time, |_| false);
    }

    /// Says whether `is_done` came true within `limit`.
    pub fn run_until(&mut self, limit: Duration, is_done: impl Fn(&Self) -> bool) -> bool {
        let end = self.network.now + limit;
        loop {
            while (0..self.nodes.len()).filter(|id| self.run_process(*id)).count() > 0 {}
            if is_done(self) || self.network.now == end {
                return is_done(self);
            }
            let running = self.nodes.iter().filter(|node| node.is_alive && !node.is_stopped);
            let datagram = self.datagrams.first_key_value().map(|((at, _), _)| *at);
            let deadlines = running.map(Node::deadline);
            let next = deadlines.chain([datagram, self.network.next_step()]).flatten().min();
            self.network.now = next.unwrap_or(end).clamp(self.network.now, end);
            self.network.step();
            while let Some(entry) =
                self.datagrams.first_entry().filter(|entry| entry.key().0 <= self.network.now)
            {
                let datagram = entry.remove();
                self.land(datagram);
            }
        }
    }

    fn listener(&mut self, at: SocketAddr) -> Option<&mut Node> {
        let mut nodes = self
            .nodes
            .iter_mut()
            .rev()
            .filter(|node| node.is_alive && node.host == place(at.ip()).0);
        nodes
            .find(|node| [DISCOVERY_PORT, node.endpoint.config().private_port].contains(&at.port()))
    }

    fn land(&mut self, datagram: Datagram) {
        let Datagram { from, to, .. } = datagram;
        let is_filtered = self.filters_paths && place(from.ip()).1 != place(to.ip()).1;
        if is_filtered || !self.network.passes(from.ip(), to.ip()) {
            return;
        }
        let is_refusal_heard = self.sends_icmp && self.network.passes(to.ip(), from.ip());
        if let Some(node) = self.listener(to) {
            node.mail.push(Mail::Datagram(datagram));
        } else if let Some(node) = self.listener(from).filter(|_| is_refusal_heard) {
            node.mail.push(Mail::Unreachable(to));
        }
    }

    /// Gives a process all that waits for it, and says whether there was anything.
    fn run_process(&mut self, id: usize) -> bool {
        let node = &mut self.nodes[id];
        if !node.is_alive || node.is_stopped {
            return false;
        }
        let items = self.network.arrived.remove(&id).unwrap_or_default();
        let doors: Vec<_> = self
            .kernels
            .borrow_mut()
            .doors
            .extract_if(.., |(socket, _)| socket.process.get() == id)
            .collect();
        let is_due = node.deadline().is_some_and(|at| at <= self.network.now);
        if node.mail.is_empty() && items.is_empty() && doors.is_empty() && !is_due {
            return false;
        }
        node.endpoint.set_time(self.network.now);
        if self.slow_kernels.as_mut().is_some_and(|random| random.u8(..4) == 0) {
            self.kernels.borrow().sockets.values().for_each(|it| it.changes.update(|it| it + 1));
        }
        items.into_iter().for_each(|(channel, item)| self.report(id, channel, item));
        self.nodes[id].read_mail();
        self.act(id, |endpoint| {
            doors.iter().for_each(|(socket, query)| endpoint.handle_relayed(socket, query));
            endpoint.handle_timers();
        });
        true
    }

    fn report(&mut self, id: usize, channel: ChannelId, mut item: Item) {
        let Some(end) = self.network.ends.get(&channel) else { return };
        let (link, local, peer) = (end.link, end.local, end.remote.ip());
        if let Item::Packet(bytes) = &mut item {
            self.network.consume(channel, bytes.len());
            if self.tamper(id, link, channel, bytes).is_none() {
                return;
            }
        }
        if matches!(item, Item::Reject(_) | Item::End(_)) {
            self.trace(format_args!("process {id}: {link:?} {local} to {peer}: {item:?}"));
            self.network.ends.remove(&channel);
        }
        let event = match &item {
            Item::Request(greeting) => Event::Requested { channel, local, peer, greeting },
            Item::Accept(greeting) => Event::Established { channel, greeting },
            Item::Reject(greeting) => Event::Rejected { channel, greeting },
            Item::Packet(bytes) => Event::Packet { channel, bytes },
            Item::Acknowledgement(value) => Event::Acknowledged { channel, value: *value },
            Item::Writable => Event::Writable { channel },
            Item::End(why) => Event::Ended { channel, why: *why },
            Item::Heartbeat => return,
        };
        if self.nodes[id].endpoint.follows_proof(link, &event) {
            self.nodes[id].read_mail();
        }
        self.nodes[id].endpoint.handle_link_event(link, event);
        self.answer_inquiries(id);
    }

    /// Applies the sabotage to a packet. `None` drops it.
    fn tamper(
        &mut self,
        id: usize,
        link: LinkKind,
        channel: ChannelId,
        bytes: &mut Vec<u8>,
    ) -> Option<()> {
        let Internals { cx, sessions, .. } = self.nodes[id].endpoint.internals();
        let Some((owner, Role::Control)) = cx.channels.owner(link, channel) else {
            return Some(());
        };
        let is_up = matches!(owner, Owner::Session(id) if sessions[id].is_up());
        let control = Control::decode(bytes);
        self.trace(format_args!("process {id}: {owner:?} hears {control:?}"));
        let Owner::Session(_) = owner else { return Some(()) };
        match (self.sabotage, control) {
            (Sabotage::StallReplay, Some(Control::Stall { .. })) if !is_up => {
                return None;
            }
            (Sabotage::Resend, Some(Control::Resume { connection, segment_bytes, .. })) => {
                *bytes = Control::Resume { connection, packets: u64::MAX, segment_bytes }
                    .encode()
                    .to_vec();
            }
            _ => {}
        }
        Some(())
    }
}
