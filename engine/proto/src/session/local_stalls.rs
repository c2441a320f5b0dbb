//! The full sockets that a session's peer has been told of.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use tracing::debug;

use super::outbox::Outbox;
use crate::context::Context;
use crate::datagram::Kind;
use crate::host::Host;
use crate::metric::Metric;
use crate::wire::control::{Control, Port};

/// How often the senders to a stalled port are told that its reader is making progress.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(25);

/// Sockets can share a port, which is stalled while any of them is.
pub(super) struct LocalStalls<H: Host>(Vec<Stall<H::Socket>>);

struct Stall<S> {
    port: Port,
    socket: S,
    /// How far its reader had come when the peer was last told, and when that was.
    datagrams_read: u64,
    told_at: Instant,
}

impl<H: Host> LocalStalls<H> {
    pub(super) fn new() -> Self {
        Self(Vec::new())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Stalls `port` until `socket` has room.
    #[cold]
    pub(super) fn add(
        &mut self,
        port: Port,
        socket: &H::Socket,
        outbox: &mut Outbox,
        cx: &mut Context<H>,
    ) {
        let mut sharers = self.0.iter().filter(|stall| stall.port == port).peekable();
        let is_news = sharers.peek().is_none();
        if sharers.any(|other| H::cookie(&other.socket) == H::cookie(socket)) {
            return;
        }
        let datagrams_read = H::backlog(socket).datagrams_read;
        self.0.push(Stall { port, socket: socket.clone(), datagrams_read, told_at: cx.now });
        if is_news {
            debug!(port = port.number, "stalling the peer");
            cx.host.count(Metric::StallsSent, 1);
            outbox.push(Control::Stall { port }, cx);
        }
        cx.agenda.add_stalling(outbox.session());
        cx.agenda.poll_stalls_soon(&mut cx.timers, cx.now);
    }

    /// Tells a new connection what the old one knew.
    pub(super) fn repeat(&self, outbox: &mut Outbox, cx: &mut Context<H>) {
        for port in self.0.iter().map(|stall| stall.port).collect::<BTreeSet<Port>>() {
            outbox.push(Control::Stall { port }, cx);
        }
    }

    /// Releases the ports whose sockets have drained, and that of the socket just `closed`. The others'
    /// senders hear of any progress, so that they do not take a slow reader for a stuck one.
    pub(super) fn poll(&mut self, closed: Option<u64>, outbox: &mut Outbox, cx: &mut Context<H>) {
        let mut index = 0;
        while let Some(stall) = self.0.get_mut(index) {
            let (port, backlog) = (stall.port, H::backlog(&stall.socket));
            let has_recovered = !backlog.is_stalled && !cx.receive_memory.is_over_ration(|| backlog)
                || closed == Some(H::cookie(&stall.socket))
                // Its senders must send again to learn that they should use the kernel.
                || port.kind == Kind::Udp && H::is_reader_unseen(&stall.socket);
            if has_recovered {
                self.0.swap_remove(index);
                if self.0.iter().all(|other| other.port != port) {
                    cx.host.count(Metric::UnstallsSent, 1);
                    outbox.push(Control::Unstall { port }, cx);
                }
                continue;
            }
            index += 1;
            if backlog.datagrams_read != stall.datagrams_read
                && cx.now - stall.told_at >= PROGRESS_INTERVAL
            {
                (stall.datagrams_read, stall.told_at) = (backlog.datagrams_read, cx.now);
                // A stopped peer reads nothing, and reports of progress must not pile up for it.
                if outbox.len() == 0 {
                    outbox.push(Control::Stall { port }, cx);
                }
            }
        }
        if self.0.is_empty() {
            cx.agenda.remove_stalling(outbox.session());
        }
    }
}
