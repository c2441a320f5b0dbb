//! Rails between hosts, and reliable channels over them that fail as real ones do.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, IoSlice};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use crate::link::{Busy, ChannelId, Ending, GREETING_BYTES, Link, LinkKind, Links};

pub const RAILS: usize = 2;
/// The number of the subnet that holds the hosts' virtual addresses, which is no rail.
pub const VIRTUAL: usize = 9;
const PATH_TIMEOUT: Duration = Duration::from_millis(150);
const RETRANSMISSION: Duration = Duration::from_millis(40);

pub fn address(host: usize, rail: usize) -> IpAddr {
    [10, rail as u8, 0, host as u8 + 1].into()
}

/// The host and rail of an address.
pub fn place(address: IpAddr) -> (usize, usize) {
    let [_, rail, _, host] = match address {
        IpAddr::V4(address) => address.octets(),
        IpAddr::V6(address) => (address.to_bits() as u32).to_be_bytes(),
    };
    (host.wrapping_sub(1).into(), rail.into())
}

/// What crosses a channel, and then waits for its process.
#[derive(Clone, Debug)]
pub enum Item {
    Request(Vec<u8>),
    Accept(Vec<u8>),
    Reject(Vec<u8>),
    Packet(Vec<u8>),
    Acknowledgement(u64),
    Heartbeat,
    Writable,
    End(Ending),
}

impl Item {
    fn bytes(&self) -> usize {
        if let Self::Packet(bytes) = self { bytes.len() } else { 0 }
    }
}

pub struct End {
    pub process: usize,
    pub link: LinkKind,
    pub local: IpAddr,
    pub remote: SocketAddr,
    /// Packet bytes that the other process has not read.
    unread_bytes: usize,
    is_blocked: bool,
    is_polling: bool,
    /// The acknowledgement that has come while nobody heeded it.
    unheeded: Option<u64>,
    is_watched: bool,
    has_failed: bool,
}

struct Wire {
    from: IpAddr,
    to: SocketAddr,
    link: LinkKind,
    items: VecDeque<Item>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    Carry(ChannelId),
    Watch(ChannelId),
}

/// What a firewall or a switch does to one host's channels, and not to its datagrams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    DropsBothWays,
    DropsIncoming,
    Rejects,
    /// Drops packets that are longer.
    Narrows(usize),
}

pub struct Network {
    pub now: Instant,
    pub random: fastrand::Rng,
    pub longest_delay: Duration,
    pub channel_bytes: usize,
    /// Counts of the faults that stop each host's traffic on each rail, outgoing and incoming.
    pub cuts: BTreeMap<(usize, usize), [u32; 2]>,
    /// By host.
    pub filters: Vec<(usize, Filter)>,
    pub listeners: BTreeMap<(LinkKind, SocketAddr), usize>,
    /// Where shared memory finds each endpoint, by id.
    pub shared_directory: BTreeMap<u64, SocketAddr>,
    pub ends: BTreeMap<ChannelId, End>,
    /// By process.
    pub arrived: BTreeMap<usize, VecDeque<(ChannelId, Item)>>,
    /// Everything sent, if a test asks for it.
    pub capture: Option<Vec<(ChannelId, Item)>>,
    /// By the sending end, which it may outlive.
    wires: BTreeMap<ChannelId, Wire>,
    steps: BTreeSet<(Instant, Step)>,
    last_channel: u64,
    copies: BTreeMap<ChannelId, ChannelId>,
}

fn twin(channel: ChannelId) -> ChannelId {
    ChannelId(channel.0 ^ 1)
}

impl Network {
    pub fn new(seed: u64) -> Self {
        Self {
            now: Instant::now(),
            random: fastrand::Rng::with_seed(seed),
            longest_delay: Duration::from_micros(200),
            channel_bytes: 64 << 10,
            cuts: BTreeMap::new(),
            filters: Vec::new(),
            listeners: BTreeMap::new(),
            shared_directory: BTreeMap::new(),
            ends: BTreeMap::new(),
            arrived: BTreeMap::new(),
            capture: None,
            wires: BTreeMap::new(),
            steps: BTreeSet::new(),
            last_channel: 0,
            copies: BTreeMap::new(),
        }
    }

    pub fn passes(&self, from: IpAddr, to: IpAddr) -> bool {
        let ((sender, _), (receiver, rail)) = (place(from), place(to));
        let is_whole =
            |host, rail, way: usize| self.cuts.get(&(host, rail)).is_none_or(|cut| cut[way] == 0);
        let carries = |rail| is_whole(sender, rail, 0) && is_whole(receiver, rail, 1);
        sender == receiver || if rail == VIRTUAL { (0..RAILS).any(carries) } else { carries(rail) }
    }

    /// What stops a packet of this length on a channel, if the rails pass it.
    fn filter(&self, from: IpAddr, to: IpAddr, bytes: usize) -> Option<Filter> {
        let (sender, receiver) = (place(from).0, place(to).0);
        let applies = |&&(host, filter): &&(usize, Filter)| match filter {
            _ if sender == receiver => false,
            Filter::DropsIncoming | Filter::Rejects => host == receiver,
            Filter::DropsBothWays => host == sender || host == receiver,
            Filter::Narrows(most) => bytes > most && (host == sender || host == receiver),
        };
        self.filters.iter().find(applies).map(|&(_, filter)| filter)
    }

    fn carries(&self, from: IpAddr, to: IpAddr, bytes: usize) -> bool {
        self.passes(from, to) && self.filter(from, to, bytes).is_none()
    }

    pub fn delay(&mut self) -> Duration {
        Duration::from_micros(self.random.u64(10..=self.longest_delay.as_micros() as u64))
    }

    pub fn next_step(&self) -> Option<Instant> {
        self.steps.first().map(|(at, _)| *at)
    }

    pub fn step(&mut self) {
        while self.next_step().is_some_and(|at| at <= self.now) {
            match self.steps.pop_first() {
                Some((_, Step::Carry(channel))) => self.carry(channel),
                Some((_, Step::Watch(channel))) => self.watch(channel),
                None => {}
            }
        }
    }

    fn post(&mut self, channel: ChannelId, item: Item) {
        let delay = self.delay();
        let Some(end) = self.ends.get_mut(&channel).filter(|end| !end.has_failed) else { return };
        self.capture.iter_mut().for_each(|capture| capture.push((channel, item.clone())));
        // A request has no timeout of its own.
        if !matches!(item, Item::Request(_)) && !std::mem::replace(&mut end.is_watched, true) {
            self.steps.insert((self.now + PATH_TIMEOUT, Step::Watch(channel)));
        }
        let (from, to, link) = (end.local, end.remote, end.link);
        let wire = self.wires.entry(channel).or_insert_with(|| {
            self.steps.insert((self.now + delay, Step::Carry(channel)));
            Wire { from, to, link, items: VecDeque::new() }
        });
        wire.items.push_back(item);
    }

    fn watch(&mut self, channel: ChannelId) {
        let Some(end) = self.ends.get_mut(&channel) else { return };
        end.is_watched = false;
        let (local, remote) = (end.local, end.remote.ip());
        let items = self.wires.get(&channel).into_iter().flat_map(|wire| &wire.items);
        let longest = items.map(Item::bytes).max().unwrap_or(0);
        if !self.carries(local, remote, longest) || !self.carries(remote, local, 0) {
            self.fail(channel);
        }
    }

    /// Ends a channel without a word to its other end.
    pub fn fail(&mut self, channel: ChannelId) {
        self.wires.remove(&channel);
        self.ends.entry(channel).and_modify(|end| end.has_failed = true);
        self.hand_over(channel, Item::End(Ending::PathFailed));
    }

    fn carry(&mut self, channel: ChannelId) {
        let Some(mut wire) = self.wires.remove(&channel) else { return };
        let mut pause = RETRANSMISSION;
        let (from, to) = (wire.from, wire.to.ip());
        if self.passes(from, to) && self.filter(from, to, 0) == Some(Filter::Rejects) {
            let is_request = matches!(wire.items[0], Item::Request(_));
            let why = if is_request { Ending::NoListener } else { Ending::Closed };
            self.ends.entry(channel).and_modify(|end| end.has_failed = true);
            return self.hand_over(channel, Item::End(why));
        } else if self.carries(from, to, wire.items[0].bytes()) {
            for _ in 0..self.random.usize(1..=wire.items.len()) {
                let passes =
                    wire.items.front().is_some_and(|it| self.carries(from, to, it.bytes()));
                let Some(item) = passes.then(|| wire.items.pop_front()).flatten() else { break };
                self.arrive(channel, &wire, item);
            }
            pause = self.delay();
        } else if !self.ends.contains_key(&channel) {
            return;
        }
        if !wire.items.is_empty() {
            self.wires.insert(channel, wire);
            self.steps.insert((self.now + pause, Step::Carry(channel)));
        }
    }

    fn arrive(&mut self, from: ChannelId, wire: &Wire, item: Item) {
        let mut reset = Ending::Closed;
        if let Item::Request(_) = item {
            reset = Ending::NoListener;
            if let Some(&process) = self.listeners.get(&(wire.link, wire.to)) {
                self.open_end(twin(from), process, wire.link, wire.to.ip(), (wire.from, 0).into());
            }
        }
        if self.ends.contains_key(&twin(from)) {
            self.hand_over(twin(from), item);
        } else if self.carries(wire.to.ip(), wire.from, 0) && !self.wires.contains_key(&twin(from))
        {
            self.hand_over(from, Item::End(reset));
        }
    }

    fn hand_over(&mut self, channel: ChannelId, item: Item) {
        let Some(end) = self.ends.get_mut(&channel) else { return };
        match item {
            Item::Heartbeat => {}
            Item::Acknowledgement(value) if end.link == LinkKind::Verbs && !end.is_polling => {
                end.unheeded = Some(value);
            }
            _ => self.arrived.entry(end.process).or_default().push_back((channel, item)),
        }
    }

    fn open_end(
        &mut self,
        id: ChannelId,
        process: usize,
        link: LinkKind,
        local: IpAddr,
        remote: SocketAddr,
    ) {
        let end = End {
            process,
            link,
            local,
            remote,
            unread_bytes: 0,
            is_blocked: false,
            is_polling: false,
            unheeded: None,
            is_watched: false,
            has_failed: false,
        };
        self.ends.insert(id, end);
    }

    /// A process has read a packet, which makes room for its sender.
    pub fn consume(&mut self, channel: ChannelId, bytes: usize) {
        let Some(sender) = self.ends.get_mut(&twin(channel)) else { return };
        sender.unread_bytes = sender.unread_bytes.saturating_sub(bytes);
        if sender.unread_bytes <= self.channel_bytes / 2 && std::mem::take(&mut sender.is_blocked) {
            self.hand_over(twin(channel), Item::Writable);
        }
    }

    pub fn close(&mut self, channel: ChannelId) {
        self.post(channel, Item::End(Ending::Closed));
        self.ends.remove(&channel);
    }

    /// Slips an item into a channel, behind its sender's back.
    pub fn forge(&mut self, channel: ChannelId, item: Item) {
        self.post(channel, item);
    }

    /// Says what was said on `original` again, on a new channel that belongs to no process.
    pub fn replay(&mut self, original: ChannelId, item: Item) {
        if let (Item::Request(_), Some(end)) = (&item, self.ends.get(&original)) {
            self.last_channel += 2;
            let copy = ChannelId(self.last_channel);
            self.open_end(copy, usize::MAX, end.link, end.local, end.remote);
            self.copies.insert(original, copy);
        }
        if let Some(&copy) = self.copies.get(&original) {
            self.post(copy, item);
        }
    }

    pub fn channels(&self, wanted: impl Fn(&End) -> bool) -> Vec<ChannelId> {
        self.ends.iter().filter(|(_, end)| wanted(end)).map(|(channel, _)| *channel).collect()
    }
}

/// One process's links.
pub struct Adapter<'a> {
    pub network: &'a mut Network,
    pub process: usize,
    pub link: LinkKind,
}

impl Links for Adapter<'_> {
    fn get(&mut self, kind: LinkKind) -> Option<&mut dyn Link> {
        self.link = kind;
        Some(self)
    }
}

fn padded(greeting: &[u8]) -> Vec<u8> {
    assert!(greeting.len() <= GREETING_BYTES);
    greeting.iter().copied().chain([0; GREETING_BYTES]).take(GREETING_BYTES).collect()
}

impl Link for Adapter<'_> {
    fn max_packet_bytes(&self) -> usize {
        match self.link {
            LinkKind::Verbs => 2 << 10,
            LinkKind::Tcp | LinkKind::Shm => 128 << 10,
        }
    }

    fn connect(&mut self, from: IpAddr, to: SocketAddr, greeting: &[u8]) -> io::Result<ChannelId> {
        self.network.last_channel += 2;
        let channel = ChannelId(self.network.last_channel);
        self.network.open_end(channel, self.process, self.link, from, to);
        self.network.post(channel, Item::Request(padded(greeting)));
        Ok(channel)
    }

    /// The channel stays within the callee's host, where no fault of the network reaches it.
    fn connect_by_id(&mut self, endpoint: u64, greeting: &[u8]) -> io::Result<ChannelId> {
        let to = self.network.shared_directory[&endpoint];
        self.connect(to.ip(), to, greeting)
    }

    fn accept(&mut self, channel: ChannelId, greeting: &[u8]) {
        self.network.post(channel, Item::Accept(padded(greeting)));
        self.network.hand_over(channel, Item::Accept(Vec::new()));
    }

    fn reject(&mut self, channel: ChannelId, greeting: &[u8]) {
        self.network.post(channel, Item::Reject(padded(greeting)));
        self.network.ends.remove(&channel);
    }

    fn close(&mut self, channel: ChannelId) {
        self.network.close(channel);
    }

    fn send(&mut self, channel: ChannelId, parts: &[IoSlice<'_>]) -> Result<(), Busy> {
        let packet = parts.iter().map(|part| &**part).collect::<Vec<_>>().concat();
        assert!(packet.len() <= self.max_packet_bytes());
        let end = self.network.ends.get_mut(&channel).ok_or(Busy)?;
        if end.unread_bytes >= self.network.channel_bytes {
            end.is_blocked = true;
            return Err(Busy);
        }
        end.unread_bytes += packet.len();
        self.network.post(channel, Item::Packet(packet));
        Ok(())
    }

    fn acknowledge(&mut self, channel: ChannelId, value: u64) {
        self.network.post(channel, Item::Acknowledgement(value));
    }

    fn poll_acks(&mut self, channel: ChannelId, is_polling: bool) {
        let Some(end) = self.network.ends.get_mut(&channel) else { return };
        end.is_polling = is_polling;
        if let Some(value) = end.unheeded.take() {
            self.network.hand_over(channel, Item::Acknowledgement(value));
        }
    }

    fn heartbeat(&mut self, channel: ChannelId) {
        self.network.post(channel, Item::Heartbeat);
    }

    // The rest is for a driver, and the world is that.
}
