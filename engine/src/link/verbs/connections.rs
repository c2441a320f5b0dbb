//! Opening and closing channels.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};
use std::{io, mem};

use super::VerbsLink;
use super::raw::{CmEvent, Id, QueuePair};
use crate::link::{ChannelId, Ending, Event, Greeting, Sink, padded, path_timeout, watch_interval};
use crate::log::Throttle;

/// The kernel reports a neighbour that was not cached only when the timeout ends, so the first is
/// short and each next one is twice as long.
const FIRST_RESOLVE_TIMEOUT: Duration = Duration::from_millis(4);
const LAST_RESOLVE_TIMEOUT: Duration = Duration::from_secs(1);

/// Destroying a Soft-RoCE queue pair blocks while its packets wait for a neighbour that does not
/// answer, which the kernel gives 3 s.
const FAILED_LINGER: Duration = Duration::from_secs(4);

enum Stage {
    Resolving {
        to: SocketAddr,
        greeting: Greeting,
        timeout: Duration,
    },
    /// The owner has the request.
    Offered,
    /// It has a queue pair, which knows the rest.
    Paired,
}

pub struct Connection {
    id: Id,
    stage: Stage,
    pub local: IpAddr,
    pub adapter: u64,
    pub queue_pair: Option<u32>,
}

/// What is left of a channel that is over.
pub struct Remnant {
    pub adapter: u64,
    queue_pair: u32,
    /// Until this goes, the last packets may still be on their way.
    id: Option<Id>,
    due: Instant,
}

impl VerbsLink {
    pub(super) fn start_connecting(
        &mut self,
        from: IpAddr,
        to: SocketAddr,
        greeting: &[u8],
    ) -> io::Result<ChannelId> {
        let rail = self.adapters.active().find(|listener| listener.address.ip() == from);
        let (rail, events) =
            rail.zip(self.adapters.events.as_ref()).ok_or(io::ErrorKind::AddrNotAvailable)?;
        let channel = ChannelId(self.agenda.new_token());
        let id = Id::bind(events, SocketAddr::new(from, 0), channel.0)?;
        id.resolve_address(to, FIRST_RESOLVE_TIMEOUT)?;
        let stage =
            Stage::Resolving { to, greeting: padded(greeting), timeout: FIRST_RESOLVE_TIMEOUT };
        let connection =
            Connection { id, stage, local: from, adapter: rail.adapter, queue_pair: None };
        self.connections.insert(channel, connection);
        Ok(channel)
    }

    pub(super) fn handle(&mut self, token: u64, event: CmEvent, sink: Sink<'_>) {
        let channel = ChannelId(token);
        match event {
            CmEvent::Requested(id, greeting) => self.offer(token, id, &greeting, sink),
            CmEvent::DeviceRemoved if self.adapters.get(token).is_some() => {
                self.remove_adapter(token, sink);
            }
            // A bond moved the address to another device, or the listener's device is going.
            CmEvent::Failed | CmEvent::DeviceRemoved
                if !self.connections.contains_key(&channel) =>
            {
                self.adapters.listeners.retain(|listener| listener.token != token);
                self.scan_soon();
            }
            CmEvent::Rejected(greeting) => {
                if self.discard(channel, Duration::ZERO) {
                    sink(Event::Rejected { channel, greeting: &greeting });
                }
            }
            CmEvent::NoListener => self.end(channel, Ending::NoListener),
            CmEvent::Disconnected => {
                self.poll_pools(sink);
                self.end(channel, Ending::Closed);
            }
            CmEvent::Failed | CmEvent::DeviceRemoved => self.end(channel, Ending::PathFailed),
            step => {
                if let Err(error) = self.advance(channel, step, sink) {
                    tracing::debug!("a verbs handshake failed: {error}");
                    self.end(channel, Ending::PathFailed);
                }
            }
        }
    }

    fn advance(&mut self, channel: ChannelId, event: CmEvent, sink: Sink<'_>) -> io::Result<()> {
        let Some(Connection { id, stage, .. }) = self.connections.get_mut(&channel) else {
            return Ok(());
        };
        match (event, stage) {
            (CmEvent::AddressTimedOut, Stage::Resolving { to, timeout, .. }) => {
                *timeout *= 2;
                if *timeout > LAST_RESOLVE_TIMEOUT {
                    return Err(io::ErrorKind::HostUnreachable.into());
                }
                id.resolve_address(*to, *timeout)
            }
            (CmEvent::AddressResolved, _) => id.resolve_route(),
            (CmEvent::RouteResolved, &mut Stage::Resolving { greeting, .. }) => {
                self.pair(channel)?;
                let (id, queue_pair) = self.parts(channel)?;
                id.connect(queue_pair, &greeting)
            }
            (CmEvent::Accepted(greeting), _) => {
                let (id, queue_pair) = self.parts(channel)?;
                queue_pair.start(id, path_timeout())?;
                id.establish()?;
                self.establish(channel, &greeting, sink);
                Ok(())
            }
            (CmEvent::Established, _) => {
                self.establish(channel, &[], sink);
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn establish(&mut self, channel: ChannelId, greeting: &[u8], sink: Sink<'_>) {
        if let Some((pool, number)) = self.endpoint(channel) {
            pool.open(number, greeting, sink);
        }
    }

    fn offer(&mut self, listener: u64, mut id: Id, greeting: &Greeting, sink: Sink<'_>) {
        let Some(rail) = self.adapters.listeners.iter().find(|it| it.token == listener) else {
            return;
        };
        let (local, Some(peer)) = (rail.address.ip(), id.destination()) else { return };
        let channel = ChannelId(self.agenda.new_token());
        id.set_token(channel.0);
        let connection = Connection {
            id,
            stage: Stage::Offered,
            local,
            adapter: rail.adapter,
            queue_pair: None,
        };
        self.connections.insert(channel, connection);
        sink(Event::Requested { channel, local, peer: peer.ip(), greeting });
    }

    fn is_offered(&self, channel: ChannelId) -> bool {
        self.connections.get(&channel).is_some_and(|it| matches!(it.stage, Stage::Offered))
    }

    pub(super) fn answer_yes(&mut self, channel: ChannelId, greeting: &Greeting) -> io::Result<()> {
        if !self.is_offered(channel) {
            return Ok(());
        }
        self.pair(channel)?;
        let (id, queue_pair) = self.parts(channel)?;
        queue_pair.start(id, path_timeout())?;
        id.accept(queue_pair, greeting)
    }

    pub(super) fn answer_no(&mut self, channel: ChannelId, greeting: &Greeting) {
        if self.is_offered(channel)
            && let Some(connection) = self.connections.remove(&channel)
        {
            connection.id.reject(greeting);
        }
    }

    /// Gives the connection a queue pair. Receive buffers are posted from then on.
    fn pair(&mut self, channel: ChannelId) -> io::Result<()> {
        static THROTTLE: Throttle = Throttle::new();
        let connection = self.connections.get_mut(&channel).ok_or(io::ErrorKind::NotFound)?;
        let adapter = self.adapters.get(connection.adapter);
        if !adapter.is_some_and(|adapter| adapter.device.owns(&connection.id)) {
            return Err(io::Error::other("the route leaves by another device"));
        }
        let pool = self.adapters.make_pool(connection.adapter, &self.data);
        let number = pool.and_then(|pool| pool.add(channel)).inspect_err(|error| {
            if THROTTLE.allow() {
                let rail = connection.local;
                tracing::warn!(
                    "no room for a verbs channel on {rail}: {error}; \
                     check the locked-memory limit (ulimit -l)"
                );
            }
        })?;
        (connection.stage, connection.queue_pair) = (Stage::Paired, Some(number));
        Ok(())
    }

    fn parts(&mut self, channel: ChannelId) -> io::Result<(&Id, &QueuePair)> {
        let parts = self.connections.get(&channel).and_then(|connection| {
            let pool = self.adapters.pool(connection.adapter)?;
            Some((&connection.id, pool.queue_pair(connection.queue_pair?)?))
        });
        Ok(parts.ok_or(io::ErrorKind::NotFound)?)
    }

    pub(super) fn end(&mut self, channel: ChannelId, why: Ending) {
        let linger = if why == Ending::PathFailed { FAILED_LINGER } else { Duration::ZERO };
        if self.discard(channel, linger) {
            self.agenda.note_ending(channel, why);
        }
    }

    pub(super) fn end_where(&mut self, is_doomed: impl Fn(&Connection) -> bool) {
        let doomed = self.connections.iter().filter(|(_, connection)| is_doomed(connection));
        for channel in doomed.map(|(channel, _)| *channel).collect::<Vec<_>>() {
            self.end(channel, Ending::PathFailed);
        }
    }

    /// Disconnects now. Says whether there was such a channel.
    fn discard(&mut self, channel: ChannelId, linger: Duration) -> bool {
        let Some(Connection { adapter, queue_pair, .. }) = self.connections.remove(&channel) else {
            return false;
        };
        if let Some((pool, queue_pair)) = self.adapters.pool(adapter).zip(queue_pair) {
            pool.halt(queue_pair);
            let due = Instant::now() + linger + watch_interval();
            self.remnants.push(Remnant { adapter, queue_pair, id: None, due });
            self.agenda.ring();
        }
        true
    }

    /// Disconnects once what was posted has had time to arrive.
    pub(super) fn close_gently(&mut self, channel: ChannelId) {
        let Some(Connection { id, adapter, queue_pair, .. }) = self.connections.remove(&channel)
        else {
            return;
        };
        if let Some((pool, queue_pair)) = self.adapters.pool(adapter).zip(queue_pair) {
            pool.close(queue_pair);
            let due = Instant::now() + watch_interval();
            self.remnants.push(Remnant { adapter, queue_pair, id: Some(id), due });
            self.agenda.ring();
        }
    }

    /// Takes remnants a step further, after a poll, and says when the next step is due.
    pub(super) fn clear_remnants(&mut self, now: Instant) -> Option<Instant> {
        self.remnants.retain_mut(|remnant| {
            let Some(pool) = self.adapters.pool(remnant.adapter) else { return false };
            if remnant.due > now {
                return true;
            }
            if mem::take(&mut remnant.id).is_some() {
                // The owner often closes a channel because its sibling's path has failed.
                pool.halt(remnant.queue_pair);
                remnant.due = now + FAILED_LINGER;
                return true;
            }
            pool.remove(remnant.queue_pair);
            false
        });
        self.remnants.iter().map(|remnant| remnant.due).min()
    }
}
