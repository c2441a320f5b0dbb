//! Opening and closing channels.
//!
//! Only the link's manager gives commands to the connection manager. That keeps them on one thread,
//! whose credentials the event channel has.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem};

use keelgram_ops::settings;
use keelgram_sys::throttled;

use super::access::Access;
use super::adapters::{Adapters, Attachment};
use super::budget::locked_memory;
use super::endpoint::Terms;
use super::mtu::NarrowPaths;
use super::raw::{CmEvent, EventChannel, Id, Offer, Path};
use super::workshop::Workshop;
use crate::link::{ChannelId, Ending, Event, Greeting, Transport, path_timeout, watch_interval};

/// The kernel reports a neighbour that was not cached only when the timeout ends, so each is
/// short, and resolving is repeated.
const FIRST_RESOLVE_TIMEOUT: Duration = Duration::from_millis(4);
const MAX_RESOLVE_TIMEOUT: Duration = Duration::from_millis(16);
/// Long enough for the kernel to repeat a request that was lost.
const MAX_RESOLVE_TIME: Duration = Duration::from_secs(2);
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
        /// All the timeouts given so far.
        resolve_time: Duration,
        may_redial: bool,
    },
    /// The owner has the request.
    Offered(Offer),
    Accepting(Offer, Greeting),
    /// Its endpoint knows the rest.
    Started,
}

struct Connection {
    /// A caller has none until it dials.
    id: Option<Id>,
    stage: Stage,
    attachment: Attachment,
    peer: IpAddr,
    /// The key of its endpoint.
    key: Option<u32>,
}

/// What is left of a channel that is over.
struct Remnant {
    adapter: u64,
    key: u32,
    /// Until this goes, the last packets may still be on their way.
    id: Option<Id>,
    due: Instant,
}

/// An id to destroy once no event that names it is being handled.
enum Retired {
    /// A request, with the owner's refusal if it gave one.
    Request(Id, Option<Greeting>),
    Other(Id),
}

/// What a connection works with.
pub struct Site<'a> {
    pub adapters: &'a mut Adapters,
    pub link: Access<'a>,
}

/// Every channel of the link, from its request until its queue pair is destroyed.
#[derive(Default)]
pub struct Connections {
    connections: BTreeMap<ChannelId, Connection>,
    /// When each channel is to dial or accept.
    steps: BTreeSet<(Instant, ChannelId)>,
    retired: Vec<Retired>,
    remnants: Vec<Remnant>,
    narrow_paths: NarrowPaths,
    /// A channel has gone since the buffers were divided.
    are_shares_stale: bool,
    /// Why a handshake last failed here.
    last_failure: Option<String>,
}

impl Connections {
    pub fn contains(&self, channel: ChannelId) -> bool {
        self.connections.contains_key(&channel)
    }

    pub fn take_last_failure(&mut self) -> Option<String> {
        self.last_failure.take()
    }

    pub fn connect(
        &mut self,
        channel: ChannelId,
        attachment: Attachment,
        to: SocketAddr,
        greeting: Greeting,
    ) {
        let resolve_time = FIRST_RESOLVE_TIMEOUT;
        let stage = Stage::Calling { to, greeting, resolve_time, may_redial: true };
        self.connections
            .insert(channel, Connection { id: None, stage, attachment, peer: to.ip(), key: None });
        self.steps.insert((Instant::now(), channel));
    }

    pub fn accept(&mut self, channel: ChannelId, greeting: Greeting) {
        if let Some(connection) = self.connections.get_mut(&channel)
            && let Stage::Offered(offer) = connection.stage
        {
            connection.stage = Stage::Accepting(offer, greeting);
            self.steps.insert((Instant::now(), channel));
        }
    }

    /// Does what is due, and says when more will be.
    pub fn service(&mut self, site: &mut Site<'_>, now: Instant) -> Option<Instant> {
        let next_step = self.take_step(site);
        self.destroy_retired();
        if mem::take(&mut self.are_shares_stale) {
            self.share_buffers(site);
        }
        [next_step, self.clear_remnants(site, now)].into_iter().flatten().min()
    }

    /// Dials or accepts once, if that is due, and says when to next. Each takes the adapter's
    /// firmware milliseconds, and this thread has other tasks.
    fn take_step(&mut self, site: &mut Site<'_>) -> Option<Instant> {
        if self.steps.first().is_some_and(|(at, _)| *at <= Instant::now())
            && let Some((_, channel)) = self.steps.pop_first()
        {
            let outcome = match self.connections.get(&channel).map(|connection| connection.stage) {
                Some(Stage::Calling { to, .. }) => self.dial(site.adapters, channel, to),
                Some(Stage::Accepting(offer, greeting)) => {
                    self.answer(site, channel, offer, &greeting)
                }
                _ => Ok(()),
            };
            outcome.unwrap_or_else(|error| self.fail(site, channel, &error));
        }
        self.steps.first().map(|(at, _)| *at)
    }

    fn connection(&mut self, channel: ChannelId) -> io::Result<&mut Connection> {
        Ok(self.connections.get_mut(&channel).ok_or(io::ErrorKind::NotFound)?)
    }

    fn dial(&mut self, adapters: &Adapters, channel: ChannelId, to: SocketAddr) -> io::Result<()> {
        let events = adapters.events().cloned().ok_or(io::ErrorKind::AddrNotAvailable)?;
        let connection = self.connection(channel)?;
        let id = Id::bind(&events, SocketAddr::new(connection.attachment.address, 0), channel.0)?;
        connection.id.insert(id).resolve_address(to, FIRST_RESOLVE_TIMEOUT)
    }

    /// Takes in an event of the channel's own id.
    pub fn handle(&mut self, site: &mut Site<'_>, channel: ChannelId, event: CmEvent) {
        match event {
            CmEvent::Rejected(greeting) => {
                if self.discard(site, channel, Duration::ZERO) {
                    site.link.with(|link, sink| {
                        if link.channels.remove(&channel).is_some() {
                            sink(Event::Rejected { channel, greeting: &greeting });
                        }
                    });
                }
            }
            CmEvent::NoListener => self.end(site, channel, Ending::NoListener),
            CmEvent::Disconnected => {
                site.link.with(|link, sink| link.poll(sink));
                self.end(site, channel, Ending::Closed);
            }
            CmEvent::Failed | CmEvent::DeviceRemoved => self.end(site, channel, Ending::PathFailed),
            step => self
                .advance(site, channel, step)
                .unwrap_or_else(|error| self.fail(site, channel, &error)),
        }
    }

    fn advance(
        &mut self,
        site: &mut Site<'_>,
        channel: ChannelId,
        event: CmEvent,
    ) -> io::Result<()> {
        let Some(Connection { id: Some(id), stage, attachment, .. }) =
            self.connections.get_mut(&channel)
        else {
            return Ok(());
        };
        match (event, stage) {
            (CmEvent::AddressTimedOut, Stage::Calling { to, resolve_time, .. }) => {
                if *resolve_time > MAX_RESOLVE_TIME {
                    return Err(io::ErrorKind::HostUnreachable.into());
                }
                let timeout = MAX_RESOLVE_TIMEOUT.min(*resolve_time);
                *resolve_time += timeout;
                id.resolve_address(*to, timeout)
            }
            (CmEvent::AddressResolved, _) => {
                let is_ethernet = site.adapters.port(*attachment).is_ethernet;
                let class = settings::get().traffic_class.filter(|_| is_ethernet);
                class.map_or(Ok(()), |class| id.set_traffic_class(class))?;
                id.resolve_route()
            }
            (CmEvent::RouteResolved, &mut Stage::Calling { greeting, .. }) => {
                self.pair(site, channel)?;
                let (id, workshop, key) = self.parts(site, channel)?;
                id.connect(workshop.number(key)?, &greeting)
            }
            (CmEvent::Overlooked, Stage::Calling { may_redial: may_redial @ true, .. }) => {
                *may_redial = false;
                self.connection(channel)?.id = None;
                self.steps.insert((Instant::now() + REDIAL_PAUSE, channel));
                Ok(())
            }
            (CmEvent::Overlooked, _) => Err(io::ErrorKind::ConnectionReset.into()),
            (CmEvent::Accepted(offer), Stage::Calling { .. }) => {
                let mtu = id.path_mtu()?.min(offer.mtu.unwrap_or(usize::MAX));
                self.start(site, channel, offer, mtu)?;
                self.parts(site, channel)?.0.establish()?;
                site.link.with(|link, sink| link.introduce(channel, sink));
                Ok(())
            }
            (CmEvent::Established, Stage::Started) => {
                site.link.with(|link, sink| link.introduce(channel, sink));
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// A listener has a request, which is to be `channel`.
    pub fn offer(
        &mut self,
        channel: ChannelId,
        attachment: Attachment,
        mut id: Id,
        offer: Offer,
        link: Access<'_>,
    ) {
        let Some(peer) = id.destination().map(|address| address.ip()) else { return };
        id.set_token(channel.0);
        let connection =
            Connection { id: Some(id), stage: Stage::Offered(offer), attachment, peer, key: None };
        self.connections.insert(channel, connection);
        let (local, greeting) = (attachment.address, &offer.greeting);
        link.with(|link, sink| {
            link.channels.insert(channel, None);
            sink(Event::Requested { channel, local, peer, greeting });
        });
    }

    /// The caller's MTU is only that of its own port, so the accepting end has the last word.
    fn answer(
        &mut self,
        site: &mut Site<'_>,
        channel: ChannelId,
        offer: Offer,
        greeting: &Greeting,
    ) -> io::Result<()> {
        let &mut Connection { ref id, attachment, peer, .. } = self.connection(channel)?;
        let asked = id.as_ref().ok_or(io::ErrorKind::NotConnected)?.path_mtu()?;
        let own = site.adapters.port(attachment).mtu;
        let mtu = match offer.has_shared_queue {
            false => asked.min(own).min(self.narrow_paths.ceiling(peer, Instant::now())),
            true if asked <= own => asked,
            true => return Err(io::Error::other("the peer cannot lower its MTU to this port's")),
        };
        self.pair(site, channel)?;
        self.start(site, channel, offer, mtu)?;
        let (id, workshop, key) = self.parts(site, channel)?;
        id.accept(workshop.number(key)?, greeting, mtu)
    }

    fn start(
        &mut self,
        site: &mut Site<'_>,
        channel: ChannelId,
        offer: Offer,
        mtu: usize,
    ) -> io::Result<()> {
        let connection = self.connection(channel)?;
        let stage = mem::replace(&mut connection.stage, Stage::Started);
        let greeting = matches!(stage, Stage::Calling { .. }).then_some(offer.greeting);
        let attachment = connection.attachment;
        let (is_ethernet, is_credited) =
            (site.adapters.port(attachment).is_ethernet, !offer.has_shared_queue);
        let path = Path {
            mtu,
            // InfiniBand loses no packets, and its subnet manager knows how long they can live.
            timeout: is_ethernet.then(path_timeout),
            // With credits, the endpoint's own clock finds every dead path.
            must_give_up: !is_credited,
            traffic_class: settings::get().traffic_class.filter(|_| is_ethernet),
        };
        let link = site.link;
        let (id, workshop, key) = self.parts(site, channel)?;
        workshop.start(key, id, Terms { path, is_credited, greeting }, link)
    }

    /// Gives the connection an endpoint, unless it has one from its first try.
    fn pair(&mut self, site: &mut Site<'_>, channel: ChannelId) -> io::Result<()> {
        let Some(&Connection { id: Some(ref id), attachment, peer, key, .. }) =
            self.connections.get(&channel)
        else {
            return Err(io::ErrorKind::NotFound.into());
        };
        if !site.adapters.device(attachment.adapter).is_some_and(|device| device.owns(id)) {
            return Err(io::Error::other("the route leaves by another device"));
        }
        if key.is_some() {
            return Ok(());
        }
        let shape =
            locked_memory().shape(self.connections.values().filter(|it| it.key.is_some()).count());
        let add = |site: &mut Site<'_>| {
            let workshop = site.adapters.open_workshop(attachment.adapter, site.link)?;
            workshop.add(channel, peer, shape, site.link)
        };
        let key = add(site).or_else(|_| {
            self.reclaim_memory(site);
            add(site)
        });
        let key = key.inspect_err(|error| {
            let is_limited =
                error.kind() == io::ErrorKind::OutOfMemory && locked_memory().limit.is_some();
            let advice =
                if is_limited { "; raise the locked-memory limit (ulimit -l)" } else { "" };
            let address = attachment.address;
            throttled!(warn, "no room for a verbs channel on {address}: {error}{advice}");
        })?;
        self.connection(channel)?.key = Some(key);
        self.share_buffers(site);
        Ok(())
    }

    /// Frees at once all that was only waiting for its time.
    fn reclaim_memory(&mut self, site: &mut Site<'_>) {
        for remnant in self.remnants.extract_if(.., |remnant| remnant.id.is_none()) {
            if let Some(workshop) = site.adapters.workshop(remnant.adapter) {
                workshop.remove(remnant.key, site.link);
            }
        }
        site.adapters.reclaim_memory(site.link);
    }

    /// Divides the large buffers between the devices that have channels.
    fn share_buffers(&self, site: &mut Site<'_>) {
        let mut in_use = Vec::new();
        for Connection { attachment, key, .. } in self.connections.values() {
            if key.is_some() && !in_use.contains(&attachment.adapter) {
                in_use.push(attachment.adapter);
            }
        }
        site.adapters.share_buffers(&in_use, site.link);
    }

    /// The channel's id, its device's workshop, and the key of its endpoint.
    fn parts<'a>(
        &'a self,
        site: &'a mut Site<'_>,
        channel: ChannelId,
    ) -> io::Result<(&'a Id, &'a mut Workshop, u32)> {
        let parts = self.connections.get(&channel).and_then(|connection| {
            let workshop = site.adapters.workshop(connection.attachment.adapter)?;
            Some((connection.id.as_ref()?, workshop, connection.key?))
        });
        Ok(parts.ok_or(io::ErrorKind::NotFound)?)
    }

    fn fail(&mut self, site: &mut Site<'_>, channel: ChannelId, error: &io::Error) {
        tracing::debug!("a verbs handshake failed: {error}");
        self.last_failure = Some(error.to_string());
        self.end(site, channel, Ending::PathFailed);
    }

    pub fn end(&mut self, site: &mut Site<'_>, channel: ChannelId, why: Ending) {
        let linger = if why == Ending::PathFailed { FAILED_LINGER } else { Duration::ZERO };
        if self.contains(channel) {
            site.link.with(|link, _| link.end(channel, why));
            self.discard(site, channel, linger);
        }
    }

    pub fn end_where(&mut self, site: &mut Site<'_>, is_doomed: impl Fn(Attachment) -> bool) {
        let doomed =
            self.connections.iter().filter(|(_, connection)| is_doomed(connection.attachment));
        for channel in doomed.map(|(channel, _)| *channel).collect::<Vec<_>>() {
            self.end(site, channel, Ending::PathFailed);
        }
    }

    /// Ends the channels of these adapters, whose pools are about to go, and destroys their ids.
    pub fn abandon(&mut self, site: &mut Site<'_>, is_doomed: impl Fn(u64) -> bool) {
        self.end_where(site, |attachment| is_doomed(attachment.adapter));
        self.destroy_retired();
        self.remnants.retain(|remnant| !is_doomed(remnant.adapter));
    }

    /// A packet of this size did not get through to `peer`, though small ones did.
    pub fn note_narrow(&mut self, peer: IpAddr, mtu: usize, now: Instant) {
        if let Some(lower) = self.narrow_paths.note_loss(peer, mtu, now) {
            tracing::warn!("verbs packets of {mtu} bytes do not reach {peer}: trying {lower}");
        }
    }

    pub fn refuse(&mut self, channel: ChannelId, greeting: Greeting) {
        if let Some(Connection { id, stage: Stage::Offered(_), .. }) =
            self.connections.get_mut(&channel)
        {
            self.retired.extend(id.take().map(|id| Retired::Request(id, Some(greeting))));
        }
    }

    /// Stops a channel now. Says whether there was one.
    fn discard(&mut self, site: &mut Site<'_>, channel: ChannelId, linger: Duration) -> bool {
        let Some(Connection { id, stage, attachment, key, .. }) = self.connections.remove(&channel)
        else {
            return false;
        };
        self.retired.extend(id.map(|id| match stage {
            Stage::Offered(_) | Stage::Accepting(..) => Retired::Request(id, None),
            Stage::Calling { .. } | Stage::Started => Retired::Other(id),
        }));
        if let Some((workshop, key)) = site.adapters.workshop(attachment.adapter).zip(key) {
            workshop.halt(key, site.link);
            let due = Instant::now() + linger + watch_interval();
            self.remnants.push(Remnant { adapter: attachment.adapter, key, id: None, due });
            self.are_shares_stale = true;
        }
        true
    }

    /// Disconnects once what was sent has had time to arrive.
    pub fn close(&mut self, site: &mut Site<'_>, channel: ChannelId) {
        if let Some(Connection { id, stage: Stage::Started, attachment, key: Some(key), .. }) =
            self.connections.get_mut(&channel)
        {
            let due = Instant::now() + watch_interval();
            self.remnants.push(Remnant {
                adapter: attachment.adapter,
                key: *key,
                id: id.take(),
                due,
            });
            self.connections.remove(&channel);
            self.are_shares_stale = true;
        } else {
            self.discard(site, channel, Duration::ZERO);
        }
    }

    pub fn destroy_retired(&mut self) {
        for retired in self.retired.drain(..) {
            match retired {
                Retired::Request(id, refusal) => id.reject(refusal.as_ref()),
                Retired::Other(id) => drop(id),
            }
        }
    }

    /// Takes remnants a step further, and says when the next step is due.
    fn clear_remnants(&mut self, site: &mut Site<'_>, now: Instant) -> Option<Instant> {
        self.remnants.retain_mut(|remnant| {
            let Some(workshop) = site.adapters.workshop(remnant.adapter) else { return false };
            if remnant.due > now {
                return true;
            }
            if mem::take(&mut remnant.id).is_some() {
                // The owner often closes a channel because its sibling's path has failed.
                workshop.halt(remnant.key, site.link);
                remnant.due = now + FAILED_LINGER;
                return true;
            }
            workshop.remove(remnant.key, site.link);
            false
        });
        self.remnants.iter().map(|remnant| remnant.due).min()
    }

    /// Moves every connection's id to `events`. One that cannot move would hear nothing more.
    pub fn migrate(&mut self, site: &mut Site<'_>, events: &Arc<EventChannel>) {
        let retired =
            self.retired.iter_mut().map(|(Retired::Request(id, _) | Retired::Other(id))| id);
        for id in retired.chain(self.remnants.iter_mut().filter_map(|remnant| remnant.id.as_mut()))
        {
            let _ = id.migrate(events);
        }
        let deaf = self.connections.iter_mut().filter_map(|(channel, connection)| {
            Some((*channel, connection.id.as_mut()?.migrate(events).err()?))
        });
        deaf.collect::<Vec<_>>()
            .iter()
            .for_each(|(channel, error)| self.fail(site, *channel, error));
        self.destroy_retired();
    }
}
