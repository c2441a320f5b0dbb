//! One seed's story: traffic under faults, then a calm in which everything must come right.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;

use super::ledger::Outcome;
use super::machine::Socket;
use super::network::{Filter, RAILS, VIRTUAL, address, place};
use super::world::{Sabotage, World};
use crate::datagram::{Kind, MAX_MESSAGE_BYTES};
use crate::discovery::REST_WHEN_FRUITLESS;
use crate::link::LinkKind;
use crate::{FlowAddrs, Metric, SendError, SendPolicy};

const MILLISECOND: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Weather {
    /// The network fails and processes pause. Nothing may be lost.
    Outages,
    /// Sockets pass from one serving process to another. Nothing may be lost.
    Replacements,
    /// Links are blocked while UDP works. Flows may use the kernel, in order, and lose nothing.
    Blockades,
    /// All that, and crashes, restarts and timeouts. Every loss must be counted.
    Chaos,
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    Silence {
        host: usize,
        rail: usize,
        ways: [bool; 2],
    },
    Cable {
        host: usize,
        rail: usize,
    },
    Adapter {
        host: usize,
        rail: usize,
    },
    Stop {
        process: usize,
    },
    SlowReader {
        receiver: usize,
    },
    Delay,
    SlowAnswers,
    Filter {
        host: usize,
        filter: Filter,
    },
    /// The receiver's process ends, and another begins when the fault does.
    Death {
        receiver: usize,
        is_orderly: bool,
        socket_survives: bool,
    },
    Rebind {
        receiver: usize,
    },
    Cancel {
        stream: usize,
    },
}

struct Scenario {
    world: World,
    random: Rng,
    weather: Weather,
    hosts: usize,
    /// The rail that the sockets' addresses are on.
    rail: usize,
    /// The first is never read until the end.
    receivers: Vec<Rc<Socket>>,
    /// By stream: its receiver, and whether it has met the stall of the first.
    streams: Vec<(usize, bool)>,
    /// With the time at which each ends.
    faults: Vec<(Duration, Fault)>,
    has_narrowed: bool,
    /// Outages have at some time left UDP a way and the links none, which calls for the kernel.
    was_unlinked: bool,
}

/// Panics if a promise is broken. Returns a digest of what happened.
pub fn run(seed: u64, sabotage: Sabotage) -> u64 {
    let mut scenario = Scenario::new(seed, sabotage);
    scenario.storm();
    scenario.calm();
    scenario.audit();
    let mut digest = DefaultHasher::new();
    scenario.world.nodes.iter().for_each(|node| node.endpoint.host().counters.hash(&mut digest));
    scenario.wind_down();
    digest.finish()
}

impl Scenario {
    fn new(seed: u64, sabotage: Sabotage) -> Self {
        let mut random = Rng::with_seed(!seed);
        let weather = [Weather::Outages, Weather::Replacements, Weather::Blockades, Weather::Chaos]
            [random.usize(..4)];
        let mut world = World::new(seed);
        world.slow_kernels = (seed % 8 >= 6).then(|| Rng::with_seed(seed));
        world.trace(format_args!("{weather:?}"));
        world.sabotage = sabotage;
        world.kernels.borrow_mut().forgets_marks = sabotage == Sabotage::DuplicateSuppression
            || (weather == Weather::Outages && random.bool());
        world.kernels.borrow_mut().ledger.has_one_order = weather == Weather::Blockades;
        world.network.channel_bytes = 1 << random.u32(10..18);
        world.config.links = match random.u8(..4) {
            0 => vec![LinkKind::Tcp],
            1 if weather == Weather::Chaos => vec![LinkKind::Verbs],
            _ => vec![LinkKind::Verbs, LinkKind::Tcp],
        };
        world.config.links.splice(..0, (seed % 8 == 7).then_some(LinkKind::Shm));
        world.config.key = vec![7; random.usize(..2) * 16];
        world.config.limits.reassembly_bytes = MAX_MESSAGE_BYTES + (64 << 10);
        if weather == Weather::Chaos {
            world.datagram_loss_percent = random.u8(..30);
            world.sends_icmp = random.bool();
            world.config.fallback = random.u8(..4) > 0;
            world.config.stall_timeout = random.bool().then_some(300 * MILLISECOND);
            world.config.idle_timeout =
                Some(if random.bool() { 30 * MILLISECOND } else { 60 * SECOND });
        }

        let hosts = random.usize(2..=3);
        let rail = [0, 1, VIRTUAL][random.usize(..3)];
        let processes: Vec<usize> = (0..hosts + random.usize(..2))
            .map(|index| {
                world.config.segment_bytes = 1 << random.u32(9..15);
                world.start(index % hosts)
            })
            .collect();
        let mut receivers = Vec::new();
        let mut streams = Vec::new();
        for receiver in 0..random.usize(2..=4) {
            // The second receiver has the first one's process, and may have its number too.
            let place = if receiver < 2 { 1 } else { random.usize(..processes.len()) };
            let kind = if random.bool() { Kind::Udp } else { Kind::Rds };
            let is_namesake = receivers
                .first()
                .is_some_and(|first: &Rc<Socket>| receiver == 1 && first.kind != kind);
            let port = 5000 + if is_namesake { 0 } else { receiver as u16 };
            let socket = world.bind(processes[place], kind, rail, port);
            for _ in 0..random.usize(1..=2) {
                let sender = if receiver < 2 { 0 } else { random.usize(..processes.len()) };
                let origin = world.bind(processes[sender], kind, rail, 6000 + streams.len() as u16);
                if matches!(weather, Weather::Blockades | Weather::Chaos) {
                    let never_waits = weather == Weather::Chaos && random.u8(..8) == 0;
                    origin.terms.set(SendPolicy {
                        may_overdraw: random.bool() && !never_waits,
                        never_waits,
                    });
                }
                world.stream(&origin, socket.address);
                streams.push((receiver, false));
            }
            receivers.push(socket);
        }
        receivers[0].is_read.set(false);
        Self {
            world,
            random,
            weather,
            hosts,
            rail,
            receivers,
            streams,
            faults: Vec::new(),
            has_narrowed: false,
            was_unlinked: false,
        }
    }

    fn storm(&mut self) {
        if matches!(self.weather, Weather::Outages | Weather::Replacements) {
            // A first datagram that finds no endpoint rightly goes through the kernel.
            (0..self.streams.len()).for_each(|stream| self.send(stream));
            // Two long datagrams would fill the receiver that is not read.
            self.receivers[0].is_read.set(true);
            assert!(self.world.run_until(SECOND, is_drained), "no session opened");
            self.receivers[0].is_read.set(false);
        }
        let mut time = Duration::ZERO;
        for _ in 0..self.random.usize(20..120) {
            if self.random.u8(..5) == 0 {
                let lasts = MILLISECOND * (1 << self.random.u32(..12));
                self.begin_fault(time, lasts);
            }
            self.was_unlinked |= self.weather == Weather::Outages && self.is_unlinked();
            let stream = self.random.usize(..self.streams.len());
            let stream = self.add_stream_beside(stream).unwrap_or(stream);
            (0..self.random.usize(1..8)).for_each(|_| self.send(stream));
            let pause = Duration::from_micros(1 << self.random.u32(3..18));
            self.world.run_for(pause);
            time += pause;
            self.end_faults(time);
        }
        self.end_faults(Duration::MAX);
        self.world.datagram_loss_percent = 0;
        if self.has_narrowed {
            self.world.run_for(REST_WHEN_FRUITLESS + SECOND);
        }
    }

    /// Now and then a new socket follows an old one to its receiver, or the latest gets replies. Not
    /// in weather that allows no fallback, which a new flow may rightly need.
    fn add_stream_beside(&mut self, old: usize) -> Option<usize> {
        let may_fall_back = matches!(self.weather, Weather::Blockades | Weather::Chaos);
        let is_reply = self.weather == Weather::Blockades && self.random.bool();
        let old = if is_reply { self.streams.len() - 1 } else { old };
        let (receiver, process) = (self.streams[old].0, self.world.streams[old].process);
        let FlowAddrs { kind, source, destination } = self.world.streams[old].addrs;
        let socket = self.receivers.get(receiver).filter(|_| kind == Kind::Udp)?.clone();
        (may_fall_back && self.can_send(old) && self.random.u8(..6) == 0).then_some(())?;
        self.streams.push((if is_reply { usize::MAX } else { receiver }, false));
        if is_reply {
            return Some(self.world.stream(&socket, source));
        }
        let origin = self.world.bind(process, kind, self.rail, 6000 + self.streams.len() as u16);
        Some(self.world.stream(&origin, destination))
    }

    /// Whether some stream's sockets reach each other while no rail works both ways. One-way faults on
    /// two rails do that, as does a host without cables that talks to itself.
    fn is_unlinked(&self) -> bool {
        let World { network, pulled_cables, streams, .. } = &self.world;
        let both_ways = |a, b| network.passes(a, b) && network.passes(b, a);
        streams.iter().any(|stream| {
            let (from, to) = (stream.addrs.source.ip(), stream.addrs.destination.ip());
            let hosts = [from, to].map(|end| place(end).0);
            let works = |rail| {
                hosts.iter().all(|host| !pulled_cables.contains(&(*host, rail)))
                    && both_ways(address(hosts[0], rail), address(hosts[1], rail))
            };
            both_ways(from, to) && !(0..RAILS).any(works)
        })
    }

    fn can_send(&self, stream: usize) -> bool {
        let node = &self.world.nodes[self.world.streams[stream].process];
        node.is_alive && !node.is_stopped
    }

    fn send(&mut self, stream: usize) {
        if !self.can_send(stream) {
            return;
        }
        let longest = match (self.random.u16(..2000), self.world.streams[stream].addrs.kind) {
            (0, Kind::Rds) => MAX_MESSAGE_BYTES,
            (..20, _) => 65_507,
            (..400, _) => 6000,
            _ => 200,
        };
        let result = self.world.send(stream, self.random.usize(..=longest));
        let (receiver, has_met_stall) = &mut self.streams[stream];
        let must_stay_linked = self.weather == Weather::Outages && !self.was_unlinked;
        if *receiver == 0 && must_stay_linked && !self.receivers[0].is_read.get() {
            let is_stalled = result == Err(SendError::Stalled);
            assert!(is_stalled || !*has_met_stall, "stream {stream} forgot a stall");
            *has_met_stall = is_stalled;
        }
    }

    fn begin_fault(&mut self, time: Duration, mut lasts: Duration) {
        let random = &mut self.random;
        let (host, rail) = (random.usize(..self.hosts), random.usize(..RAILS));
        let receiver = random.usize(..self.receivers.len());
        let kinds = match self.weather {
            Weather::Outages => &[0, 1, 2, 3, 4, 5, 6][..],
            Weather::Replacements => &[5, 6, 7, 8],
            Weather::Blockades => &[5, 6, 13, 14, 15, 16, 17],
            Weather::Chaos => &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17],
        };
        let fault = match kinds[random.usize(..kinds.len())] {
            0 => Fault::Silence { host, rail, ways: [true, true] },
            1 => Fault::Silence {
                host,
                rail,
                ways: [[true, false], [false, true]][random.usize(..2)],
            },
            2 => Fault::Cable { host, rail },
            3 => Fault::Adapter { host, rail },
            4 => Fault::Stop { process: random.usize(..self.world.nodes.len()) },
            5 => Fault::SlowReader { receiver: receiver.max(1) },
            6 => Fault::Delay,
            7 | 8 => Fault::Death { receiver, is_orderly: random.bool(), socket_survives: true },
            9 | 10 => Fault::Death { receiver, is_orderly: random.bool(), socket_survives: false },
            11 => Fault::Rebind { receiver },
            12 => Fault::Cancel { stream: random.usize(..self.streams.len()) },
            13 => Fault::SlowAnswers,
            14 => Fault::Filter { host, filter: Filter::DropsBothWays },
            15 => Fault::Filter { host, filter: Filter::DropsIncoming },
            16 => Fault::Filter { host, filter: Filter::Rejects },
            _ => Fault::Filter { host, filter: Filter::Narrows(random.usize(150..1500)) },
        };
        if self.weather == Weather::Replacements && matches!(fault, Fault::Death { .. }) {
            // The successor is there at once. With a gap, datagrams may rightly fall back.
            lasts = Duration::ZERO;
            if self.world.nodes.len() > self.hosts + 5 {
                return;
            }
        }
        self.world.trace(format_args!("{fault:?} for {lasts:?}"));
        if self.apply(fault, true) {
            self.faults.push((time + lasts, fault));
            self.end_faults(time);
        }
    }

    fn end_faults(&mut self, time: Duration) {
        for (_, fault) in self.faults.extract_if(.., |(end, _)| *end <= time).collect::<Vec<_>>() {
            self.world.trace(format_args!("end of {fault:?}"));
            self.apply(fault, false);
        }
    }

    /// Begins or ends a fault, and says whether it could.
    fn apply(&mut self, fault: Fault, begins: bool) -> bool {
        let world = &mut self.world;
        match fault {
            Fault::Silence { host, rail, ways } => world.cut(host, rail, ways, begins),
            Fault::Cable { host, rail } | Fault::Adapter { host, rail } => {
                let is_cable = matches!(fault, Fault::Cable { .. });
                return world.unplug(host, rail, is_cable, begins);
            }
            Fault::Stop { process } => world.nodes[process].is_stopped = begins,
            Fault::SlowReader { receiver } => {
                self.receivers[receiver].is_read.set(!begins);
                self.receivers[receiver].read(if begins { 0 } else { usize::MAX });
            }
            Fault::Delay => {
                world.network.longest_delay = MILLISECOND * if begins { 50 } else { 1 } / 5
            }
            Fault::SlowAnswers => world.datagram_delay = MILLISECOND * if begins { 150 } else { 0 },
            Fault::Filter { host, filter } => {
                self.has_narrowed |= matches!(filter, Filter::Narrows(_));
                world.network.filters.retain(|other| *other != (host, filter));
                world.network.filters.extend(begins.then_some((host, filter)));
            }
            Fault::Death { receiver, is_orderly, socket_survives } => {
                let process = self.receivers[receiver].process.get();
                if !begins {
                    self.succeed(process, socket_survives);
                } else if world.nodes[process].is_alive {
                    if is_orderly {
                        world.act(process, |endpoint| endpoint.close_all());
                    }
                    world.kill(process, socket_survives);
                } else {
                    return false;
                }
            }
            Fault::Rebind { receiver } => {
                let process = self.receivers[receiver].process.get();
                if world.nodes[process].is_alive {
                    world.close(&self.receivers[receiver]);
                    self.rebind(receiver, process);
                }
                return false;
            }
            Fault::Cancel { stream } => {
                let stream = &world.streams[stream];
                let (process, cookie, addrs) = (stream.process, stream.origin.cookie, stream.addrs);
                if addrs.kind == Kind::Rds && world.nodes[process].is_alive {
                    world.act(process, |endpoint| {
                        endpoint.sending().cancel(cookie, addrs.destination)
                    });
                }
                return false;
            }
        }
        true
    }

    fn succeed(&mut self, dead: usize, sockets_survive: bool) {
        let successor = self.world.start(self.world.nodes[dead].host);
        for receiver in 0..self.receivers.len() {
            match self.receivers[receiver].process.get() == dead {
                true if sockets_survive => self.receivers[receiver].process.set(successor),
                true => self.rebind(receiver, successor),
                false => {}
            }
        }
    }

    fn rebind(&mut self, receiver: usize, process: usize) {
        let old = &self.receivers[receiver];
        let socket = self.world.bind(process, old.kind, self.rail, old.address.port());
        socket.is_read.set(old.is_read.get());
        self.receivers[receiver] = socket;
    }

    /// Sends one small datagram on each stream, and says whether links carried all within `limit`.
    fn probe(&mut self, streams: &[usize], limit: Duration) -> bool {
        let taken = streams.iter().filter(|stream| self.world.send(**stream, 0).is_ok()).count();
        let have_arrived = |world: &World| {
            let ledger = &world.kernels.borrow().ledger;
            streams
                .iter()
                .all(|stream| matches!(ledger.streams[*stream].last(), Some((_, Outcome::Linked))))
        };
        self.world.run_until(limit, |world| taken == streams.len() && have_arrived(world))
    }

    fn assert_progress(&mut self, streams: &[usize]) {
        assert!((0..25).any(|_| self.probe(streams, SECOND / 5)), "no progress after the faults");
    }

    fn calm(&mut self) {
        let living: Vec<usize> =
            (0..self.streams.len()).filter(|stream| self.can_send(*stream)).collect();
        let (stuck, free): (Vec<usize>, Vec<usize>) =
            living.iter().partition(|stream| self.streams[**stream].0 == 0);
        self.assert_progress(&free);
        stuck.iter().cycle().take(40).for_each(|stream| self.send(*stream));
        self.world.run_for(SECOND / 2);
        assert!(self.probe(&free, 20 * MILLISECOND), "a stalled port delays another");

        self.receivers[0].is_read.set(true);
        self.receivers[0].read(usize::MAX);
        self.assert_progress(&living);
        assert!(self.world.run_until(5 * SECOND, is_drained), "datagrams are stuck");
    }

    fn audit(&self) {
        let world = &self.world;
        for (id, _) in world.nodes.iter().enumerate().filter(|(_, node)| node.is_alive) {
            let streams =
                (0..self.streams.len()).filter(|stream| world.streams[*stream].process == id);
            let total =
                |outcome| streams.clone().map(|stream| world.outcomes(stream, outcome)).sum();
            let [missing, linked, kernel]: [u64; 3] =
                [Outcome::Pending, Outcome::Linked, Outcome::Kernel].map(total);
            let (lost, fell_back) =
                (world.lost(id), world.counted_where(id, |it| matches!(it, Metric::FellBack(_))));
            assert!(missing <= lost, "{missing} datagrams vanished uncounted from process {id}");
            let acknowledged = world.counted_where(id, |it| matches!(it, Metric::Sent(_)));
            assert_eq!((acknowledged + lost, fell_back), (missing + linked, kernel), "miscounted");
            assert_eq!(world.counted(id, Metric::Malformed), 0, "an endpoint broke the protocol");
            match self.weather {
                Weather::Chaos => {}
                _ if self.weather == Weather::Blockades || self.was_unlinked => {
                    assert_eq!(lost, 0, "process {id} lost datagrams");
                }
                _ => assert_eq!((lost, fell_back), (0, 0), "process {id} gave up"),
            }
        }
    }

    /// Sessions go back to the best link, and once the sockets close nothing at all is kept.
    fn wind_down(&mut self) {
        let best = self.world.config.links[0];
        let is_at_best = |world: &World| {
            let mut sessions = living(world).flat_map(|id| world.nodes[id].endpoint.summaries());
            sessions.all(|session| session.path.is_none_or(|path| path.link == best))
        };
        assert!(self.world.run_until(10 * SECOND, is_at_best), "a session stays on a worse link");

        for id in living(&self.world).collect::<Vec<_>>() {
            self.world.nodes[id].endpoint.internals().cx.config.idle_timeout =
                Some(100 * MILLISECOND);
        }
        let sockets: Vec<_> = self.world.kernels.borrow().sockets.values().cloned().collect();
        for socket in sockets {
            if self.world.nodes[socket.process.get()].is_alive {
                self.world.close(&socket);
            }
        }
        let is_bare = |world: &World| {
            living(world).all(|id| world.nodes[id].endpoint.is_bare())
                && world.network.ends.is_empty()
        };
        assert!(self.world.run_until(70 * SECOND, is_bare), "something leaked");
    }
}

fn living(world: &World) -> impl Iterator<Item = usize> {
    (0..world.nodes.len()).filter(|id| world.nodes[*id].is_alive)
}

pub fn is_drained(world: &World) -> bool {
    living(world).all(|id| world.nodes[id].endpoint.is_drained())
}
