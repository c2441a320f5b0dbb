//! Opening and closing channels.
//!
//! Every command to the connection manager is given in `service`. That keeps them on one thread,
//! whose credentials the event channel has, and keeps slow calls off the program's own.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem};

use keelgram_ops::settings;
use keelgram_sys::Throttle;

use super::VerbsLink;
use super::adapters::Attachment;
use super::budget::locked_memory;
use super::raw::{CmEvent, EventChannel, Id, Offer, Path};
use crate::link::{ChannelId, Ending, Event, Greeting, Sink, padded, path_timeout, watch_interval};

/// The kernel reports a neighbour that was not cached only when the timeout ends, so the first is
/// short and each next one is twice as long.
const FIRST_RESOLVE_TIMEOUT: Duration = Duration::from_millis(4);
const LAST_RESOLVE_TIMEOUT: Duration = Duration::from_secs(1);
/// Time for a listener that lost a request to be back.
const REDIAL_PAUSE: Duration = Duration::from_millis(25);

/// Destroying a Soft-RoCE queue pair blocks while its packets wait for a neighbour that does not
/// answer, which the kernel gives 3 s.
const FAILED_LINGER: Duration = Duration::from_secs(4);

#[derive(Clone, Copy)]
enum Stage {
    /// The caller's, until it is accepted.
    Calling {
        to: SocketAddr,
        greeting: Greeting,
        resolve_timeout: Duration,
        may_redial: bool,
    },
    /// The owner has the request.
    Offered(Offer),
    Accepting(Offer, Greeting),
    /// Its endpoint knows the rest.
    Started,
}

pub struct Connection {
    /// A caller has none until it dials.
    id: Option<Id>,
    stage: Stage,
    pub attachment: Attachment,
    peer: IpAddr,
    /// The key of its endpoint.
    pub key: Option<u32>,
}

/// What is left of a channel that is over.
pub struct Remnant {
    pub adapter: u64,
    key: u32,
    /// Until this goes, the last packets may still be on their way.
    id: Option<Id>,
    due: Instant,
}

/// An id for `service` to destroy.
pub enum Retired {
    /// A request, with the owner's refusal if it gave one.
    Request(Id, Option<Greeting>),
    Other(Id),
}

impl VerbsLink {
    pub(super) fn start_connecting(
        &mut self,
        from: IpAddr,
        to: SocketAddr,
        greeting: &[u8],
    ) -> io::Result<ChannelId> {
        let listener = self.adapters.active().find(|it| it.attachment.address == from);
        let attachment = listener.ok_or(io::ErrorKind::AddrNotAvailable)?.attachment;
        let (greeting, resolve_timeout) = (padded(greeting), FIRST_RESOLVE_TIMEOUT);
        let stage = Stage::Calling { to, greeting, resolve_timeout, may_redial: true };
        let channel = ChannelId(self.agenda.new_token());
        self.connections
            .insert(channel, Connection { id: None, stage, attachment, peer: to.ip(), key: None });
        self.schedule(channel, Instant::now());
        Ok(channel)
    }

    pub(super) fn start_accepting(&mut self, channel: ChannelId, greeting: Greeting) {
        if let Some(connection) = self.connections.get_mut(&channel)
            && let Stage::Offered(offer) = connection.stage
        {
            connection.stage = Stage::Accepting(offer, greeting);
            self.schedule(channel, Instant::now());
        }
    }

    fn schedule(&mut self, channel: ChannelId, at: Instant) {
        self.steps.insert((at, channel));
        self.agenda.ring();
    }

    /// Dials or accepts once, if that is due, and says when to next. Each takes the adapter's
    /// firmware milliseconds, so the owner's lock is let go in between.
    pub(super) fn take_step(&mut self) -> Option<Instant> {
        if self.steps.first().is_some_and(|(at, _)| *at <= Instant::now())
            && let Some((_, channel)) = self.steps.pop_first()
        {
            let outcome = match self.connections.get(&channel).map(|connection| connection.stage) {
                Some(Stage::Calling { to, .. }) => self.dial(channel, to),
                Some(Stage::Accepting(offer, greeting)) => self.answer(channel, offer, &greeting),
                _ => Ok(()),
            };
            outcome.unwrap_or_else(|error| self.fail(channel, &error));
        }
        self.steps.first().map(|(at, _)| *at)
    }

    fn connection(&mut self, channel: ChannelId) -> io::Result<&mut Connection> {
        Ok(self.connections.get_mut(&channel).ok_or(io::ErrorKind::NotFound)?)
    }

    fn dial(&mut self, channel: ChannelId, to: SocketAddr) -> io::Result<()> {
        let events = self.adapters.events().cloned().ok_or(io::ErrorKind::AddrNotAvailable)?;
        let connection = self.connection(channel)?;
        let id = Id::bind(&events, SocketAddr::new(connection.attachment.address, 0), channel.0)?;
        connection.id.insert(id).resolve_address(to, FIRST_RESOLVE_TIMEOUT)
    }

    pub(super) fn handle(&mut self, token: u64, event: CmEvent, sink: Sink<'_>) {
        let channel = ChannelId(token);
        match event {
            CmEvent::Requested(id, offer) => self.offer(token, id, offer, sink),
            CmEvent::DeviceRemoved if self.adapters.get(token).is_some() => {
                self.remove_adapter(token, sink);
            }
            // A bond moved the address to another device, or the listener's device is going.
            CmEvent::Failed | CmEvent::DeviceRemoved
                if !self.connections.contains_key(&channel) =>
            {
                if self.adapters.drop_listener(token) {
                    self.scan_soon();
                }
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
                self.advance(channel, step, sink).unwrap_or_else(|error| self.fail(channel, &error))
            }
        }
    }

    fn advance(&mut self, channel: ChannelId, event: CmEvent, sink: Sink<'_>) -> io::Result<()> {
        let Some(Connection { id: Some(id), stage, attachment, .. }) =
            self.connections.get_mut(&channel)
        else {
            return Ok(());
        };
        match (event, stage) {
            (CmEvent::AddressTimedOut, Stage::Calling { to, resolve_timeout, .. }) => {
                *resolve_timeout *= 2;
                if *resolve_timeout > LAST_RESOLVE_TIMEOUT {
                    return Err(io::ErrorKind::HostUnreachable.into());
                }
                id.resolve_address(*to, *resolve_timeout)
            }
            (CmEvent::AddressResolved, _) => {
                let is_ethernet = self.adapters.port(*attachment).is_ethernet;
                let class = settings::get().traffic_class.filter(|_| is_ethernet);
                class.map_or(Ok(()), |class| id.set_traffic_class(class))?;
                id.resolve_route()
            }
            (CmEvent::RouteResolved, &mut Stage::Calling { greeting, .. }) => {
                self.pair(channel)?;
                self.with_parts(channel, |id, pool, key| {
                    id.connect(pool.get(key)?.queue_pair(), &greeting)
                })
            }
            (CmEvent::Overlooked, Stage::Calling { may_redial: may_redial @ true, .. }) => {
                *may_redial = false;
                self.connection(channel)?.id = None;
                self.schedule(channel, Instant::now() + REDIAL_PAUSE);
                Ok(())
            }
            (CmEvent::Overlooked, _) => Err(io::ErrorKind::ConnectionReset.into()),
            (CmEvent::Accepted(offer), Stage::Calling { .. }) => {
                let mtu = id.path_mtu()?.min(offer.mtu.unwrap_or(usize::MAX));
                self.start(channel, offer, mtu)?;
                self.with_parts(channel, |id, pool, key| {
                    id.establish().map(|()| pool.introduce(key, Some(offer.greeting), sink))
                })
            }
            (CmEvent::Established, Stage::Started) => self.with_parts(channel, |_, pool, key| {
                pool.introduce(key, None, sink);
                Ok(())
            }),
            _ => Ok(()),
        }
    }

    fn offer(&mut self, listener: u64, mut id: Id, offer: Offer, sink: Sink<'_>) {
        let (Some(attachment), Some(peer)) =
            (self.adapters.attachment_of(listener), id.destination())
        else {
            return;
        };
        let (channel, peer) = (ChannelId(self.agenda.new_token()), peer.ip());
        id.set_token(channel.0);
        let connection =
            Connection { id: Some(id), stage: Stage::Offered(offer), attachment, peer, key: None };
        self.connections.insert(channel, connection);
        sink(Event::Requested {
            channel,
            local: attachment.address,
            peer,
            greeting: &offer.greeting,
        });
    }

    /// The caller's MTU is only that of its own port, so the accepting end has the last word.
    fn answer(&mut self, channel: ChannelId, offer: Offer, greeting: &Greeting) -> io::Result<()> {
        let &mut Connection { ref id, attachment, peer, .. } = self.connection(channel)?;
        let asked = id.as_ref().ok_or(io::ErrorKind::NotConnected)?.path_mtu()?;
        let own = self.adapters.port(attachment).mtu;
        let mtu = match offer.has_shared_queue {
            false => asked.min(own).min(self.narrow_paths.ceiling(peer, Instant::now())),
            true if asked <= own => asked,
            true => return Err(io::Error::other("the peer cannot lower its MTU to this port's")),
        };
        self.pair(channel)?;
        self.start(channel, offer, mtu)?;
        self.with_parts(channel, |id, pool, key| {
            id.accept(pool.get(key)?.queue_pair(), greeting, mtu)
        })
    }

    fn start(&mut self, channel: ChannelId, offer: Offer, mtu: usize) -> io::Result<()> {
        let connection = self.connection(channel)?;
        connection.stage = Stage::Started;
        let attachment = connection.attachment;
        let (is_ethernet, is_credited) =
            (self.adapters.port(attachment).is_ethernet, !offer.has_shared_queue);
        let path = Path {
            mtu,
            // InfiniBand loses no packets, and its subnet manager knows how long they can live.
            timeout: is_ethernet.then(path_timeout),
            // With credits, the endpoint's own clock finds every dead path.
            must_give_up: !is_credited,
            traffic_class: settings::get().traffic_class.filter(|_| is_ethernet),
        };
        self.with_parts(channel, |id, pool, key| pool.start(key, id, path, is_credited))
    }

    /// Gives the connection an endpoint, unless it has one from its first try.
    fn pair(&mut self, channel: ChannelId) -> io::Result<()> {
        static THROTTLE: Throttle = Throttle::new();
        let Some(&Connection { id: Some(ref id), attachment, peer, key, .. }) =
            self.connections.get(&channel)
        else {
            return Err(io::ErrorKind::NotFound.into());
        };
        if !self.adapters.get(attachment.adapter).is_some_and(|adapter| adapter.device.owns(id)) {
            return Err(io::Error::other("the route leaves by another device"));
        }
        if key.is_some() {
            return Ok(());
        }
        let shape =
            locked_memory().shape(self.connections.values().filter(|it| it.key.is_some()).count());
        let add = |link: &mut Self| {
            link.adapters.make_pool(attachment.adapter, &link.data)?.add(channel, peer, shape)
        };
        let key = add(self).or_else(|_| {
            self.reclaim_memory();
            add(self)
        });
        let key = key.inspect_err(|error| {
            if THROTTLE.allow() {
                let is_limited =
                    error.kind() == io::ErrorKind::OutOfMemory && locked_memory().limit.is_some();
                let advice =
                    if is_limited { "; raise the locked-memory limit (ulimit -l)" } else { "" };
                tracing::warn!(
                    "no room for a verbs channel on {}: {error}{advice}",
                    attachment.address
                );
            }
        })?;
        self.connection(channel)?.key = Some(key);
        self.share_buffers();
        Ok(())
    }

    /// Frees at once all that was only waiting for its time.
    fn reclaim_memory(&mut self) {
        for remnant in self.remnants.extract_if(.., |remnant| remnant.id.is_none()) {
            self.adapters
                .pool(remnant.adapter)
                .into_iter()
                .for_each(|pool| pool.remove(remnant.key));
        }
        self.adapters.reclaim_memory(&self.data);
    }

    /// Divides the large buffers between the devices that have channels.
    pub(super) fn share_buffers(&mut self) {
        let mut in_use = Vec::new();
        for Connection { attachment, key, .. } in self.connections.values() {
            if key.is_some() && !in_use.contains(&attachment.adapter) {
                in_use.push(attachment.adapter);
            }
        }
        self.adapters.share_buffers(&in_use);
    }

    fn with_parts(
        &mut self,
        channel: ChannelId,
        work: impl FnOnce(&Id, &mut super::Pool, u32) -> io::Result<()>,
    ) -> io::Result<()> {
        let parts = self.connections.get(&channel).and_then(|connection| {
            Some((
                connection.id.as_ref()?,
                self.adapters.pool(connection.attachment.adapter)?,
                connection.key?,
            ))
        });
        let (id, pool, key) = parts.ok_or(io::ErrorKind::NotFound)?;
        work(id, pool, key)
    }

    fn fail(&mut self, channel: ChannelId, error: &io::Error) {
        tracing::debug!("a verbs handshake failed: {error}");
        self.last_failure = Some(error.to_string());
        self.end(channel, Ending::PathFailed);
    }

    pub(super) fn end(&mut self, channel: ChannelId, why: Ending) {
        let linger = if why == Ending::PathFailed { FAILED_LINGER } else { Duration::ZERO };
        if self.discard(channel, linger) {
            self.agenda.note_ending(channel, why);
        }
    }

    pub(super) fn end_where(&mut self, is_doomed: impl Fn(Attachment) -> bool) {
        let doomed =
            self.connections.iter().filter(|(_, connection)| is_doomed(connection.attachment));
        for channel in doomed.map(|(channel, _)| *channel).collect::<Vec<_>>() {
            self.end(channel, Ending::PathFailed);
        }
    }

    pub(super) fn refuse(&mut self, channel: ChannelId, greeting: Greeting) {
        if let Some(Connection { id, stage: Stage::Offered(_), .. }) =
            self.connections.get_mut(&channel)
        {
            self.retired.extend(id.take().map(|id| Retired::Request(id, Some(greeting))));
        }
    }

    /// Stops a channel now. Says whether there was one.
    fn discard(&mut self, channel: ChannelId, linger: Duration) -> bool {
        let Some(Connection { id, stage, attachment, key, .. }) = self.connections.remove(&channel)
        else {
            return false;
        };
        self.retired.extend(id.map(|id| match stage {
            Stage::Offered(_) | Stage::Accepting(..) => Retired::Request(id, None),
            Stage::Calling { .. } | Stage::Started => Retired::Other(id),
        }));
        if let Some((pool, key)) = self.adapters.pool(attachment.adapter).zip(key) {
            pool.halt(key);
            let due = Instant::now() + linger + watch_interval();
            self.remnants.push(Remnant { adapter: attachment.adapter, key, id: None, due });
            self.are_shares_stale = true;
        }
        self.agenda.ring();
        true
    }

    /// Disconnects once what was sent has had time to arrive.
    pub(super) fn close_gently(&mut self, channel: ChannelId) {
        if let Some(Connection { id, stage: Stage::Started, attachment, key: Some(key), .. }) =
            self.connections.get_mut(&channel)
            && let Some(pool) = self.adapters.pool(attachment.adapter)
        {
            pool.close(*key);
            let due = Instant::now() + watch_interval();
            self.remnants.push(Remnant {
                adapter: attachment.adapter,
                key: *key,
                id: id.take(),
                due,
            });
            self.connections.remove(&channel);
            self.are_shares_stale = true;
            self.agenda.ring();
        } else {
            self.discard(channel, Duration::ZERO);
        }
    }

    pub(super) fn destroy_retired(&mut self) {
        for retired in self.retired.drain(..) {
            match retired {
                Retired::Request(id, refusal) => id.reject(refusal.as_ref()),
                Retired::Other(id) => drop(id),
            }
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
                pool.halt(remnant.key);
                remnant.due = now + FAILED_LINGER;
                return true;
            }
            pool.remove(remnant.key);
            false
        });
        self.remnants.iter().map(|remnant| remnant.due).min()
    }

    /// Moves every connection's id to `events`. One that cannot move would hear nothing more.
    pub(super) fn migrate_connections(&mut self, events: &Arc<EventChannel>) {
        let retired =
            self.retired.iter_mut().map(|(Retired::Request(id, _) | Retired::Other(id))| id);
        for id in retired.chain(self.remnants.iter_mut().filter_map(|remnant| remnant.id.as_mut()))
        {
            let _ = id.migrate(events);
        }
        let deaf = self.connections.iter_mut().filter_map(|(channel, connection)| {
            Some((*channel, connection.id.as_mut()?.migrate(events).err()?))
        });
        deaf.collect::<Vec<_>>().iter().for_each(|(channel, error)| self.fail(*channel, error));
        self.destroy_retired();
    }
}
