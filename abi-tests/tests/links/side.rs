//! Drives links as the engine does: it calls them only when their descriptors or deadlines ask, so
//! a lost wake-up fails a test.

use std::collections::{BTreeMap, VecDeque};
use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use keelgram_net::link::{self, Busy, ChannelId, Ending, Event, LinkKind, Transport};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::lab::Site;

const PATIENCE: Duration = Duration::from_secs(30);
const HEARTBEAT: Duration = Duration::from_millis(50);

/// What a link has reported about one channel.
#[derive(Default)]
pub struct Log {
    pub is_established: bool,
    pub is_rejected: bool,
    pub greeting: Vec<u8>,
    pub packets: VecDeque<Vec<u8>>,
    pub acknowledged: u64,
    pub is_blocked: bool,
    pub ending: Option<Ending>,
}

pub struct Side {
    pub link: Box<dyn Transport>,
    pub address: IpAddr,
    /// Channels that peers asked for, with the two addresses.
    pub requests: VecDeque<(ChannelId, IpAddr, IpAddr)>,
    pub listener_changes: usize,
    pub logs: BTreeMap<ChannelId, Log>,
    deadline: Option<Instant>,
}

impl Side {
    pub fn new(kind: LinkKind, address: IpAddr) -> Self {
        let mut link = link::open(kind).expect("a link");
        link.set_rails(&[address]);
        let (requests, logs) = Default::default();
        let mut side = Self { link, address, requests, logs, listener_changes: 0, deadline: None };
        side.until("it listens", |side| !side.link.listeners().is_empty());
        side
    }

    pub fn listener(&self) -> SocketAddr {
        self.link.listeners()[0]
    }

    pub fn log(&mut self, channel: ChannelId) -> &mut Log {
        self.logs.entry(channel).or_default()
    }

    /// Sends nothing between a `Busy` and the next `Writable`.
    pub fn offer(&mut self, channel: ChannelId, packet: &[u8]) -> bool {
        let (head, tail) = packet.split_at(packet.len() / 3);
        let is_busy = self.log(channel).is_blocked
            || self.link.send(channel, &[head, tail].map(IoSlice::new)) == Err(Busy);
        self.log(channel).is_blocked = is_busy;
        !is_busy
    }

    pub fn send(&mut self, channel: ChannelId, packet: &[u8]) {
        assert!(self.offer(channel, packet), "the channel is busy");
        self.link.flush();
    }

    /// Says whether anything was reported.
    fn run(&mut self, is_service: bool) -> bool {
        let Self { link, requests, listener_changes, logs, deadline, .. } = self;
        let mut is_eventful = false;
        let mut record = |event: Event<'_>| {
            is_eventful = true;
            match event {
                Event::ListenersChanged => *listener_changes += 1,
                Event::Requested { channel, local, peer, greeting } => {
                    requests.push_back((channel, local, peer));
                    live(logs, channel).greeting = greeting.into();
                }
                Event::Established { channel, greeting } => {
                    let log = live(logs, channel);
                    assert!(!std::mem::replace(&mut log.is_established, true), "established twice");
                    log.greeting.extend(greeting);
                }
                Event::Rejected { channel, greeting } => {
                    let log = live(logs, channel);
                    (log.is_rejected, log.greeting) = (true, greeting.into());
                }
                Event::Packet { channel, bytes } => {
                    let log = live(logs, channel);
                    assert!(log.is_established, "a packet came before the channel was open");
                    log.packets.push_back(bytes.into());
                }
                Event::Acknowledged { channel, value } => {
                    let log = live(logs, channel);
                    assert!(value >= log.acknowledged, "an acknowledgement went backwards");
                    log.acknowledged = value;
                }
                Event::Writable { channel } => live(logs, channel).is_blocked = false,
                Event::Ended { channel, why } => live(logs, channel).ending = Some(why),
            }
        };
        if is_service {
            *deadline = link.service(Instant::now(), &mut record);
        } else {
            link.poll(&mut record);
            link.busy_poll(&mut record);
        }
        is_eventful
    }

    /// Runs only this side, as if its peers were stopped.
    #[track_caller]
    pub fn until(&mut self, what: &str, mut is_done: impl FnMut(&mut Side) -> bool) {
        let end = Instant::now() + PATIENCE;
        while !is_done(self) {
            assert!(Instant::now() < end, "gave up waiting until {what}");
            step(&mut [self], end);
        }
    }

    /// Runs only this side, with heartbeats, until the time is up or the channel ends.
    pub fn beat_for(&mut self, channel: ChannelId, time: Duration) -> Option<Ending> {
        let end = Instant::now() + time;
        while Instant::now() < end && self.log(channel).ending.is_none() {
            self.link.heartbeat(channel);
            self.link.flush();
            let next = Instant::now() + HEARTBEAT;
            while Instant::now() < next && self.log(channel).ending.is_none() {
                step(&mut [self], next);
            }
        }
        self.log(channel).ending
    }
}

fn live(logs: &mut BTreeMap<ChannelId, Log>, channel: ChannelId) -> &mut Log {
    let log = logs.entry(channel).or_default();
    assert!(log.ending.is_none() && !log.is_rejected, "an event named a channel that is gone");
    log
}

/// Sleeps until a side has work or `limit` has come, and does that work.
pub fn step(sides: &mut [&mut Side], limit: Instant) {
    let mut wake = limit;
    for side in sides.iter_mut() {
        side.link.arm();
        let at_once = side.run(false).then(Instant::now);
        wake = [at_once, side.deadline].into_iter().flatten().fold(wake, Instant::min);
    }
    let fds = sides.iter().flat_map(|side| [side.link.data_fd(), side.link.service_fd()]);
    let mut fds: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    let timeout = Timespec::try_from(wake.saturating_duration_since(Instant::now())).unwrap();
    let _ = poll(&mut fds, Some(&timeout));
    let ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
    for (side, ready) in sides.iter_mut().zip(ready.chunks(2)) {
        if ready[0] {
            side.run(false);
        }
        if ready[1] || side.deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            side.run(true);
        }
    }
}

pub struct Pair {
    pub a: Side,
    pub b: Side,
}

impl Pair {
    pub fn new(site: Site) -> Self {
        Self { a: Side::new(site.kind, site.a), b: Side::new(site.kind, site.b) }
    }

    /// A pair with one channel, and its name on each side.
    pub fn joined(site: Site) -> (Self, ChannelId, ChannelId) {
        let mut pair = Self::new(site);
        let (near, far) = pair.join();
        (pair, near, far)
    }

    /// Asks `b` for a channel, and leaves the request unanswered.
    pub fn request(&mut self, greeting: &[u8]) -> (ChannelId, ChannelId) {
        let near = self.a.link.connect(self.a.address, self.b.listener(), greeting).unwrap();
        self.until("the request arrives", |pair| {
            assert_eq!(pair.a.log(near).ending, None);
            !pair.b.requests.is_empty()
        });
        let (far, local, peer) = self.b.requests.pop_front().unwrap();
        assert_eq!((local, peer), (self.b.address, self.a.address));
        (near, far)
    }

    pub fn accept(&mut self, near: ChannelId, far: ChannelId, greeting: &[u8]) {
        self.b.link.accept(far, greeting);
        self.until("the channel opens", |pair| {
            pair.a.log(near).is_established && pair.b.log(far).is_established
        });
        self.a.link.poll_acks(near, true);
        self.b.link.poll_acks(far, true);
    }

    pub fn join(&mut self) -> (ChannelId, ChannelId) {
        let (near, far) = self.request(b"");
        self.accept(near, far, b"");
        (near, far)
    }

    /// Checks that a packet crosses in each direction.
    pub fn exchange(&mut self, near: ChannelId, far: ChannelId) {
        self.a.send(near, b"ping");
        self.until("the ping arrives", |pair| !pair.b.log(far).packets.is_empty());
        assert_eq!(self.b.log(far).packets.pop_front().unwrap(), b"ping");
        self.b.send(far, b"pong");
        self.until("the pong arrives", |pair| !pair.a.log(near).packets.is_empty());
        assert_eq!(self.a.log(near).packets.pop_front().unwrap(), b"pong");
    }

    #[track_caller]
    pub fn until(&mut self, what: &str, mut is_done: impl FnMut(&mut Pair) -> bool) {
        let end = Instant::now() + PATIENCE;
        while !is_done(self) {
            step(&mut [&mut self.a, &mut self.b], end);
            assert!(Instant::now() < end, "gave up waiting until {what}");
        }
    }

    /// Like [`Self::until`], for what wakes nobody.
    #[track_caller]
    pub fn spin_until(&mut self, what: &str, mut is_done: impl FnMut(&mut Pair) -> bool) {
        let end = Instant::now() + PATIENCE;
        while !is_done(self) {
            step(&mut [&mut self.a, &mut self.b], Instant::now() + Duration::from_millis(5));
            assert!(Instant::now() < end, "gave up waiting until {what}");
        }
    }
}
