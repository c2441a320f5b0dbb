//! The real host, as the protocol sees it: this process's sockets, counters and log.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::discovery_socket::DiscoverySocket;
use crate::envelope::Envelope;
use crate::link::LinkKind;
use crate::log::Throttle;
use crate::socket::remote::{self, Holder, InboundRoute};
use crate::socket::udp::headroom;
use crate::socket::{Socket, registry};
use crate::stats::{self, Counter};
use crate::sys::fd::{self, Need};
use keelgram_proto::FlowAddrs;
use keelgram_proto::{
    Backlog, Delivery, Fallback, FlowSeq, Host, Located, Metric, Notice, SendPolicy,
};

pub struct Process {
    pub private: DiscoverySocket,
    /// Whether the session rows may be out of date.
    pub has_news: bool,
    /// The process is about to end, and takes nothing more for its sockets.
    pub is_leaving: bool,
}

impl Host for Process {
    type Socket = Arc<Socket>;
    type InboundRoute = InboundRoute;

    fn cookie(socket: &Arc<Socket>) -> u64 {
        socket.cookie()
    }

    fn secret(socket: &Arc<Socket>, random: impl FnMut() -> u64) -> [u64; 2] {
        socket.secret(random)
    }

    fn send_limit(socket: &Arc<Socket>) -> usize {
        socket.send_limit()
    }

    fn send_policy(socket: &Arc<Socket>, addrs: FlowAddrs) -> SendPolicy {
        socket.flow_terms(addrs)
    }

    fn backlog(socket: &Arc<Socket>) -> Backlog {
        socket.backlog()
    }

    fn is_reader_unseen(socket: &Arc<Socket>) -> bool {
        socket.is_unheard()
    }

    fn unread_bytes(&self) -> usize {
        remote::unread_bytes()
    }

    /// RDS has no other way to go, and so takes what it needs.
    fn can_spare_session(&self, open: usize) -> bool {
        fd::can_spare(Need::Session { open: open as u64 }) || registry::has_rds()
    }

    fn send_from(
        &mut self,
        socket: &Arc<Socket>,
        envelope: &Envelope,
        bytes: &[u8],
    ) -> std::io::Result<()> {
        socket.send_through_kernel(envelope, bytes)
    }

    fn send_private(&mut self, from: IpAddr, to: SocketAddr, bytes: &[u8]) {
        self.private.send(from, to, bytes);
    }

    fn locate(&mut self, addrs: FlowAddrs, query: &[u8]) -> Located<Arc<Socket>> {
        let envelope = addrs.plain_envelope();
        match remote::holder(&envelope) {
            Holder::Here(socket) if !self.is_leaving => Located::Here(socket),
            Holder::Nobody => Located::Nowhere,
            _ if remote::relay(&envelope, query) => Located::Relayed,
            _ => Located::Unrouted,
        }
    }

    fn open(&mut self, addrs: FlowAddrs) -> Option<(InboundRoute, Arc<Socket>)> {
        let inlet = InboundRoute::open(&addrs.plain_envelope()).filter(|_| !self.is_leaving)?;
        let socket = Arc::clone(inlet.socket());
        Some((inlet, socket))
    }

    fn deliver(
        &mut self,
        inlet: &mut InboundRoute,
        tos_and_ttl: [u8; 2],
        mark: FlowSeq,
        link: LinkKind,
        payload: &[u8],
    ) -> Delivery {
        self.has_news = true;
        inlet.deliver(tos_and_ttl, mark, link, payload)
    }

    fn hand_to_kernel(&mut self, inlet: &InboundRoute, flow: u64) -> u64 {
        inlet.hand_to_kernel(flow)
    }

    #[inline(always)]
    fn count(&mut self, metric: Metric, amount: u64) {
        self.has_news |= metric != Metric::Heartbeats;
        stats::add(metric.into(), amount);
    }

    fn notify(&mut self, notice: Notice) {
        self.has_news = true;
        if matches!(notice, Notice::Connected { .. }) {
            headroom::note_session();
        }
        log(notice);
    }
}

/// Logs at a bounded rate, since peers decide how often these happen.
macro_rules! throttled {
    ($level:ident, $($message:tt)*) => {{
        static THROTTLE: Throttle = Throttle::new();
        if THROTTLE.allow() {
            tracing::$level!($($message)*);
        }
    }};
}

fn log(notice: Notice) {
    match notice {
        Notice::Lost { addrs: FlowAddrs { source, destination, .. }, datagrams, reason } => {
            let (name, help) = (Counter::from(reason).name(), Counter::from(reason).help());
            throttled!(warn, "{name}: {datagrams} from {source} to {destination}. {help}");
        }
        Notice::FellBack { addrs, reason: Fallback::ReaderUnseen } => {
            throttled!(warn, "using kernel UDP to {}: no hook sees it read", addrs.destination);
        }
        Notice::FellBack { addrs, reason: reason @ Fallback::NoLink } => {
            throttled!(
                warn,
                "{}: {}. {}",
                Counter::from(reason).name(),
                addrs.destination,
                Counter::from(reason).help()
            );
        }
        Notice::Unlinked { addrs } => {
            throttled!(
                warn,
                "RDS messages to {} wait: no allowed link reaches it",
                addrs.destination
            );
        }
        Notice::FellBack { addrs, reason } => {
            throttled!(
                info,
                "{}: {}. {}",
                Counter::from(reason).name(),
                addrs.destination,
                Counter::from(reason).help()
            );
        }
        Notice::RefusedPeer { peer, cause } => {
            throttled!(warn, "refused a session to {peer}: {cause}");
        }
        Notice::RefusedByPeer { peer, cause } => {
            throttled!(warn, "{peer} refused a session: {cause}");
        }
        Notice::Limited { peer, limit } => {
            throttled!(
                warn,
                "{}: {peer}. {}",
                Counter::from(limit).name(),
                Counter::from(limit).help()
            );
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
