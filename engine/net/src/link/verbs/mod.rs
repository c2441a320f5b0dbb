//! The verbs link: reliable connections over InfiniBand and RoCE.
//!
//! It has two halves. The link itself runs under its owner's lock: `endpoints` moves packets under the
//! rules of `credit`, with each device's `pool` of buffers and queues. Its `manager` makes every slow
//! call, without that lock: `adapters` follows devices and rails, `connections` opens and closes
//! channels, and a `workshop` makes their queue pairs within the `budget`.
//!
//! Only `raw` calls rdma-core. It asks of a device only what every one has: no shared receive queue,
//! no resizing, no inline data and no prompt timeout.

mod access;
mod adapters;
pub mod budget;
pub mod checkup;
mod completions;
mod connections;
mod credit;
mod data_paths;
mod endpoint;
mod endpoints;
pub mod fabric;
mod flow;
mod framing;
mod manager;
mod mtu;
mod outbox;
mod pool;
mod raw;
pub mod survey;
mod workshop;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use self::access::Access;
use self::adapters::Attachment;
use self::data_paths::DataPaths;
use self::endpoint::Endpoint;
use self::endpoints::Endpoints;
use self::framing::MAX_PACKET_BYTES;
use self::manager::{Order, VerbsManager};
use self::pool::Pool;
use super::poller::Agenda;
use super::{Busy, ChannelId, Ending, Event, Link, Manager, Sink, Transport, padded};

const BUSY_POLLS: usize = 16;
/// How soon `service` looks for credit that packets wait for, in case nobody else is polling.
const CREDIT_POLL_DELAY: Duration = Duration::from_millis(1);

pub struct VerbsLink {
    /// `None` once the owner has taken it.
    manager: Option<Box<VerbsManager>>,
    /// Those that the owner may hear of, each with its adapter and its endpoint's key once it has started.
    channels: BTreeMap<ChannelId, Option<(u64, u32)>>,
    data_paths: DataPaths,
    orders: Vec<Order>,
    agenda: Agenda,
    next_credit_poll: Option<Instant>,
    listeners: Vec<(SocketAddr, Attachment)>,
}

impl VerbsLink {
    pub fn new() -> io::Result<Self> {
        let agenda = Agenda::new()?;
        Ok(Self {
            channels: BTreeMap::new(),
            data_paths: DataPaths::new()?,
            manager: Some(Box::new(VerbsManager::new(&agenda.poller)?)),
            orders: Vec::new(),
            agenda,
            next_credit_poll: None,
            listeners: Vec::new(),
        })
    }

    /// Runs `work` on the manager, unless the owner has taken that.
    fn manage<R>(
        &mut self,
        sink: Sink<'_>,
        work: impl FnOnce(&mut VerbsManager, Access<'_>) -> R,
    ) -> Option<R> {
        let mut manager = self.manager.take()?;
        let both = RefCell::new((&mut *self, sink));
        let result = work(
            &mut manager,
            Access(&|work| {
                let (link, sink) = &mut *both.borrow_mut();
                work(*link, *sink);
            }),
        );
        self.manager = Some(manager);
        Some(result)
    }

    fn order(&mut self, order: Order) {
        self.orders.push(order);
        self.agenda.ring();
    }

    // For the manager.

    fn take_orders(&mut self) -> Vec<Order> {
        // An order that came before could close the pool.
        let extensions = self.data_paths.extensions().into_iter();
        let extensions = extensions.map(|(adapter, extension)| Order::Extend(adapter, extension));
        extensions.chain(self.orders.drain(..)).collect()
    }

    fn publish(&mut self, listeners: &[(SocketAddr, Attachment)]) {
        if self.listeners != listeners {
            self.listeners = listeners.to_vec();
            self.agenda.note_listeners_changed();
        }
    }

    /// Takes a started endpoint from `slot`, unless the owner has closed its channel meanwhile.
    fn install(&mut self, adapter: u64, slot: &mut Option<Endpoint>) -> io::Result<()> {
        let place = slot.as_ref().and_then(|endpoint| self.channels.get_mut(&endpoint.channel()));
        let both = place.zip(self.data_paths.get(adapter));
        let (place, (endpoints, pool)) = both.ok_or(io::ErrorKind::NotConnected)?;
        let endpoint = slot.take().ok_or(io::ErrorKind::NotConnected)?;
        *place = Some((adapter, endpoint.queue_pair().key()));
        endpoints.insert(pool, endpoint)
    }

    /// The connection manager has finished with the channel.
    fn introduce(&mut self, channel: ChannelId, sink: Sink<'_>) {
        if let Some((endpoints, pool, key)) = self.locate(channel) {
            endpoints.introduce(pool, key, sink);
        }
    }

    /// The channel reports nothing more, but for its end.
    fn end(&mut self, channel: ChannelId, why: Ending) {
        if let Some((endpoints, pool, key)) = self.locate(channel) {
            endpoints.halt(pool, key);
        }
        if self.channels.remove(&channel).is_some() {
            self.agenda.note_ending(channel, why);
        }
    }

    // The data path.

    /// The channel's device's data path, and the key of its endpoint.
    fn locate(&mut self, channel: ChannelId) -> Option<(&mut Endpoints, &mut Pool, u32)> {
        let (adapter, key) = (*self.channels.get(&channel)?)?;
        self.data_paths.get(adapter).map(|(endpoints, pool)| (endpoints, pool, key))
    }

    fn touch(&mut self, channel: ChannelId) -> Option<&mut Endpoint> {
        self.locate(channel).and_then(|(endpoints, _, key)| endpoints.touch(key))
    }

    /// Runs `work` on each device, and asks for `service` if that leaves it something to do.
    #[inline(always)]
    fn on_data_path(&mut self, mut work: impl FnMut(&mut Endpoints, &mut Pool)) {
        for (endpoints, pool) in self.data_paths.iter() {
            work(endpoints, pool);
            let notices = endpoints.notices();
            if mem::take(&mut notices.wants_watch) {
                self.agenda.watch();
            }
            if notices.has_lacked_credit && self.next_credit_poll.is_none() {
                self.next_credit_poll = Some(Instant::now() + CREDIT_POLL_DELAY);
                self.agenda.ring();
            }
            if !notices.failed.is_empty() || pool.large().is_short() {
                self.agenda.ring();
            }
        }
    }

    /// Runs `ask` on every device, and says whether any answered yes.
    fn ask_each(&mut self, mut ask: impl FnMut(&mut Endpoints, &mut Pool) -> bool) -> bool {
        self.data_paths.iter().fold(false, |any, (endpoints, pool)| ask(endpoints, pool) | any)
    }

    /// Ends the channels that have broken, and passes on what they showed of their paths.
    fn end_failed(&mut self) {
        let failed = self.data_paths.iter().flat_map(|(it, _)| it.notices().failed.drain(..));
        for channel in failed.collect::<Vec<_>>() {
            self.end(channel, Ending::PathFailed);
            self.orders.push(Order::Discard(channel));
        }
        let narrow = self.data_paths.iter().flat_map(|(it, _)| it.notices().narrow.drain(..));
        self.orders.extend(narrow.map(|(peer, mtu)| Order::NoteNarrow(peer, mtu)));
    }
}

impl Link for VerbsLink {
    fn max_packet_bytes(&self) -> usize {
        MAX_PACKET_BYTES
    }

    fn connect(&mut self, from: IpAddr, to: SocketAddr, greeting: &[u8]) -> io::Result<ChannelId> {
        let listener = self.listeners.iter().find(|(_, it)| it.address == from);
        let &(_, attachment) = listener.ok_or(io::ErrorKind::AddrNotAvailable)?;
        let channel = ChannelId(self.agenda.new_token());
        self.channels.insert(channel, None);
        self.order(Order::Connect { channel, attachment, to, greeting: padded(greeting) });
        Ok(channel)
    }

    fn accept(&mut self, channel: ChannelId, greeting: &[u8]) {
        self.order(Order::Accept(channel, padded(greeting)));
    }

    fn reject(&mut self, channel: ChannelId, greeting: &[u8]) {
        self.order(Order::Refuse(channel, padded(greeting)));
        self.close(channel);
    }

    fn close(&mut self, channel: ChannelId) {
        if let Some((endpoints, pool, key)) = self.locate(channel) {
            endpoints.close(pool, key);
        }
        self.channels.remove(&channel);
        self.agenda.forget(channel);
        self.order(Order::Close(channel));
    }

    fn send(&mut self, channel: ChannelId, parts: &[IoSlice<'_>]) -> Result<(), Busy> {
        let (endpoints, pool, key) = self.locate(channel).ok_or(Busy)?;
        endpoints.send(pool, key, parts)
    }

    fn acknowledge(&mut self, channel: ChannelId, value: u64) {
        if let Some(endpoint) = self.touch(channel) {
            endpoint.acknowledge(value);
        }
    }

    fn poll_acks(&mut self, channel: ChannelId, is_on: bool) {
        if let Some((endpoints, _, key)) = self.locate(channel) {
            endpoints.poll_acks(key, is_on);
        }
    }

    fn heartbeat(&mut self, channel: ChannelId) {
        if let Some(endpoint) = self.touch(channel) {
            endpoint.request_heartbeat();
        }
    }
}

impl Transport for VerbsLink {
    fn take_manager(&mut self) -> Option<Box<dyn Manager>> {
        Some(self.manager.take()?)
    }

    fn set_rails(&mut self, rails: &[IpAddr]) {
        let kept = self.listeners.iter().filter(|(_, it)| rails.contains(&it.address));
        self.publish(&kept.copied().collect::<Vec<_>>());
        match self.manage(&mut |_| {}, |manager, link| manager.set_rails(rails.to_vec(), link)) {
            Some(()) => self.agenda.ring(),
            None => self.order(Order::SetRails(rails.to_vec())),
        }
    }

    fn listeners(&self) -> Vec<SocketAddr> {
        self.listeners.iter().map(|(address, _)| *address).collect()
    }

    fn flush(&mut self) {
        self.on_data_path(Endpoints::flush);
    }

    fn poll(&mut self, sink: &mut dyn FnMut(Event<'_>)) {
        self.on_data_path(|endpoints, pool| endpoints.poll(pool, sink));
    }

    fn busy_poll(&mut self, sink: &mut dyn FnMut(Event<'_>)) {
        let mut has_come = self.channels.is_empty();
        for _ in 0..BUSY_POLLS {
            if has_come {
                return;
            }
            self.on_data_path(|endpoints, pool| has_come |= endpoints.receive(pool, sink));
        }
    }

    fn arm(&mut self) {
        self.data_paths.iter().for_each(|(endpoints, pool)| endpoints.arm(pool));
    }

    fn data_fd(&self) -> BorrowedFd<'_> {
        self.data_paths.as_fd()
    }

    fn service(&mut self, now: Instant, sink: &mut dyn FnMut(Event<'_>)) -> Option<Instant> {
        let managed = self.manage(sink, |manager, link| manager.run(now, link.0)).flatten();
        self.data_paths.iter().for_each(|(endpoints, pool)| endpoints.poll(pool, sink));
        let mut is_watching = self.agenda.take_watch(now)
            && self.ask_each(|endpoints, pool| endpoints.watch(pool, sink));
        let reviews = self.data_paths.iter().filter_map(|(it, pool)| it.review(pool, now));
        let next_review = reviews.min();
        self.end_failed();
        if self.next_credit_poll.is_none_or(|due| due <= now) {
            let is_wanted = self.ask_each(|it, _| mem::take(&mut it.notices().has_lacked_credit));
            self.next_credit_poll = is_wanted.then(|| now + CREDIT_POLL_DELAY);
        }
        is_watching |= self.ask_each(|it, _| mem::take(&mut it.notices().wants_watch));
        let is_short = self.ask_each(|_, pool| pool.large().is_short());
        let deadlines = [
            managed,
            (is_short || !self.orders.is_empty()).then_some(now),
            next_review,
            self.next_credit_poll,
            self.agenda.finish(is_watching, now, sink),
        ];
        deadlines.into_iter().flatten().min()
    }

    fn service_fd(&self) -> BorrowedFd<'_> {
        self.agenda.poller.as_fd()
    }
}
