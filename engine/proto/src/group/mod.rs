//! Reliable multicast, with no I/O, threads or clock. `docs/protocol.md` specifies it.
//!
//! A *feed* is the numbered datagrams from one socket of one process to one group and port. A
//! *member* is a socket that gets a feed through this protocol. Every other socket hears the kernel's
//! copies, and so does a member until its handshake ends: whatever fails leaves plain multicast.
//!
//! Nothing here relies on a message arriving, or arriving in order. Sessions only make that usual.

mod feed;
mod handshake;
mod host;
mod queue;
mod reception;
#[cfg(any(test, fuzzing))]
#[cfg_attr(not(test), allow(dead_code))]
#[doc(hidden)]
pub mod simulator;
mod subscriber;
mod wire;

use std::collections::BTreeMap;
use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use self::feed::Feed;
pub use self::feed::{FeedSummary, MemberSummary, Wait};
use self::host::Context;
pub use self::host::{
    AnnouncedFeed, Announcement, Channel, GroupConfig, GroupHost, GroupMetric, MemberId, Peer,
    Reach, Subscribe, Verdict, Way, addressed_feed,
};
use self::reception::Reception;
pub use self::reception::ReceptionSummary;
use self::wire::Message;

/// How long either end goes on without a word from the other.
pub const LEASE: Duration = Duration::from_secs(10);
/// The most pieces that a feed has on a fabric and not acknowledged, which receivers have room for.
pub const FABRIC_WINDOW: usize = 256;
/// How long a holder may leave a question unanswered before another may take its place.
const SUCCESSION: Duration = Duration::from_millis(100);
const MAX_RECEPTIONS: usize = 4096;

/// Feeds and members of one process. Several may share a carrier.
///
/// A driver calls [`Self::set_time`], then any other method, and comes back by [`Self::deadline`].
pub struct Groups<H> {
    cx: Context<H>,
    feeds: BTreeMap<u64, Feed>,
    /// By the sender's carrier and the feed's name, so that no sender can squat on another's.
    receptions: BTreeMap<(SocketAddr, u64), Reception>,
}

impl<H: GroupHost> Groups<H> {
    pub fn new(config: GroupConfig, host: H, now: Instant) -> Self {
        Self {
            cx: Context::new(config, host, now),
            feeds: BTreeMap::new(),
            receptions: BTreeMap::new(),
        }
    }

    pub fn host(&mut self) -> &mut H {
        &mut self.cx.host
    }

    /// Time never goes back.
    pub fn set_time(&mut self, now: Instant) {
        self.cx.now = self.cx.now.max(now);
    }

    // Sending.

    /// Starts to look for members. `name` is random.
    pub fn open(&mut self, name: u64, channel: Channel, never_waits: bool) {
        self.feeds.insert(name, Feed::new(name, channel, never_waits, &mut self.cx));
    }

    /// Why the feed takes no datagram now. Nor may the kernel's copy of one be sent.
    pub fn obstacle(&mut self, name: u64) -> Option<Wait> {
        self.feeds.get_mut(&name)?.obstacle(&mut self.cx)
    }

    /// Sends a datagram to the members that the host does not write to itself.
    pub fn send(&mut self, name: u64, tos_and_ttl: [u8; 2], payload: &[IoSlice<'_>]) {
        if let Some(feed) = self.feeds.get_mut(&name) {
            feed.send(tos_and_ttl, payload, &mut self.cx);
        }
    }

    /// Whether [`Self::send`] has anyone to send to.
    pub fn has_subscribers(&self, name: u64) -> bool {
        self.feeds.get(&name).is_some_and(Feed::has_subscribers)
    }

    /// The feed ends once its members have what was sent.
    pub fn close(&mut self, name: u64) {
        if let Some(feed) = self.feeds.get_mut(&name) {
            feed.close(&mut self.cx);
        }
    }

    /// Ends every feed at once, and counts what members still lack.
    pub fn abandon_feeds(&mut self) {
        std::mem::take(&mut self.feeds).into_values().for_each(|it| it.end(&mut self.cx));
    }

    pub fn has_feeds(&self) -> bool {
        !self.feeds.is_empty()
    }

    /// When a member that lacks something last came closer to having it.
    pub fn last_progress(&self) -> Option<Instant> {
        self.feeds.values().filter_map(Feed::last_progress).max()
    }

    // Receiving.

    /// What asks the senders to `port` to announce themselves.
    pub fn solicitation(port: u16) -> Vec<u8> {
        Message::Solicit { port }.to_bytes().to_vec()
    }

    /// Whether the socket has begun to join some feed, and is not yet a member.
    pub fn is_joining(&self, cookie: u64) -> bool {
        self.receptions.values().any(|reception| reception.is_joining(cookie))
    }

    /// This process no longer serves the socket. If another may, its senders are left to find that.
    pub fn release(&mut self, cookie: u64, may_have_successor: bool) {
        for reception in self.receptions.values_mut() {
            reception.release(cookie, may_have_successor, &mut self.cx);
        }
    }

    // The network.

    pub fn handle_solicitation(&mut self, port: u16) {
        self.feeds.values_mut().for_each(|feed| feed.on_solicit(port, &mut self.cx));
    }

    /// `members` are this process's sockets that have joined, and that Linux would give the feed.
    pub fn handle_announcement(&mut self, feed: AnnouncedFeed, members: &[MemberId]) {
        let AnnouncedFeed { channel, name, carrier } = feed;
        let sender = channel.sender_at(carrier);
        let key = (sender, name);
        let has_room = self.receptions.len() < MAX_RECEPTIONS || self.receptions.contains_key(&key);
        if has_room && !members.is_empty() {
            let new = || Reception::new(name, sender, channel);
            let reception = self.receptions.entry(key).or_insert_with(new);
            reception.on_announce(&channel, members, &mut self.cx);
        }
    }

    /// The host has done what it could about a request.
    pub fn handle_subscribed(&mut self, request: Subscribe, is_live: bool) {
        let Subscribe { cookie, token, feed, from, way, .. } = request;
        let reception = self.receptions.get_mut(&(from.remote, feed));
        if reception.is_some_and(|it| it.on_subscribed(token, way, is_live)) {
            return self.cx.send(from, way, Message::Ready { feed, token });
        }
        if is_live {
            self.cx.host.unsubscribe(cookie, token);
        }
        self.cx.send(from, way, Message::Leave { feed, token });
    }

    /// A datagram has come to the carrier.
    pub fn handle_message(&mut self, from: Peer, way: Way, bytes: &[u8]) {
        let Some((message, payload)) = Message::from_bytes(bytes) else {
            return self.cx.host.count(GroupMetric::Malformed, 1);
        };
        let Some(name) = message.feed() else { return };
        if message.is_for_sender() {
            if let Some(feed) = self.feeds.get_mut(&name) {
                feed.on_message(from, way, message, &mut self.cx);
            }
        } else if let Some(reception) = self.receptions.get_mut(&(from.remote, name)) {
            reception.on_message(from, way, message, payload, &mut self.cx);
        }
    }

    /// A packet has come by a fabric, from the queue pair numbered `origin`. InfiniBand gives no `source`.
    pub fn handle_fabric(&mut self, source: Option<IpAddr>, origin: u32, bytes: &[u8]) {
        let Some((Message::Data { piece }, payload)) = Message::from_bytes(bytes) else { return };
        for ((sender, name), reception) in &mut self.receptions {
            if *name == piece.feed && source.is_none_or(|source| source == sender.ip()) {
                reception.on_fabric(origin, piece, payload, &mut self.cx);
            }
        }
    }

    // Time.

    /// When [`Self::handle_timers`] next has work.
    pub fn deadline(&self) -> Option<Instant> {
        self.cx.deadline()
    }

    pub fn handle_timers(&mut self) {
        if !self.cx.take_due() {
            return;
        }
        let cx = &mut self.cx;
        let ended = self.feeds.iter_mut().filter_map(|(name, it)| {
            it.on_timer(cx);
            it.is_over().then_some(*name)
        });
        for name in ended.collect::<Vec<_>>() {
            self.feeds.remove(&name).into_iter().for_each(|feed| feed.end(cx));
        }
        self.receptions.retain(|_, reception| {
            reception.on_timer(cx);
            !reception.is_over()
        });
    }

    // Reports.

    pub fn feeds(&self) -> impl Iterator<Item = FeedSummary> {
        self.feeds.values().map(Feed::summary)
    }

    pub fn receptions(&self) -> impl Iterator<Item = ReceptionSummary> {
        self.receptions.values().filter_map(Reception::summary)
    }
}
