//! The receiving end of a feed. One copy serves all of a process's members.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::feed::{HISTORY_BYTES, WINDOW_BYTES};
use super::host::{
    Channel, Context, GroupHost, GroupMetric, MemberId, Peer, Subscribe, Verdict, Way,
};
use super::queue::{Assembler, Datagram, OVERHEAD_BYTES};
use super::subscriber::IDLE_STATUS;
use super::wire::{Message, Piece, Report, Status};
use super::{FABRIC_WINDOW, LEASE};
use crate::datagram::FlowSeq;
use crate::reason::Loss;

/// How soon a full socket is tried again.
const RETRY: Duration = Duration::from_millis(1);
const REVIEW: Duration = Duration::from_millis(500);
/// How long a request for repairs is given before it is repeated.
const REPAIR_PATIENCE: Duration = Duration::from_millis(20);
const MAX_REQUESTS: usize = 64;
/// A fabric that has lost this many in a row counts as not working.
const FABRIC_SLACK: u64 = 16;
/// A member reports each time it has dealt with this much.
const REPORT_BYTES: usize = WINDOW_BYTES / 4;
/// No feed gets this far, and sums below it cannot overflow.
const MAX_SEQUENCE: u64 = 1 << 62;

#[derive(Clone, Copy, Debug)]
pub struct ReceptionSummary {
    pub channel: Channel,
    /// The sender is on this host, and writes to the members itself.
    pub is_local: bool,
    /// Datagrams known to have been sent that the slowest member has yet to be given.
    pub lag: u64,
    /// Datagrams asked for again.
    pub repairs: u64,
    pub hears_fabric: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Joining,
    Offered,
    /// The token is live.
    Switched,
    /// The same, and the sender writes to the socket itself, so it says no more.
    Local,
    Receiving {
        next: u64,
    },
}

struct Member {
    id: MemberId,
    token: u64,
    state: State,
    heard_at: Instant,
    unreported_bytes: usize,
    /// The sender has nothing below this any more, and why.
    gone_below: (u64, Loss),
}

impl Member {
    fn next(&self) -> Option<u64> {
        match self.state {
            State::Receiving { next } => Some(next),
            _ => None,
        }
    }

    /// A holder that the sender no longer speaks to may be needed again.
    fn is_served(&self, now: Instant) -> bool {
        self.state == State::Local
            || self.has_switched() && now - self.heard_at < IDLE_STATUS * 5 / 4
    }

    fn has_switched(&self) -> bool {
        !matches!(self.state, State::Joining | State::Offered)
    }
}

pub(super) struct Reception {
    name: u64,
    sender: Peer,
    channel: Channel,
    members: Vec<Member>,
    /// What has come out of turn, or has found some member full.
    held: BTreeMap<u64, Datagram>,
    held_bytes: usize,
    /// For the session and for the fabric.
    assemblers: [Assembler; 2],
    /// All below this has come, or has been asked for.
    end: u64,
    /// The sender's queue pair, or 0.
    origin: u32,
    has_fabric: bool,
    fabric_end: u64,
    hears_fabric: bool,
    repairs: u64,
    asked_at: Option<Instant>,
    review_at: Option<Instant>,
}

impl Reception {
    pub fn new(name: u64, sender: SocketAddr, channel: Channel) -> Self {
        Self {
            name,
            // The offer says at which address the sender knows this host.
            sender: Peer { local: sender.ip(), remote: sender },
            channel,
            members: Vec::new(),
            held: BTreeMap::new(),
            held_bytes: 0,
            assemblers: Default::default(),
            end: 0,
            origin: 0,
            has_fabric: false,
            fabric_end: 0,
            hears_fabric: false,
            repairs: 0,
            asked_at: None,
            review_at: None,
        }
    }

    // Joining and leaving.

    pub fn on_announce<H: GroupHost>(
        &mut self,
        channel: &Channel,
        members: &[MemberId],
        cx: &mut Context<H>,
    ) {
        if *channel != self.channel {
            return;
        }
        self.drop_unsubscribed(cx);
        for &id in members {
            match self.members.iter().find(|member| member.id == id) {
                Some(member) if member.is_served(cx.now) => continue,
                Some(_) => {}
                None => self.members.push(Member {
                    id,
                    token: 0,
                    state: State::Joining,
                    heard_at: cx.now,
                    unreported_bytes: 0,
                    gone_below: (0, Loss::StallTimeout),
                }),
            }
            let (MemberId { cookie, secret }, carrier) = (id, cx.config.carrier_port);
            let join = Message::Join { feed: self.name, cookie, secret, carrier };
            cx.host.send_from(cookie, self.sender.remote, &join.to_bytes());
        }
        cx.wake_at(cx.now + REVIEW);
    }

    pub fn is_joining(&self, cookie: u64) -> bool {
        self.members.iter().any(|it| it.id.cookie == cookie && !it.has_switched())
    }

    pub fn release<H: GroupHost>(
        &mut self,
        cookie: u64,
        may_have_successor: bool,
        cx: &mut Context<H>,
    ) {
        let Some(index) = self.members.iter().position(|it| it.id.cookie == cookie) else { return };
        if may_have_successor {
            self.report(index, cx);
            self.members.remove(index);
        } else {
            self.leave(index, cx);
        }
    }

    fn leave<H: GroupHost>(&mut self, index: usize, cx: &mut Context<H>) {
        let member = self.members.remove(index);
        cx.host.unsubscribe(member.id.cookie, member.token);
        if member.next().is_some() {
            cx.send(
                self.sender,
                Way::Session,
                Message::Leave { feed: self.name, token: member.token },
            );
        }
    }

    fn drop_unsubscribed<H: GroupHost>(&mut self, cx: &mut Context<H>) {
        for index in (0..self.members.len()).rev() {
            let Member { id, token, .. } = self.members[index];
            if self.members[index].has_switched() && !cx.host.is_subscribed(id.cookie, token, false)
            {
                self.leave(index, cx);
            }
        }
    }

    // Messages.

    pub fn on_message<H: GroupHost>(
        &mut self,
        from: Peer,
        way: Way,
        message: Message,
        payload: &[u8],
        cx: &mut Context<H>,
    ) {
        let feed = self.name;
        let find = |token| {
            self.members.iter().position(|it| it.token == token && it.state != State::Joining)
        };
        match message {
            Message::Data { piece } => self.on_piece(piece, payload, false, cx),
            // Only a session shows that a peer on another host is admitted.
            Message::Offer { secret, token, .. } if way != Way::Kernel => {
                let is_meant = |it: &&mut Member| {
                    it.id.secret == secret && (it.token == token || !it.is_served(cx.now))
                };
                if let Some(member) = self.members.iter_mut().find(is_meant) {
                    if member.has_switched() && member.token != token {
                        cx.host.unsubscribe(member.id.cookie, member.token);
                    }
                    if !member.has_switched() || member.token != token {
                        (member.token, member.state) = (token, State::Offered);
                    }
                    member.heard_at = cx.now;
                    self.sender = from;
                    cx.send(from, way, Message::Accept { feed, token });
                }
            }
            Message::Switch { token, .. } => {
                let way = if way == Way::Kernel { Way::Session } else { way };
                match find(token).map(|index| &self.members[index]) {
                    None => cx.send(from, way, Message::Leave { feed, token }),
                    Some(it) if it.has_switched() => {
                        cx.send(from, way, Message::Ready { feed, token })
                    }
                    Some(Member { id: MemberId { cookie, .. }, .. }) => {
                        let (cookie, channel) = (*cookie, self.channel);
                        cx.host.subscribe(Subscribe { cookie, channel, token, feed, from, way });
                    }
                }
            }
            Message::Status { token, status, .. }
                if status.next.max(status.first).max(status.end) < MAX_SEQUENCE =>
            {
                find(token).into_iter().for_each(|index| self.on_status(index, status, cx));
            }
            Message::End { token, .. } => {
                if let Some(member) = find(token).map(|index| self.members.remove(index)) {
                    cx.host.unsubscribe(member.id.cookie, token);
                }
            }
            _ => {}
        }
    }

    /// Says whether the token is that of a member that has switched.
    pub fn on_subscribed(&mut self, token: u64, way: Way, is_live: bool) -> bool {
        let Some(member) = self.members.iter_mut().find(|it| it.token == token) else {
            return false;
        };
        if member.state == State::Offered && is_live {
            member.state = if way == Way::Loopback { State::Local } else { State::Switched };
        }
        member.has_switched()
    }

    fn on_status<H: GroupHost>(&mut self, index: usize, status: Status, cx: &mut Context<H>) {
        let member = &mut self.members[index];
        member.heard_at = cx.now;
        let is_new = member.next().is_none();
        member.state = State::Receiving { next: member.next().unwrap_or(0).max(status.next) };
        if !cx.host.is_subscribed(member.id.cookie, member.token, true) {
            return self.leave(index, cx);
        }
        let reason = if status.never_waits { Loss::NoWait } else { Loss::StallTimeout };
        member.gone_below = (member.gone_below.0.max(status.first), reason);
        let token = member.token;
        self.origin = status.origin;
        self.has_fabric =
            status.origin != 0 && cx.host.fabric(self.sender.local, &self.channel, false).is_some();
        self.hears_fabric =
            self.has_fabric && self.fabric_end != 0 && self.fabric_end + FABRIC_SLACK >= status.end;
        self.end = self.end.max(status.end);
        self.drain(cx);
        if is_new || self.asked_at.is_none_or(|at| cx.now - at >= REPAIR_PATIENCE) {
            self.ask_for_gaps(0, status.end, cx);
        }
        let index = self.members.iter().position(|it| it.token == token);
        index.into_iter().for_each(|index| self.report(index, cx));
    }

    pub fn on_fabric<H: GroupHost>(
        &mut self,
        origin: u32,
        piece: Piece,
        payload: &[u8],
        cx: &mut Context<H>,
    ) {
        if origin == self.origin && origin != 0 {
            self.on_piece(piece, payload, true, cx);
        }
    }

    fn on_piece<H: GroupHost>(
        &mut self,
        piece: Piece,
        payload: &[u8],
        is_by_fabric: bool,
        cx: &mut Context<H>,
    ) {
        let Piece { sequence, tos_and_ttl, .. } = piece;
        if sequence >= MAX_SEQUENCE || self.slowest().is_none() {
            return;
        }
        let joined;
        let payload = if piece.offset == 0 && payload.len() == piece.length.into() {
            payload
        } else {
            joined = self.assemblers[usize::from(is_by_fabric)].add(piece, payload);
            let Some(whole) = &joined else { return };
            whole
        };
        if is_by_fabric {
            self.fabric_end = self.fabric_end.max(sequence + 1);
        }
        // While both ways bring the feed, either may be ahead.
        if is_by_fabric == self.hears_fabric && sequence >= self.end {
            self.ask_for_gaps(self.end, sequence, cx);
            self.end = sequence + 1;
        }
        if self.held.contains_key(&sequence) {
            return;
        }
        let is_turn = self.offer(sequence, tos_and_ttl, payload, cx);
        // There is always room for what the slowest member needs next.
        let has_room = self.held_bytes < HISTORY_BYTES || self.slowest() == Some(sequence);
        if self.slowest().is_some_and(|next| next <= sequence) && has_room {
            self.held_bytes += payload.len() + OVERHEAD_BYTES;
            self.held.insert(sequence, Datagram { tos_and_ttl, payload: payload.to_vec() });
        }
        if is_turn && !self.held.is_empty() {
            self.drain(cx);
        }
    }

    // Delivery.

    fn slowest(&self) -> Option<u64> {
        self.members.iter().filter_map(Member::next).min()
    }

    /// Gives a datagram to the members whose turn it is. Says whether any took it.
    fn offer<H: GroupHost>(
        &mut self,
        sequence: u64,
        tos_and_ttl: [u8; 2],
        payload: &[u8],
        cx: &mut Context<H>,
    ) -> bool {
        let mut is_taken = false;
        for index in (0..self.members.len()).rev() {
            let member = &mut self.members[index];
            if member.next() != Some(sequence) {
                continue;
            }
            let place = FlowSeq { flow: member.token, sequence };
            match cx.host.deliver(member.id.cookie, &self.channel, place, tos_and_ttl, payload) {
                Verdict::Full => cx.wake_at(cx.now + RETRY),
                Verdict::Left => self.leave(index, cx),
                Verdict::Done => {
                    let least = if self.has_fabric { WINDOW_BYTES / FABRIC_WINDOW } else { 0 };
                    member.unreported_bytes += least.max(payload.len() + OVERHEAD_BYTES);
                    (member.state, is_taken) = (State::Receiving { next: sequence + 1 }, true);
                    if member.unreported_bytes >= REPORT_BYTES {
                        self.report(index, cx);
                    }
                }
            }
        }
        is_taken
    }

    /// Delivers what is held, as far as each member has room and there is no gap.
    fn drain<H: GroupHost>(&mut self, cx: &mut Context<H>) {
        let mut held = std::mem::take(&mut self.held);
        let mut at = 0;
        loop {
            self.skip_what_is_gone(&held, cx);
            let turns = self.members.iter().filter_map(Member::next).filter(|next| *next >= at);
            let Some(sequence) = turns.min() else { break };
            if let Some(datagram) = held.get(&sequence) {
                self.offer(sequence, datagram.tos_and_ttl, &datagram.payload, cx);
            }
            at = sequence + 1;
        }
        let slowest = self.slowest().unwrap_or(u64::MAX);
        while let Some(entry) = held.first_entry().filter(|entry| *entry.key() < slowest) {
            self.held_bytes -= entry.remove().payload.len() + OVERHEAD_BYTES;
        }
        self.held = held;
    }

    fn skip_what_is_gone<H: GroupHost>(
        &mut self,
        held: &BTreeMap<u64, Datagram>,
        cx: &mut Context<H>,
    ) {
        for member in &mut self.members {
            let (first, reason) = member.gone_below;
            let Some(next) = member.next().filter(|next| *next < first) else { continue };
            let resume = held.range(next..first).next().map_or(first, |(sequence, _)| *sequence);
            if resume > next {
                cx.host.count(GroupMetric::Lost(reason), resume - next);
                member.state = State::Receiving { next: resume };
            }
        }
    }

    fn ask_for_gaps<H: GroupHost>(&mut self, from: u64, to: u64, cx: &mut Context<H>) {
        if from >= to {
            return;
        }
        // Repairs for a member that another holder has taken over would go to that holder.
        let served = self.members.iter().filter(|it| it.is_served(cx.now));
        let receiving = served.filter_map(|it| Some((it.next()?, it.token)));
        let Some((slowest, token)) = receiving.min() else { return };
        let (mut first, mut requests) = (from.max(slowest).min(to), 0);
        for end in self.held.range(first..to).map(|(sequence, _)| *sequence).chain([to]) {
            if first < end && requests < MAX_REQUESTS {
                let missing = Message::Missing { feed: self.name, token, first, end };
                cx.send(self.sender, Way::Session, missing);
                self.repairs = self.repairs.saturating_add(end - first);
                (self.asked_at, requests) = (Some(cx.now), requests + 1);
            }
            first = end + 1;
        }
    }

    fn report<H: GroupHost>(&mut self, index: usize, cx: &mut Context<H>) {
        let member = &mut self.members[index];
        let Some(next) = member.next() else { return };
        member.unreported_bytes = 0;
        let report = Report { next, has_fabric: self.has_fabric, hears_fabric: self.hears_fabric };
        let message = Message::Report { feed: self.name, token: member.token, report };
        cx.send(self.sender, Way::Session, message);
    }

    // Time.

    pub fn on_timer<H: GroupHost>(&mut self, cx: &mut Context<H>) {
        self.drain(cx);
        let mut review_at = self.review_at.unwrap_or(cx.now);
        if cx.is_due(&mut review_at, REVIEW) {
            self.drop_unsubscribed(cx);
            // The token is left alone: another holder may be renewing it.
            self.members.retain(|it| it.state == State::Local || cx.now - it.heard_at < LEASE);
        }
        self.review_at = Some(review_at);
    }

    pub fn is_over(&self) -> bool {
        self.members.is_empty()
    }

    pub fn summary(&self) -> Option<ReceptionSummary> {
        self.members.iter().any(Member::has_switched).then(|| ReceptionSummary {
            channel: self.channel,
            lag: self.slowest().map_or(0, |next| self.end.saturating_sub(next)),
            is_local: self.slowest().is_none(),
            repairs: self.repairs,
            hears_fabric: self.hears_fabric,
        })
    }
}
