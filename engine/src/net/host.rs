//! The real host, as the protocol sees it: this process's sockets, counters and log.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::discovery_socket::DiscoverySocket;
use crate::envelope::Envelope;
use crate::link::LinkKind;
use crate::log::Throttle;
use crate::session::wire::Ends;
use crate::session::{Backlog, Host, Located, Notice, Terms};
use crate::socket::remote::{self, Delivery, Holder, Inlet, Mark};
use crate::socket::{Socket, registry};
use crate::stats::{self, Counter};
use crate::sys::fd::{self, Need};

pub struct Process {
    pub private: DiscoverySocket,
    /// Whether the session rows may be out of date.
    pub has_news: bool,
    /// The process is about to end, and takes nothing more for its sockets.
    pub is_leaving: bool,
}

impl Host for Process {
    type Socket = Arc<Socket>;
    type Inlet = Inlet;

    fn cookie(socket: &Arc<Socket>) -> u64 {
        socket.cookie()
    }

    fn secret(socket: &Arc<Socket>, random: impl FnMut() -> u64) -> [u64; 2] {
        socket.secret(random)
    }

    fn send_limit(socket: &Arc<Socket>) -> usize {
        socket.send_limit()
    }

    fn terms(socket: &Arc<Socket>, ends: Ends) -> Terms {
        socket.flow_terms(ends)
    }

    fn backlog(socket: &Arc<Socket>) -> Backlog {
        socket.backlog()
    }

    fn is_unheard(socket: &Arc<Socket>) -> bool {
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

    fn locate(&mut self, ends: Ends, query: &[u8]) -> Located<Arc<Socket>> {
        let envelope = ends.plain_envelope();
        match remote::holder(&envelope) {
            Holder::Here(socket) if !self.is_leaving => Located::Here(socket),
            Holder::Nobody => Located::Nowhere,
            _ if remote::relay(&envelope, query) => Located::Relayed,
            _ => Located::Unrouted,
        }
    }

    fn open(&mut self, ends: Ends) -> Option<(Inlet, Arc<Socket>)> {
        let inlet = Inlet::open(&ends.plain_envelope()).filter(|_| !self.is_leaving)?;
        let socket = Arc::clone(inlet.socket());
        Some((inlet, socket))
    }

    fn deliver(
        &mut self,
        inlet: &mut Inlet,
        tos_and_ttl: [u8; 2],
        mark: Mark,
        link: LinkKind,
        payload: &[u8],
    ) -> Delivery {
        self.has_news = true;
        inlet.deliver(tos_and_ttl, mark, link, payload)
    }

    fn hand_to_kernel(&mut self, inlet: &Inlet, flow: u64) -> u64 {
        inlet.hand_to_kernel(flow)
    }

    #[inline(always)]
    fn count(&mut self, counter: Counter, amount: u64) {
        self.has_news |= counter != Counter::HeartbeatsSent;
        stats::add(counter, amount);
    }

    fn notify(&mut self, notice: Notice) {
        self.has_news = true;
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
        Notice::Lost { ends: Ends { source, destination, .. }, datagrams, reason } => {
            let (name, help) = (reason.name(), reason.help());
            throttled!(warn, "{name}: {datagrams} from {source} to {destination}. {help}");
        }
        Notice::FellBack { ends, reason: Counter::FallbackUnheard } => {
            throttled!(warn, "using kernel UDP to {}: no hook sees it read", ends.destination);
        }
        Notice::FellBack { ends, reason: reason @ Counter::FallbackNoLink } => {
            throttled!(warn, "{}: {}. {}", reason.name(), ends.destination, reason.help());
        }
        Notice::Unlinked { ends } => {
            throttled!(
                warn,
                "RDS messages to {} wait: no allowed link reaches it",
                ends.destination
            );
        }
        Notice::FellBack { ends, reason } => {
            throttled!(info, "{}: {}. {}", reason.name(), ends.destination, reason.help());
        }
        Notice::RefusedPeer { peer, cause } => {
            throttled!(warn, "refused a session to {peer}: {cause}");
        }
        Notice::RefusedByPeer { peer, cause } => {
            throttled!(warn, "{peer} refused a session: {cause}");
        }
        Notice::Limited { peer, limit } => {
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
