//! One socket as a member of groups.
//!
//! The kernel keeps its memberships, and is asked. A token is live while the socket's filter has it
//! and the inbox's table of flows shows it open and lately renewed. It is closed there before it
//! leaves the filter, so that no datagram can come both ways.

use std::net::SocketAddr;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use keelgram_ops::settings;
use keelgram_ops::stats::{self, Counter};
use keelgram_proto::group::{Channel, LEASE, MemberId, Verdict};
use keelgram_proto::{Envelope, FlowSeq, Kind, LinkKind, Loss};
use keelgram_shm::{Flags, Inbox, Level, Record, RecordFlags, Rejected, Store};
use keelgram_sys::clock::Tick;
use keelgram_sys::{membership, sleep, slow, socket_filter, throttled};

use super::filter::{self, Subscription};
use crate::door::DoorName;
use crate::door::sign::Sign;
use crate::{Socket, backpressure, capture, udp};

/// The kernel runs the whole filter for each datagram, and charges its size to the socket.
const MAX_SUBSCRIPTIONS: usize = 64;
/// Another holder may be stopped while it has the turn to change the filter.
const TURN_TRIES: usize = 100;
const TURN_PAUSE: Duration = Duration::from_micros(100);

#[derive(Clone, Copy)]
pub(crate) struct Member<'a> {
    socket: &'a Arc<Socket>,
    inbox: &'a Inbox,
}

impl<'a> Member<'a> {
    pub(crate) fn new(socket: &'a Arc<Socket>) -> Self {
        Self { socket, inbox: socket.inbox() }
    }

    pub(super) fn id(self) -> MemberId {
        let secret = self.inbox.state().member_secret(super::host::random);
        MemberId { cookie: self.socket.cookie(), secret }
    }

    /// Whether any group's datagrams could be routed to it.
    pub(crate) fn has_listed_port(self) -> bool {
        !settings::get().groups.is_empty()
            && self.socket.kind() == Kind::Udp
            && !self.socket.is_carrier()
            && self.inbox.names().local.is_some_and(udp::is_listed)
    }

    /// Whether it has asked for the channel, Linux would give it that, and its inbox is read.
    ///
    /// A socket that hears a group only through `IP_MULTICAST_ALL` is left to the kernel: that ends
    /// when some other socket leaves, which nothing here would see.
    pub(super) fn hears(self, channel: &Channel) -> bool {
        self.has_listed_port()
            && self.is_bound_for(channel)
            && self.socket.kernel().with_fd(|fd| self.hears_by(fd, channel)) == Some(true)
    }

    fn is_bound_for(self, Channel { source, group, interface }: &Channel) -> bool {
        let (names, state) = (self.inbox.names(), self.inbox.state());
        names.local.is_some_and(|local| {
            local.port() == group.port()
                && (local.ip().is_unspecified() || local.ip() == group.ip())
                && if group.is_ipv4() { !state.is_v6_only() } else { local.is_ipv6() }
                && names.peer.is_none_or(|peer| peer == *source)
                && [0, *interface].contains(&state.device())
        })
    }

    fn hears_by(self, fd: RawFd, channel: &Channel) -> bool {
        let Channel { source, group, interface } = *channel;
        self.is_bound_for(channel)
            && self.socket.door().is_open()
            && !self.inbox.is_reader_unseen(Tick::now())
            && (!group.ip().is_multicast()
                || membership::admits(fd, group.ip(), interface, source.ip()))
    }

    // Tokens.

    pub(super) fn subscribe(self, channel: &Channel, token: u64) -> bool {
        self.change_filter(|fd, list| {
            let is_able = self.hears_by(fd, channel) && list.len() < MAX_SUBSCRIPTIONS;
            if is_able && list.iter().all(|it| it.token != token) {
                self.inbox.open_flow(token, Tick::now());
                list.push(Subscription { token, channel: *channel });
            }
        })
        .iter()
        .any(|it| it.token == token)
    }

    pub(super) fn unsubscribe(self, token: u64) {
        self.keep_subscriptions(|_, it| it.token != token);
    }

    pub(crate) fn unsubscribe_all(self) {
        self.keep_subscriptions(|_, _| false);
    }

    /// Call after anything that may change what it hears. Says whether any token is left.
    pub(crate) fn review(self) -> bool {
        self.keep_subscriptions(|fd, it| {
            is_live(self.inbox, it.token, false) && self.hears_by(fd, &it.channel)
        })
    }

    fn keep_subscriptions(self, is_kept: impl Fn(RawFd, &Subscription) -> bool) -> bool {
        let keep = |fd, list: &mut Vec<Subscription>| {
            for ended in list.extract_if(.., |it| !is_kept(fd, it)) {
                end(self.inbox, ended.token);
            }
        };
        self.inbox.state().has_subscribed() && !self.change_filter(keep).is_empty()
    }

    /// Returns what the filter then has. One of the program's own is left alone.
    fn change_filter(
        self,
        change: impl FnOnce(RawFd, &mut Vec<Subscription>),
    ) -> Vec<Subscription> {
        let port = self.inbox.names().local.map_or(0, |name| name.port());
        slow::call();
        let _turn = self.take_turn();
        let changed = self.socket.kernel().with_fd(|fd| {
            let old = filter::decode(&socket_filter::read(fd).ok()?, port)?;
            let mut new = old.clone();
            change(fd, &mut new);
            if new == old {
                return Some(old);
            }
            if !self.inbox.state().has_subscribed() {
                self.inbox.state().set_has_subscribed(true);
            }
            let replaced = socket_filter::replace(fd, &filter::encode(&new));
            Some(if replaced.is_ok() { new } else { old })
        });
        changed.flatten().unwrap_or_default()
    }

    fn take_turn(self) -> Option<OwnedFd> {
        (0..TURN_TRIES).find_map(|_| {
            let turn = Sign::Filtering.claim(DoorName::Udp(self.socket.cookie()));
            turn.inspect_err(|_| sleep::briefly(TURN_PAUSE)).ok()
        })
    }

    // Delivery.

    /// Queues a datagram that has come from another engine. `link` is `None` for kernel UDP.
    pub(super) fn deliver(
        self,
        channel: &Channel,
        place: FlowSeq,
        [tos, ttl]: [u8; 2],
        link: Option<LinkKind>,
        payload: &[u8],
    ) -> Verdict {
        let Some((last, _)) = self.inbox.open_flow_state(place.flow) else { return Verdict::Left };
        let mut flags = RecordFlags::REMOTE | RecordFlags::GROUP;
        if last == Store::OPENED {
            self.inbox.skip_flow_to(place.flow, place.sequence - 1);
            flags.set(RecordFlags::AFTER_KERNEL, self.socket.kernel().may_have_datagram());
        }
        if let Some(since) = self.inbox.confirm_stall().filter(|_| place.sequence > last) {
            let is_full = self.inbox.level() > Level::Busy;
            let timeout = settings::get().stall_timeout.filter(|_| is_full);
            let is_stuck = timeout.is_some_and(|it| backpressure::idle_since(since) >= it);
            let stuck = is_stuck.then_some(Loss::StallTimeout);
            if let Some(reason) = backpressure::reason_to_shed(self.inbox).or(stuck) {
                report_loss(reason, channel.group);
                return Verdict::Done;
            }
            if is_full && !backpressure::is_shedding(self.inbox) {
                return Verdict::Full;
            }
        }
        let envelope = envelope(channel, tos, ttl);
        let record = Record { flags, ..Record::new(&envelope, channel.interface) };
        let captured_at = capture::time();
        match self.inbox.push_once(place, Tick::now(), &record, payload) {
            Ok(()) => {
                let by_link = match link {
                    Some(LinkKind::Verbs) => Counter::RxVerbs,
                    Some(LinkKind::Tcp) => Counter::RxTcp,
                    Some(LinkKind::Shm) => Counter::RxShm,
                    None => Counter::RxKernel,
                };
                stats::add_all([(by_link, 1), (Counter::RxBytes, payload.len() as u64)]);
                captured_at.inspect(|&time| capture::came_by_link(envelope, payload, time));
                Verdict::Done
            }
            Err(Rejected::Unwanted) => Verdict::Done,
            Err(Rejected::Full | Rejected::NoMemory) => Verdict::Full,
            Err(Rejected::Corrupt) => {
                self.socket.receiver().abandon_inbox();
                Verdict::Left
            }
        }
    }
}

pub(super) fn envelope(channel: &Channel, tos: u8, ttl: u8) -> Envelope {
    Envelope { kind: Kind::Udp, source: channel.source, destination: channel.group, tos, ttl }
}

/// Says whether the token is live, and keeps it so for another lease if `renews`.
pub(super) fn is_live(inbox: &Inbox, token: u64, renews: bool) -> bool {
    let now = Tick::now();
    let is_live = !inbox.has(Flags::KERNEL_ONLY)
        && inbox.open_flow_state(token).is_some_and(|(_, used_at)| now.since(used_at) < LEASE);
    if is_live && renews {
        inbox.open_flow(token, now);
    }
    is_live
}

/// Nothing more is queued under the token, and what has been is read before any kernel copy.
pub(super) fn end(inbox: &Inbox, token: u64) {
    inbox.close_flow(token);
    inbox.invalidate_routes();
    inbox.fence_kernel();
}

#[cold]
pub(super) fn report_loss(reason: Loss, group: SocketAddr) {
    let reason = Counter::from(reason);
    stats::add(reason, 1);
    throttled!(warn, "{}: a member of {group}. {}", reason.name(), reason.help());
}
