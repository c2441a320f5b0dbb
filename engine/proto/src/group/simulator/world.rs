//! One sender and its members, stepped on a virtual clock.

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::io::IoSlice;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::network::{self, Network, Packet, Process, Socket, address, carrier_port, channel};
use crate::group::wire::Message;
use crate::group::{Announcement, GroupConfig, Groups, Wait};

const DISCOVERY_TIMEOUT: Duration = Duration::from_millis(250);
pub const FEED: u64 = 99;
pub const STALL_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Engine {
    pub groups: Groups<Process>,
    /// While it is stopped, what comes waits here.
    pub backlog: Option<Vec<Packet>>,
}

pub struct World {
    network: Rc<RefCell<Network>>,
    /// `None` once dead.
    pub engines: Vec<Option<Engine>>,
    pub sent: u64,
    traces_since: Option<Instant>,
    /// What a test does to each packet before it arrives. False drops it.
    pub meddle: fn(&mut Packet) -> bool,
}

impl World {
    /// `hosts` has each member engine's. Host 0 is the sender's.
    pub fn new(seed: u64, hosts: &[u8]) -> Self {
        let (now, hosts) = (Instant::now(), [&[0], hosts].concat());
        let engines = 0..hosts.len();
        let network = Rc::new(RefCell::new(Network {
            random: fastrand::Rng::with_seed(seed),
            now,
            hosts,
            sockets: Vec::new(),
            locals: BTreeMap::new(),
            in_flight: BTreeMap::new(),
            switches: BTreeMap::new(),
            longest_switch: DISCOVERY_TIMEOUT,
            packets: 0,
            loss: 0.0,
            fabric_loss: None,
            jitter_micros: 0,
            cut_host: None,
            stall_timeout: STALL_TIMEOUT,
            counts: BTreeMap::new(),
            is_fuzzed: false,
        }));
        let start = |engine| {
            let config = GroupConfig {
                carrier_port: carrier_port(engine),
                discovery_timeout: DISCOVERY_TIMEOUT,
                stall_timeout: Some(STALL_TIMEOUT),
            };
            let process = Process { engine, requests: Vec::new(), network: Rc::clone(&network) };
            Some(Engine { groups: Groups::new(config, process, now), backlog: None })
        };
        Self {
            engines: engines.map(start).collect(),
            network,
            sent: 0,
            traces_since: std::env::var_os("SIMULATOR_TRACE").map(|_| now),
            meddle: |_| true,
        }
    }

    pub fn network(&self) -> RefMut<'_, Network> {
        self.network.borrow_mut()
    }

    pub fn now(&self) -> Instant {
        self.network.borrow().now
    }

    pub fn trace(&self, line: impl FnOnce() -> String) {
        if let Some(began) = self.traces_since {
            println!("{:?}: {}", self.now() - began, line());
        }
    }

    pub fn add_socket(&mut self, holders: Vec<usize>, has_joined: bool) {
        let network = &mut *self.network();
        network.sockets.push(Socket {
            host: network.hosts[holders[0]],
            holders,
            has_joined,
            tokens: BTreeMap::new(),
            full_since: None,
            last_number: None,
            has_been_routed: false,
            missed: 0,
            is_excused: false,
        });
    }

    pub fn sender(&mut self) -> &mut Groups<Process> {
        let now = self.now();
        let groups = &mut self.engines[0].as_mut().expect("the sender lives").groups;
        groups.set_time(now);
        groups
    }

    /// The kernel's copies arrive at once, as they do in effect: before any later handshake.
    pub fn try_send(&mut self, length: usize) -> Result<(), Wait> {
        self.sender().obstacle(FEED).map_or(Ok(()), Err)?;
        let bytes = network::payload(self.sent, length);
        self.sent += 1;
        self.sender().send(FEED, [0, 1], &[IoSlice::new(&bytes)]);
        let Network { sockets, locals, cut_host, switches, longest_switch, now, .. } =
            &mut *self.network();
        // A switch that outlasts the sender's pause leaves a gap that nobody can count.
        let is_late =
            |token| matches!(switches.get(token), Some(Some(at)) if *now - *at >= *longest_switch);
        for socket in sockets.iter_mut().filter(|it| !it.has_been_routed || it.is_excused) {
            if socket.tokens.keys().any(is_late) {
                socket.last_number = Some(self.sent - 1);
            }
        }
        for socket in sockets.iter_mut().filter(|it| it.has_joined && it.tokens.is_empty()) {
            if *cut_host == Some(socket.host) {
                socket.last_number = socket.last_number.max(Some(self.sent - 1));
            } else {
                socket.take(&bytes, false);
            }
        }
        for (token, &cookie) in locals.iter() {
            if sockets[cookie].tokens.contains_key(token) {
                sockets[cookie].take(&bytes, true);
            }
        }
        Ok(())
    }

    pub fn hand(&mut self, engine: usize, packet: Packet) {
        let now = self.now();
        if let Packet::Message(_, _, bytes) = &packet
            && let Some((Message::Ready { token, .. }, _)) = Message::from_bytes(bytes)
        {
            self.network().switches.insert(token, None);
        }
        let Some(Engine { groups, backlog }) = &mut self.engines[engine] else { return };
        groups.set_time(now);
        match (backlog, packet) {
            (Some(backlog), packet) => backlog.push(packet),
            (_, Packet::Announcement(bytes)) => match Announcement::read(channel(), &bytes) {
                Some(Announcement::Feed(feed)) => {
                    let members = groups.host().members();
                    groups.handle_announcement(feed, &members);
                }
                Some(Announcement::Solicitation { port }) => groups.handle_solicitation(port),
                None => {}
            },
            (_, Packet::Message(from, way, bytes)) => {
                groups.handle_message(from, way, &bytes);
                while let Some(request) = groups.host().requests.pop() {
                    let is_live = groups.host().carry_out(request);
                    groups.handle_subscribed(request, is_live);
                }
            }
            (_, Packet::Fabric(origin, bytes)) => {
                groups.handle_fabric(Some(address(0)), origin, &bytes)
            }
        }
    }

    pub fn set_stopped(&mut self, engine: usize, is_stopped: bool) {
        let Some(Engine { backlog, .. }) = &mut self.engines[engine] else { return };
        match is_stopped {
            true => _ = backlog.get_or_insert_default(),
            false => backlog.take().into_iter().flatten().for_each(|it| self.hand(engine, it)),
        }
    }

    pub fn run_for(&mut self, time: Duration) {
        let until = self.now() + time;
        loop {
            let running = self.engines.iter().flatten().filter(|it| it.backlog.is_none());
            let timer = running.filter_map(|it| it.groups.deadline()).min();
            let arrival = self.network().in_flight.first_key_value().map(|((at, _), _)| *at);
            let Some(at) = timer.into_iter().chain(arrival).min().filter(|at| *at <= until) else {
                break;
            };
            let now = self.now().max(at);
            self.network().now = now;
            if arrival == Some(at) {
                let first = self.network().in_flight.pop_first();
                let (_, (engine, mut packet)) = first.expect("it was just seen");
                self.trace(|| {
                    format!(
                        "{engine} gets {:?}",
                        Message::from_bytes(packet.bytes()).map(|it| it.0)
                    )
                });
                if (self.meddle)(&mut packet) {
                    self.hand(engine, packet);
                }
                continue;
            }
            self.network().expire_tokens();
            for engine in self.engines.iter_mut().flatten().filter(|it| it.backlog.is_none()) {
                engine.groups.set_time(now);
                engine.groups.handle_timers();
            }
        }
        self.network().now = until;
    }

    /// Sends as a blocking program would, and returns how long slow members held it up.
    pub fn send(&mut self, datagrams: usize, length: usize, gap: Duration) -> Duration {
        const NAP: Duration = Duration::from_millis(2);
        let (mut waited, began) = (Duration::ZERO, self.now());
        for _ in 0..datagrams {
            while let Err(wait) = self.try_send(length) {
                waited += if wait == Wait::SlowMember { NAP } else { Duration::ZERO };
                assert!(self.now() - began < Duration::from_secs(60), "the feed is held up");
                self.run_for(NAP);
            }
            self.run_for(gap);
        }
        waited
    }
}
