//! What every layer of the protocol shares.

mod agenda;
mod channels;
mod event;
mod inquiry;
mod known_peers;
mod receive_memory;
mod send_memory;
mod timers;

use std::collections::{BTreeSet, VecDeque};
use std::net::IpAddr;
use std::time::{Duration, Instant};

pub(crate) use self::agenda::Agenda;
pub(crate) use self::channels::{ChannelPair, Channels, Command, Owner};
pub(crate) use self::event::{Closure, Event, SessionEvent, Verdict};
pub use self::inquiry::Inquiry;
pub(crate) use self::inquiry::{Purpose, Request};
#[cfg(test)]
pub(crate) use self::known_peers::ANSWER_LIFE;
pub(crate) use self::known_peers::{Holder, KnownPeers};
pub(crate) use self::receive_memory::{Partial, ReceiveMemory};
pub(crate) use self::send_memory::{AccountId, SendMemory};
pub(crate) use self::timers::{Target, Timer, Timers};
use crate::config::{Config, LocalNetwork};
use crate::host::{Host, Notice};
use crate::link::LinkKind;
use crate::metric::Metric;
use crate::reason::{Loss, Refusal};
use crate::secrets::{Secrets, SocketSecret};
use crate::wire::FlowAddrs;
use crate::wire::greeting::Cause;

slotmap::new_key_type! {
    pub(crate) struct FlowId;
    pub(crate) struct SessionId;
}

/// The peer sent what the protocol does not allow.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Violation;

/// Why a packet was not taken.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Obstacle {
    Violation,
    /// The socket of this flow must be located first. The packet is then offered again.
    Unlocated(FlowAddrs),
}

impl From<Violation> for Obstacle {
    fn from(_: Violation) -> Self {
        Self::Violation
    }
}

/// The fields are services that guard their own state, so that a caller can borrow several at once.
pub(crate) struct Context<H> {
    pub host: H,
    pub config: Config,
    pub network: LocalNetwork,
    /// Whether any link has ever had a rail. Until then no message can hope to leave.
    pub has_had_link: bool,
    pub secrets: Secrets,
    /// Random, so that a restarted process is a different endpoint.
    pub endpoint_id: u64,
    pub now: Instant,
    pub timers: Timers,
    pub channels: Channels,
    pub agenda: Agenda,
    pub send_memory: SendMemory,
    pub receive_memory: ReceiveMemory,
    /// Every incoming flow, as its socket's cookie, its name and its session.
    pub inbound_flows: BTreeSet<(u64, u64, SessionId)>,
    pub known_peers: KnownPeers,
    pub early_flows: u64,
    /// Those that the driver has yet to take.
    pub inquiries: Vec<Inquiry>,
    events: VecDeque<Event>,
}

impl<H: Host> Context<H> {
    pub(crate) fn new(config: Config, host: H, now: Instant) -> Self {
        let mut secrets = Secrets::new(&config.seed, &config.key);
        Self {
            has_had_link: config.links.contains(&LinkKind::Shm),
            host,
            config,
            network: LocalNetwork::default(),
            endpoint_id: secrets.random(),
            secrets,
            now,
            timers: Timers::new(now),
            channels: Channels::default(),
            agenda: Agenda::new(now),
            send_memory: SendMemory::new(now),
            receive_memory: ReceiveMemory::default(),
            inbound_flows: BTreeSet::new(),
            known_peers: KnownPeers::default(),
            early_flows: 0,
            inquiries: Vec::new(),
            events: VecDeque::new(),
        }
    }

    pub(crate) fn raise(&mut self, event: Event) {
        self.events.push_back(event);
    }

    #[inline]
    pub(crate) fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    pub(crate) fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// The incoming flows of a socket, each as its name and its session.
    pub(crate) fn flows_into(&self, cookie: u64) -> impl Iterator<Item = (u64, SessionId)> {
        let first = (cookie, 0, slotmap::KeyData::from_ffi(0).into());
        let flows = self.inbound_flows.range(first..).take_while(move |flow| flow.0 == cookie);
        flows.map(|&(_, name, session)| (name, session))
    }

    /// Whether `address` may be a peer.
    pub(crate) fn admits(&self, address: IpAddr) -> bool {
        self.config.admits(&self.network, address)
    }

    /// The next multiple of `period`. Routine timers that share it share one wake-up.
    pub(crate) fn next_tick(&self, period: Duration) -> Instant {
        self.timers.next_multiple(period, self.now)
    }

    pub(crate) fn socket_secret(&mut self, socket: &H::Socket) -> SocketSecret {
        SocketSecret::new(H::secret(socket, || self.secrets.random()))
    }

    /// Starts or ends holding senders back, as receive memory runs short or recovers.
    #[inline(always)]
    pub(crate) fn check_receive_memory(&mut self) {
        let host = &self.host;
        let Some(change) = self.receive_memory.check(&self.config.limits, || host.unread_bytes())
        else {
            return;
        };
        if change.is_new_shortage {
            self.host.count(Metric::MemoryShortages, 1);
            self.host.notify(Notice::ShortOfMemory);
            self.agenda.poll_stalls_soon(&mut self.timers, self.now);
        }
        if change.concerns_reassembly {
            self.raise(Event::ReassemblyMemoryChanged);
        }
    }

    pub(crate) fn report_loss(&mut self, addrs: FlowAddrs, datagrams: u64, reason: Loss) {
        if datagrams > 0 {
            self.host.count(Metric::Lost(reason), datagrams);
            self.host.notify(Notice::Lost { addrs, datagrams, reason });
        }
    }

    pub(crate) fn report_limit(&mut self, peer: IpAddr, limit: Refusal) {
        self.host.count(Metric::Refused(limit), 1);
        self.host.notify(Notice::Limited { peer, limit });
    }

    pub(crate) fn report_refusal(&mut self, peer: IpAddr, cause: Cause) {
        let metric = match cause {
            Cause::Version { .. } => Metric::Refused(Refusal::Version),
            Cause::Malformed => Metric::Malformed,
            Cause::NotAPeer => Metric::Refused(Refusal::NotAPeer),
            Cause::SessionLimit => Metric::Refused(Refusal::SessionLimit),
            Cause::HandshakeLimit => Metric::Refused(Refusal::HandshakeLimit),
            Cause::Key => Metric::Refused(Refusal::Key),
            Cause::Restarted | Cause::Crossed => return,
        };
        self.host.count(metric, 1);
        self.host.notify(Notice::RefusedPeer { peer, cause });
    }

    pub(crate) fn report_refusal_by(&mut self, peer: IpAddr, cause: Cause) {
        if !matches!(cause, Cause::Crossed | Cause::Restarted) {
            self.host.count(Metric::RefusedByPeer, 1);
            self.host.notify(Notice::RefusedByPeer { peer, cause });
        }
    }
}
