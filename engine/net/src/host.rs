//! The real host, as the protocol sees it: this process's sockets, counters and log.

use std::net::{IpAddr, SocketAddr};

use keelgram_ops::settings;
use keelgram_ops::stats::{self, Counter};
use keelgram_proto::{
    Backlog, Delivery, Envelope, Fallback, FlowAddrs, FlowSeq, Host, Metric, Notice, SendPolicy,
};
use keelgram_sys::fd::{self, Need};
use keelgram_sys::memory::budget;
use keelgram_sys::{slow, throttled};

use crate::discovery_socket::DiscoverySocket;
use crate::link::{LinkKind, shm};
use crate::{Net, Sockets};

pub struct Process<S: Sockets> {
    pub net: &'static Net<S>,
    pub private: DiscoverySocket,
    /// Whether the session rows may be out of date.
    pub has_news: bool,
    /// The process is about to end, and takes nothing more for its sockets.
    pub is_leaving: bool,
}

impl<S: Sockets> Host for Process<S> {
    type Socket = S::Socket;
    type InboundRoute = S::InboundRoute;

    fn cookie(socket: &S::Socket) -> u64 {
        S::cookie(socket)
    }

    fn secret(socket: &S::Socket, random: impl FnMut() -> u64) -> [u64; 2] {
        S::secret(socket, random)
    }

    fn send_limit(socket: &S::Socket) -> usize {
        S::send_limit(socket)
    }

    fn send_policy(socket: &S::Socket, addrs: FlowAddrs) -> SendPolicy {
        S::send_policy(socket, addrs)
    }

    fn backlog(socket: &S::Socket) -> Backlog {
        S::backlog(socket)
    }

    fn is_reader_unseen(socket: &S::Socket) -> bool {
        S::is_reader_unseen(socket)
    }

    fn has_kernel_backlog(socket: &S::Socket) -> bool {
        S::has_kernel_backlog(socket)
    }

    fn unread_bytes(&self) -> usize {
        self.net.sockets().unread_bytes()
    }

    /// RDS has no other way to go, and so takes what it needs.
    fn can_spare_session(&self, open: usize) -> bool {
        let open = open + self.net.board().sessions_beside(self.net.shard());
        open < settings::get().max_sessions
            && (fd::can_spare(Need::Session { open: open as u64 }) || self.net.sockets().has_rds())
    }

    fn shares_memory_with(&self, endpoint: u64) -> bool {
        shm::reaches(endpoint)
    }

    fn send_from(
        &mut self,
        socket: &S::Socket,
        envelope: &Envelope,
        bytes: &[u8],
    ) -> std::io::Result<()> {
        S::send_from(socket, envelope, bytes)
    }

    fn send_private(&mut self, from: IpAddr, to: SocketAddr, bytes: &[u8]) {
        self.private.send(from, to, bytes);
    }

    #[inline(always)]
    fn is_current(route: &mut S::InboundRoute) -> bool {
        S::is_current(route)
    }

    fn renew(route: &mut S::InboundRoute, found: S::InboundRoute) -> bool {
        S::renew(route, found)
    }

    fn deliver(
        &mut self,
        route: &mut S::InboundRoute,
        tos_and_ttl: [u8; 2],
        place: FlowSeq,
        link: LinkKind,
        payload: &[u8],
    ) -> Delivery {
        self.has_news = true;
        S::deliver(route, tos_and_ttl, place, link, payload)
    }

    fn hand_to_kernel(&mut self, route: &S::InboundRoute, flow: u64) -> u64 {
        S::hand_to_kernel(route, flow)
    }

    #[inline(always)]
    fn count(&mut self, metric: Metric, amount: u64) {
        self.has_news |= metric != Metric::Heartbeats;
        stats::add(metric.into(), amount);
    }

    fn notify(&mut self, notice: Notice) {
        self.has_news = true;
        if matches!(notice, Notice::Connected { .. }) {
            self.net.sockets().on_connected();
            slow::when_allowed(budget::look_ahead);
        }
        log(notice);
    }
}

/// Peers decide how often these happen, so the rate is bounded.
fn log(notice: Notice) {
    match notice {
        Notice::Lost { addrs: FlowAddrs { source, destination, .. }, datagrams, reason } => {
            let (name, help) = (Counter::from(reason).name(), Counter::from(reason).help());
            throttled!(warn, "{name}: {datagrams} from {source} to {destination}. {help}");
        }
        Notice::FellBack { addrs, reason: Fallback::ReaderUnseen } => {
            throttled!(warn, "using kernel UDP to {}: no hook sees it read", addrs.destination);
        }
        Notice::FellBack { addrs: FlowAddrs { destination, .. }, reason } => {
            let (name, help) = (Counter::from(reason).name(), Counter::from(reason).help());
            match reason {
                Fallback::NoLink => throttled!(warn, "{name}: {destination}. {help}"),
                _ => throttled!(info, "{name}: {destination}. {help}"),
            }
        }
        Notice::Unlinked { addrs: FlowAddrs { destination, .. } } => {
            throttled!(warn, "RDS messages to {destination} wait: no allowed link reaches it");
        }
        Notice::RefusedPeer { peer, cause } => {
            throttled!(warn, "refused a session to {peer}: {cause}");
        }
        Notice::RefusedByPeer { peer, cause } => {
            throttled!(warn, "{peer} refused a session: {cause}");
        }
        Notice::Limited { peer, limit } => {
            let limit = Counter::from(limit);
            throttled!(warn, "{}: {peer}. {}", limit.name(), limit.help());
        }
        Notice::ShortOfMemory => {
            throttled!(warn, "holding back senders: KEELGRAM_RECEIVE_MEMORY is nearly used up");
        }
        Notice::BrokeProtocol { peer } => {
            throttled!(warn, "ended the session with {peer}, which broke the protocol");
        }
        Notice::Connected { peer, path } => tracing::info!("session with {peer} is on {path}"),
        Notice::PathFailed { peer, path } => tracing::info!("session with {peer} lost {path}"),
    }
}
