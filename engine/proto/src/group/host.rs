//! What the group protocol needs from the process around it.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use super::wire::Message;
use crate::datagram::FlowSeq;
use crate::reason::Loss;

/// The program's sockets, and the *carrier*: a socket of the engine's own, at which it is reached.
///
/// A *token* names one socket's membership of one feed. While it is live the socket discards the
/// kernel's copies. That is kept with the socket, so it outlives any one holder.
///
/// No method may wait.
pub trait GroupHost {
    fn random(&mut self) -> u64;
    fn count(&mut self, metric: GroupMetric, amount: u64);
    /// Sends from the carrier.
    fn send(&mut self, to: Peer, way: Way, header: &[u8], payload: &[u8]);

    /// Sends from the feed's own socket to its group, at the group port.
    fn announce(&mut self, feed: u64, bytes: &[u8]);
    /// Whether this process can write by itself to the socket `cookie`, which is on its host.
    fn reach(&mut self, feed: u64, cookie: u64) -> Reach;
    /// From now on the host writes the feed to that socket.
    fn add_local(&mut self, feed: u64, cookie: u64, token: u64);
    /// Renews the token, and says whether the socket is still a member.
    fn renew_local(&mut self, feed: u64, token: u64) -> bool;
    /// The feed is over, and so are the tokens that the host writes under.
    fn end_feed(&mut self, feed: u64);

    /// Sends kernel UDP from the socket itself.
    fn send_from(&mut self, cookie: u64, to: SocketAddr, bytes: &[u8]);
    /// Makes the token live, unless the socket has left or has no room for it, and then calls
    /// [`Groups::handle_subscribed`](super::Groups::handle_subscribed).
    fn subscribe(&mut self, request: Subscribe);
    /// Says whether the token is live, and keeps it so for another lease if `renews`.
    fn is_subscribed(&mut self, cookie: u64, token: u64, renews: bool) -> bool;
    fn unsubscribe(&mut self, cookie: u64, token: u64);
    /// `place.flow` is the token.
    fn deliver(
        &mut self,
        cookie: u64,
        channel: &Channel,
        place: FlowSeq,
        tos_and_ttl: [u8; 2],
        payload: &[u8],
    ) -> Verdict;

    /// This process's place on a fabric that carries the channel: its queue pair's number and its
    /// longest packet. Asking is what makes the host join, and stay. `local` is its own address.
    fn fabric(&mut self, local: IpAddr, channel: &Channel, is_sender: bool)
    -> Option<(u32, usize)>;
    /// One packet for all who have joined that fabric.
    fn multicast(&mut self, channel: &Channel, header: &[u8], payload: &[u8]);
}

#[derive(Clone, Copy, Debug)]
pub struct GroupConfig {
    pub carrier_port: u16,
    /// The longest that a handshake may keep a send waiting.
    pub discovery_timeout: Duration,
    /// `None` leaves no living member behind.
    pub stall_timeout: Option<Duration>,
}

/// What Linux looks at to decide who hears a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Channel {
    pub source: SocketAddr,
    pub group: SocketAddr,
    /// By which it leaves or arrives.
    pub interface: u32,
}

impl Channel {
    /// A port of the sending host. Over loopback, Linux may send with no source address.
    pub fn sender_at(&self, port: u16) -> SocketAddr {
        let mut sender = self.source;
        sender.set_port(port);
        if sender.ip().is_unspecified() { (Ipv4Addr::LOCALHOST, port).into() } else { sender }
    }
}

/// Another carrier, and the address at which it knows this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Peer {
    pub local: IpAddr,
    pub remote: SocketAddr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// For a send, this may become kernel UDP if no link works.
    Session,
    /// Kernel UDP within this host.
    Loopback,
    /// Kernel UDP from another.
    Kernel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemberId {
    pub cookie: u64,
    /// Known only to the socket's holders, and so shows a successor to be one.
    pub secret: u64,
}

/// What has come to the group port.
#[derive(Clone, Copy, Debug)]
pub enum Announcement {
    /// Asks the senders to this port to announce themselves.
    Solicitation {
        port: u16,
    },
    Feed(AnnouncedFeed),
}

#[derive(Clone, Copy, Debug)]
pub struct AnnouncedFeed {
    pub channel: Channel,
    pub(super) name: u64,
    pub(super) carrier: u16,
}

impl Announcement {
    /// `channel` says from where, to where and by what the datagram came.
    pub fn read(mut channel: Channel, bytes: &[u8]) -> Option<Self> {
        match Message::from_bytes(bytes)?.0 {
            Message::Solicit { port } => Some(Self::Solicitation { port }),
            Message::Announce { feed, port, carrier } => {
                channel.group.set_port(port);
                Some(Self::Feed(AnnouncedFeed { channel, name: feed, carrier }))
            }
            _ => None,
        }
    }
}

/// The name of the feed whose sender a message to the carrier is for. `None` if it is for members.
pub fn addressed_feed(bytes: &[u8]) -> Option<u64> {
    Some(Message::from_bytes(bytes)?.0).filter(|message| message.is_for_sender())?.feed()
}

/// A sender has paused, and waits for a socket to discard the kernel's copies.
#[derive(Clone, Copy, Debug)]
pub struct Subscribe {
    pub cookie: u64,
    pub channel: Channel,
    pub token: u64,
    pub(super) feed: u64,
    pub(super) from: Peer,
    pub(super) way: Way,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    SharedMemory,
    Session,
    /// Ask again soon.
    Unknown,
}

/// What a member did with a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It has it, or has dropped it and counted that.
    Done,
    Full,
    /// The token is not live.
    Left,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GroupMetric {
    /// Datagrams sent to one engine, other than repairs.
    Copies,
    /// Datagrams sent once for all engines.
    Multicasts,
    Repairs,
    Joins,
    LeftBehind,
    Lost(Loss),
    Malformed,
}

/// What feeds and receptions share.
pub(super) struct Context<H> {
    pub(super) config: GroupConfig,
    pub(super) host: H,
    pub(super) now: Instant,
    deadline: Option<Instant>,
}

impl<H: GroupHost> Context<H> {
    pub(super) fn new(config: GroupConfig, host: H, now: Instant) -> Self {
        Self { config, host, now, deadline: None }
    }

    pub(super) fn send(&mut self, to: Peer, way: Way, message: Message) {
        self.host.send(to, way, &message.to_bytes(), &[]);
    }

    pub(super) fn wake_at(&mut self, at: Instant) {
        self.deadline = Some(self.deadline.map_or(at, |due| due.min(at)));
    }

    /// Says whether `at` has come. If so it moves on by `interval`. Either way the timer is set.
    pub(super) fn is_due(&mut self, at: &mut Instant, interval: Duration) -> bool {
        let is_due = self.now >= *at;
        if is_due {
            *at = self.now + interval;
        }
        self.wake_at(*at);
        is_due
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub(super) fn take_due(&mut self) -> bool {
        self.deadline.take_if(|due| *due <= self.now).is_some()
    }
}
