//! The sending end of a feed.

use std::collections::{BTreeMap, BTreeSet};
use std::io::IoSlice;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::handshake::Handshake;
use super::host::{Channel, Context, GroupHost, GroupMetric, MemberId, Peer, Way};
use super::queue::{Datagram, OVERHEAD_BYTES, Queue};
use super::subscriber::Subscriber;
use super::wire::{DATA_HEADER_BYTES, Message, Status};
use super::{FABRIC_WINDOW, LEASE};
use crate::reason::Loss;

/// How far the feed runs ahead of its slowest member.
pub(super) const WINDOW_BYTES: usize = 1 << 20;
/// What is kept for a member that nobody waits for.
pub(super) const HISTORY_BYTES: usize = 8 << 20;
/// With its header, this fits a UDP datagram.
const SESSION_PIECE_BYTES: usize = 65_000;
const MAX_MEMBERS: usize = 1024;
const MAX_HANDSHAKES: usize = 256;
/// Announcements start this close, and slow down as the feed ages.
const FIRST_ANNOUNCE: Duration = Duration::from_millis(2);
const BUSY_ANNOUNCE: Duration = Duration::from_millis(100);
const IDLE_ANNOUNCE: Duration = Duration::from_secs(1);
/// The longest pause for a switch, where no member may slow anyone.
pub(super) const BRIEF_SWITCH: Duration = Duration::from_millis(5);

/// Why a feed takes no datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// Members are being found. This ends within the discovery timeout.
    Handshake,
    /// A member is a whole window behind.
    SlowMember,
}

#[derive(Clone, Debug)]
pub struct FeedSummary {
    pub name: u64,
    pub channel: Channel,
    /// Those that the host does not write to itself.
    pub members: Vec<MemberSummary>,
}

#[derive(Clone, Copy, Debug)]
pub struct MemberSummary {
    pub address: SocketAddr,
    /// Datagrams sent that it is not known to have.
    pub lag: u64,
    pub repairs: u64,
    pub hears_fabric: bool,
    pub is_left_behind: bool,
}

pub(super) struct Feed {
    name: u64,
    channel: Channel,
    never_waits: bool,
    queue: Queue,
    /// These three are by token.
    handshakes: BTreeMap<u64, Handshake>,
    subscribers: BTreeMap<u64, Subscriber>,
    locals: BTreeMap<u64, (MemberId, Peer)>,
    fabric: Option<(u32, usize)>,
    opened_at: Instant,
    sent_at: Instant,
    announced_at: Instant,
    announce_at: Instant,
    is_closed: bool,
}

impl Feed {
    pub fn new<H: GroupHost>(
        name: u64,
        channel: Channel,
        never_waits: bool,
        cx: &mut Context<H>,
    ) -> Self {
        let mut feed = Self {
            name,
            channel,
            never_waits,
            queue: Queue::new(),
            handshakes: BTreeMap::new(),
            subscribers: BTreeMap::new(),
            locals: BTreeMap::new(),
            fabric: None,
            opened_at: cx.now,
            sent_at: cx.now,
            announced_at: cx.now,
            announce_at: cx.now,
            is_closed: false,
        };
        feed.on_timer(cx);
        feed
    }

    // Sending.

    pub fn obstacle<H: GroupHost>(&mut self, cx: &mut Context<H>) -> Option<Wait> {
        if cx.now - self.announced_at >= LEASE / 2 {
            self.on_timer(cx);
        }
        self.sent_at = cx.now;
        let (timeout, age) = (cx.config.discovery_timeout, cx.now - self.opened_at);
        let longest_switch = if self.never_waits { BRIEF_SWITCH } else { timeout };
        let is_opening = age < timeout / 5 || age < timeout && !self.handshakes.is_empty();
        let is_pausing =
            |it: &Handshake| it.paused_at().is_some_and(|at| cx.now - at < longest_switch);
        if is_opening || self.handshakes.values().any(is_pausing) {
            return Some(Wait::Handshake);
        }
        self.leave_stuck_behind(cx);
        let is_full = |next| self.queue.charge_from(next) >= WINDOW_BYTES;
        (!self.never_waits && self.slowest().is_some_and(is_full)).then_some(Wait::SlowMember)
    }

    pub fn has_subscribers(&self) -> bool {
        !self.subscribers.is_empty()
    }

    pub fn send<H: GroupHost>(
        &mut self,
        tos_and_ttl: [u8; 2],
        parts: &[IoSlice<'_>],
        cx: &mut Context<H>,
    ) {
        if self.subscribers.is_empty() {
            return;
        }
        let mut payload = Vec::with_capacity(parts.iter().map(|part| part.len()).sum());
        parts.iter().for_each(|part| payload.extend_from_slice(part));
        let (datagram, place) = (Datagram { tos_and_ttl, payload }, (self.name, self.queue.end()));
        let mut charge = datagram.payload.len() + OVERHEAD_BYTES;
        let is_awaited = self.subscribers.values().any(|it| it.report().has_fabric);
        let fabric = self.fabric.filter(|_| is_awaited);
        if let Some((_, packet_bytes)) = fabric {
            let mut pieces = 0;
            datagram.cut(place, packet_bytes - DATA_HEADER_BYTES, |header, payload| {
                cx.host.multicast(&self.channel, header, payload);
                pieces += 1;
            });
            cx.host.count(GroupMetric::Multicasts, 1);
            charge = charge.max(pieces * (WINDOW_BYTES / FABRIC_WINDOW));
        }
        let mut peers = BTreeSet::new();
        for subscriber in self.subscribers.values_mut() {
            subscriber.note_send(place.1, cx);
            let is_served = fabric.is_some() && subscriber.report().hears_fabric;
            if !is_served && !subscriber.is_left_behind() && peers.insert(subscriber.peer()) {
                send_over_session(&datagram, place, subscriber.peer(), cx);
                cx.host.count(GroupMetric::Copies, 1);
            }
        }
        self.queue.push(datagram, charge);
        self.trim();
    }

    /// The first datagram that a member who is waited for lacks.
    fn slowest(&self) -> Option<u64> {
        let awaited = self.subscribers.values().filter(|it| !it.is_left_behind());
        awaited.map(|it| it.report().next).min()
    }

    fn trim(&mut self) {
        let wanted = self.subscribers.values().map(|it| it.report().next).min().unwrap_or(u64::MAX);
        self.queue.trim(|sequence, charge| sequence < wanted || charge > HISTORY_BYTES);
    }

    /// A member's own engine drops for a stuck reader after the timeout, and gets to do so first.
    fn leave_stuck_behind<H: GroupHost>(&mut self, cx: &mut Context<H>) {
        let patience = cx.config.stall_timeout.map(|timeout| timeout + timeout / 8);
        for subscriber in self.subscribers.values_mut().filter(|it| !it.is_left_behind()) {
            let (next, idle) = (subscriber.report().next, cx.now - subscriber.progressed_at());
            let is_in_the_way = self.queue.charge_from(next) >= WINDOW_BYTES
                || self.is_closed && next < self.queue.end();
            if is_in_the_way && patience.is_some_and(|it| idle >= it.max(BUSY_ANNOUNCE)) {
                subscriber.leave_behind();
                cx.host.count(GroupMetric::LeftBehind, 1);
            }
        }
    }

    // Messages.

    pub fn on_solicit<H: GroupHost>(&mut self, port: u16, cx: &mut Context<H>) {
        if port == self.channel.group.port() {
            self.announce_at = self.announce_at.min(self.announced_at + FIRST_ANNOUNCE);
            cx.wake_at(self.announce_at);
        }
    }

    pub fn on_message<H: GroupHost>(
        &mut self,
        from: Peer,
        way: Way,
        message: Message,
        cx: &mut Context<H>,
    ) {
        match message {
            Message::Join { cookie, secret, carrier, .. }
                if from.remote.port() == self.channel.group.port()
                    && from.local == self.channel.sender_at(0).ip()
                    && !self.is_closed =>
            {
                let mut peer = from;
                peer.remote.set_port(carrier);
                self.on_join(MemberId { cookie, secret }, (peer, way), cx);
            }
            Message::Accept { token, .. } => self.on_accept(token, from, way, cx),
            Message::Ready { token, .. } => self.on_ready(token, cx),
            Message::Report { token, report, .. } => {
                if let Some(subscriber) = self.subscribers.get_mut(&token) {
                    subscriber.on_report(report, self.queue.end(), cx.now);
                    self.trim();
                }
            }
            Message::Missing { token, first, end, .. } => self.repair(token, first, end, cx),
            Message::Leave { token, .. } => {
                self.handshakes.remove(&token);
                self.subscribers.remove(&token);
                self.trim();
            }
            _ => {}
        }
        if self.is_closed {
            cx.wake_at(cx.now);
        }
    }

    fn on_join<H: GroupHost>(
        &mut self,
        member: MemberId,
        (peer, way): (Peer, Way),
        cx: &mut Context<H>,
    ) {
        if let Some((token, known)) = self.handshakes.iter_mut().find(|it| it.1.member() == member)
        {
            known.offer_to((peer, way), cx.now);
            return known.advance(self.name, *token, cx);
        }
        let is_known = self
            .locals
            .iter()
            .any(|(token, (known, _))| *known == member && cx.host.renew_local(self.name, *token));
        let is_full = self.handshakes.len() >= MAX_HANDSHAKES
            || self.subscribers.len() + self.locals.len() >= MAX_MEMBERS;
        if is_known || is_full {
            return;
        }
        let token = match self.subscribers.iter().find(|(_, it)| it.member() == member) {
            None => cx.host.random(),
            Some((token, it)) if it.peer() == peer || it.may_be_succeeded(cx.now) => *token,
            Some(_) => return,
        };
        let handshake = Handshake::new(member, (peer, way), cx.now);
        self.handshakes.entry(token).or_insert(handshake).advance(self.name, token, cx);
    }

    fn on_accept<H: GroupHost>(&mut self, token: u64, from: Peer, way: Way, cx: &mut Context<H>) {
        let handshake = self.handshakes.get_mut(&token);
        let Some(handshake) = handshake.filter(|it| it.is_accepted_by(from, way)) else { return };
        if let Some(subscriber) = self.subscribers.get_mut(&token) {
            subscriber.move_to(handshake.peer(), cx.now);
            self.handshakes.remove(&token);
            self.send_statuses(cx);
        } else {
            handshake.begin_switch(cx.now);
            handshake.advance(self.name, token, cx);
        }
    }

    fn on_ready<H: GroupHost>(&mut self, token: u64, cx: &mut Context<H>) {
        if !self.handshakes.get(&token).is_some_and(Handshake::is_switching) {
            return;
        }
        let Some(handshake) = self.handshakes.remove(&token) else { return };
        let (member, peer) = (handshake.member(), handshake.peer());
        cx.host.count(GroupMetric::Joins, 1);
        if handshake.is_local() {
            self.locals.insert(token, (member, peer));
            cx.host.add_local(self.name, member.cookie, token);
        } else {
            self.subscribers.insert(token, Subscriber::new(member, peer, self.queue.end(), cx.now));
            self.send_statuses(cx);
        }
    }

    fn repair<H: GroupHost>(&mut self, token: u64, first: u64, end: u64, cx: &mut Context<H>) {
        let Some(subscriber) = self.subscribers.get_mut(&token) else { return };
        let first = first.max(subscriber.report().next).max(self.queue.first());
        let (mut datagrams, mut bytes) = (0, 0);
        for sequence in first..end {
            let datagram = self.queue.get(sequence).filter(|_| bytes < WINDOW_BYTES);
            let Some(datagram) = datagram else { break };
            send_over_session(datagram, (self.name, sequence), subscriber.peer(), cx);
            (datagrams, bytes) = (datagrams + 1, bytes + datagram.payload.len() + OVERHEAD_BYTES);
        }
        subscriber.note_repairs(datagrams);
        cx.host.count(GroupMetric::Repairs, datagrams);
    }

    // Time.

    pub fn on_timer<H: GroupHost>(&mut self, cx: &mut Context<H>) {
        let (name, end, now) = (self.name, self.queue.end(), cx.now);
        if now - self.announced_at >= LEASE / 2 {
            // This process has been stopped, and its members may have given up on it.
            self.opened_at = now;
        }
        let longest =
            if now - self.sent_at < IDLE_ANNOUNCE { BUSY_ANNOUNCE } else { IDLE_ANNOUNCE };
        let pause = ((now - self.opened_at) / 2).clamp(FIRST_ANNOUNCE, longest);
        if cx.is_due(&mut self.announce_at, pause) {
            self.announced_at = now;
            self.locals.retain(|token, _| cx.host.renew_local(name, *token));
            if !self.is_closed {
                let (port, carrier) = (self.channel.group.port(), cx.config.carrier_port);
                cx.host.announce(name, &Message::Announce { feed: name, port, carrier }.to_bytes());
            }
        }
        self.handshakes.retain(|token, handshake| {
            handshake.advance(name, *token, cx);
            // A socket that has switched hears nothing until this ends.
            now - handshake.since()
                < if handshake.paused_at().is_some() { LEASE } else { LEASE / 4 }
        });
        self.subscribers.retain(|token, subscriber| {
            let is_dead = subscriber.is_dead(now);
            if is_dead {
                dismiss((name, *token), subscriber, end, Loss::PeerDied, cx);
            }
            !is_dead
        });
        self.leave_stuck_behind(cx);
        self.trim();
        self.send_statuses(cx);
    }

    fn send_statuses<H: GroupHost>(&mut self, cx: &mut Context<H>) {
        let local = self.channel.source.ip();
        self.fabric =
            self.has_subscribers().then(|| cx.host.fabric(local, &self.channel, true)).flatten();
        let status = Status {
            next: self.queue.first(),
            first: self.queue.first(),
            end: self.queue.end(),
            origin: self.fabric.map_or(0, |(origin, _)| origin),
            never_waits: self.never_waits,
        };
        for (token, subscriber) in &mut self.subscribers {
            subscriber.send_status_if_due((self.name, *token), status, cx);
        }
    }

    // Ending.

    pub fn close<H: GroupHost>(&mut self, cx: &mut Context<H>) {
        self.is_closed = true;
        cx.wake_at(cx.now);
    }

    pub fn is_over(&self) -> bool {
        self.is_closed && self.slowest().is_none_or(|next| next == self.queue.end())
    }

    pub fn last_progress(&self) -> Option<Instant> {
        let lacking = self.subscribers.values().filter(|it| it.report().next < self.queue.end());
        lacking.map(Subscriber::progressed_at).max()
    }

    pub fn end<H: GroupHost>(self, cx: &mut Context<H>) {
        let feed = self.name;
        cx.host.end_feed(feed);
        for (&token, subscriber) in &self.subscribers {
            let reason =
                if subscriber.is_left_behind() { Loss::StallTimeout } else { Loss::Linger };
            dismiss((feed, token), subscriber, self.queue.end(), reason, cx);
        }
        for (&token, handshake) in self.handshakes.iter().filter(|(_, it)| it.paused_at().is_some())
        {
            let way = if handshake.is_local() { Way::Loopback } else { Way::Session };
            cx.send(handshake.peer(), way, Message::End { feed, token });
        }
        for (token, (_, peer)) in self.locals {
            cx.send(peer, Way::Loopback, Message::End { feed, token });
        }
    }

    pub fn summary(&self) -> FeedSummary {
        let summarise = |it: &Subscriber| MemberSummary {
            address: SocketAddr::new(it.peer().remote.ip(), self.channel.group.port()),
            lag: self.queue.end() - it.report().next,
            repairs: it.repairs(),
            hears_fabric: it.report().hears_fabric,
            is_left_behind: it.is_left_behind(),
        };
        let members = self.subscribers.values().map(summarise).collect();
        FeedSummary { name: self.name, channel: self.channel, members }
    }
}

fn send_over_session<H: GroupHost>(
    datagram: &Datagram,
    place: (u64, u64),
    to: Peer,
    cx: &mut Context<H>,
) {
    datagram.cut(place, SESSION_PIECE_BYTES, |header, payload| {
        cx.host.send(to, Way::Session, header, payload);
    });
}

/// Counts what a member is not known to have, and tells it to go back to the kernel's copies.
fn dismiss<H: GroupHost>(
    (feed, token): (u64, u64),
    subscriber: &Subscriber,
    end: u64,
    reason: Loss,
    cx: &mut Context<H>,
) {
    if subscriber.report().next < end {
        cx.host.count(GroupMetric::Lost(reason), end - subscriber.report().next);
    }
    cx.send(subscriber.peer(), Way::Session, Message::End { feed, token });
}
