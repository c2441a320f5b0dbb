//! The verbs link: reliable connections over InfiniBand and RoCE.
//!
//! `adapters` follows devices and rails, and gives each device in use a `pool` of buffers and
//! queues. `connections` opens and closes channels, and `endpoints` moves their packets under the
//! rules of `credit` and `budget`. Only `raw` calls rdma-core. It asks of a device only what every
//! one has: no shared receive queue, no resizing, no inline data and no prompt timeout.

mod adapters;
pub mod budget;
pub mod checkup;
mod completions;
mod connections;
mod credit;
mod endpoint;
mod endpoints;
pub mod fabric;
mod flow;
mod framing;
mod mtu;
mod outbox;
mod pool;
mod raw;
pub mod survey;

use std::io::{self, IoSlice};
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;

use self::adapters::{Adapters, Attachment};
use self::connections::Connections;
use self::endpoint::Endpoint;
use self::endpoints::Endpoints;
use self::framing::MAX_PACKET_BYTES;
use self::pool::Pool;
use self::raw::{CmEvent, DeviceEvent};
use super::poller::{Agenda, Readiness};
use super::watcher::Watcher;
use super::{Busy, ChannelId, Event, Link, Sink, Transport, padded};

const CONNECTION_EVENTS: u64 = u64::MAX;
const KERNEL_ANNOUNCEMENTS: u64 = u64::MAX - 1;
/// Some of them make a queue pair, and the owner's lock is held meanwhile.
const EVENTS_PER_SERVICE: usize = 4;
const BUSY_POLLS: usize = 16;
/// How soon `service` looks for credit that packets wait for, in case nobody else is polling.
const CREDIT_POLL_DELAY: Duration = Duration::from_millis(1);

/// A device's files and addresses appear some time after it is announced, so rails that have none
/// are tried again, at intervals that double.
const FIRST_SCAN_DELAY: Duration = Duration::from_millis(20);
const LAST_SCAN_DELAY: Duration = Duration::from_secs(3);

pub struct VerbsLink {
    connections: Connections,
    adapters: Adapters,
    agenda: Agenda,
    next_credit_poll: Option<Instant>,
    /// Absent where a sandbox forbids it. New devices are then found when rails change.
    announcements: Option<Watcher>,
    rails: Vec<IpAddr>,
    /// When rails are next matched with devices, and the delay after that.
    next_scan: Option<(Instant, Duration)>,
    /// The listeners that the owner was last told about.
    published: Vec<(SocketAddr, Attachment)>,
    /// The last reason given for not using a device, so that it is given once.
    complaint: Option<String>,
}

impl VerbsLink {
    pub fn new() -> io::Result<Self> {
        let (agenda, announcements) = (Agenda::new()?, Watcher::for_devices().ok());
        if let Some(watcher) = &announcements {
            agenda.poller.add(watcher, KERNEL_ANNOUNCEMENTS, EventFlags::IN)?;
        }
        Ok(Self {
            connections: Connections::default(),
            adapters: Adapters::new()?,
            agenda,
            next_credit_poll: None,
            announcements,
            rails: Vec::new(),
            next_scan: None,
            published: Vec::new(),
            complaint: None,
        })
    }

    /// The channel's device's data path, and the key of its endpoint.
    fn locate(&mut self, channel: ChannelId) -> Option<(&mut Endpoints, &mut Pool, u32)> {
        let (adapter, key) = self.connections.locate(channel)?;
        self.adapters.data_path(adapter).map(|(endpoints, pool)| (endpoints, pool, key))
    }

    fn touch(&mut self, channel: ChannelId) -> Option<&mut Endpoint> {
        self.locate(channel).and_then(|(endpoints, _, key)| endpoints.touch(key))
    }

    fn poll_devices(&mut self, sink: Sink<'_>) {
        self.adapters.data_paths().for_each(|(endpoints, pool)| endpoints.poll(pool, sink));
    }

    /// Runs `work` on each device, and asks for `service` if that leaves it something to do.
    #[inline(always)]
    fn on_data_path(&mut self, mut work: impl FnMut(&mut Endpoints, &mut Pool)) {
        for (endpoints, pool) in self.adapters.data_paths() {
            work(endpoints, pool);
            let notices = endpoints.notices();
            if mem::take(&mut notices.wants_watch) {
                self.agenda.watch();
            }
            if notices.has_lacked_credit && self.next_credit_poll.is_none() {
                self.next_credit_poll = Some(Instant::now() + CREDIT_POLL_DELAY);
                self.agenda.ring();
            }
            if !notices.failed.is_empty() {
                self.agenda.ring();
            }
        }
    }

    /// Runs `ask` on every device, and says whether any answered yes.
    fn ask_each(&mut self, mut ask: impl FnMut(&mut Endpoints, &mut Pool) -> bool) -> bool {
        self.adapters.data_paths().fold(false, |any, (endpoints, pool)| ask(endpoints, pool) | any)
    }

    fn scan_soon(&mut self) {
        self.next_scan = Some((Instant::now() + FIRST_SCAN_DELAY, 2 * FIRST_SCAN_DELAY));
        self.agenda.ring();
    }

    fn scan(&mut self, may_complain: bool) {
        let complaint = self.adapters.listen_on(&self.rails, &mut self.agenda).err();
        if may_complain {
            self.complain(complaint);
        }
    }

    fn complain(&mut self, complaint: Option<String>) {
        if complaint != self.complaint {
            complaint.iter().for_each(|reason| tracing::warn!("not using verbs: {reason}"));
            self.complaint = complaint;
        }
    }

    /// Ends the channels of rails that are no longer usable, and tells the owner of any change.
    fn publish(&mut self) {
        if !self.adapters.active().eq(self.published.iter().copied()) {
            let usable: Vec<_> = self.adapters.active().collect();
            let is_gone = |attachment| usable.iter().all(|(_, usable)| *usable != attachment);
            self.connections.end_where(&mut self.adapters, is_gone);
            self.published = usable;
            self.agenda.note_listeners_changed();
        }
    }

    /// Ends a device's channels and destroys its queue pairs, after delivering what has arrived.
    fn empty_adapter(&mut self, token: u64, sink: Sink<'_>) {
        self.poll_devices(sink);
        self.connections.abandon(&mut self.adapters, |adapter| adapter == token);
        self.adapters.drop_pool(token);
    }

    fn remove_adapter(&mut self, token: u64, sink: Sink<'_>) {
        self.empty_adapter(token, sink);
        self.adapters.remove(token, &self.agenda);
    }

    /// After a change of credentials, moves to an event channel that this thread can use. Open
    /// channels carry on. If there is none to be had, as after `chroot`, they end.
    fn follow_credentials(&mut self) {
        if !self.adapters.events().is_some_and(|events| events.refuses_this_thread()) {
            return;
        }
        tracing::info!("credentials have changed: reopening the connection manager");
        match self.adapters.reopen_events(&self.agenda) {
            Ok(events) => self.connections.migrate(&mut self.adapters, &events),
            Err(reason) => {
                self.complain(Some(reason));
                self.connections.abandon(&mut self.adapters, |_| true);
                self.adapters.close_all(&self.agenda);
            }
        }
        self.scan(true);
        self.agenda.ring();
    }

    fn read_connection_events(&mut self, sink: Sink<'_>) {
        for _ in 0..EVENTS_PER_SERVICE {
            let Some((token, event)) = self.adapters.events().and_then(|it| it.next()) else {
                return;
            };
            let channel = ChannelId(token);
            match event {
                CmEvent::Requested(id, offer) => {
                    if let Some(attachment) = self.adapters.attachment_of(token) {
                        let channel = ChannelId(self.agenda.new_token());
                        self.connections.offer(channel, attachment, id, offer, sink);
                    }
                }
                CmEvent::DeviceRemoved if self.adapters.device(token).is_some() => {
                    self.remove_adapter(token, sink);
                }
                // A bond moved the address to another device, or the listener's device is going.
                CmEvent::Failed | CmEvent::DeviceRemoved if !self.connections.contains(channel) => {
                    if self.adapters.drop_listener(token) {
                        self.scan_soon();
                    }
                }
                event => self.connections.handle(&mut self.adapters, channel, event, sink),
            }
        }
    }

    fn read_device_events(&mut self, token: u64, flags: EventFlags, sink: Sink<'_>) {
        while let Some(event) = self.adapters.device(token).and_then(|it| it.next_event()) {
            match event {
                DeviceEvent::PortChanged => self.adapters.read_port_states(),
                DeviceEvent::AddressesChanged => self.scan_soon(),
                DeviceEvent::QueuePairFailed(number) => {
                    if let Some((endpoints, pool)) = self.adapters.data_path(token) {
                        endpoints.fail_number(pool, number);
                    }
                }
                DeviceEvent::Failed => self.empty_adapter(token, sink),
                DeviceEvent::Other => {}
            }
        }
        // A driver that can disown its users does so without waiting for them.
        if flags.intersects(EventFlags::ERR | EventFlags::HUP) {
            self.remove_adapter(token, sink);
        }
    }

    fn read_announcements(&mut self) {
        const SUBSYSTEM: &[u8] = b"/infiniband";
        let matters = |text: &[u8]| text.windows(SUBSYSTEM.len()).any(|part| part == SUBSYSTEM);
        if self.announcements.as_ref().is_some_and(|watcher| watcher.announced(matters)) {
            self.scan_soon();
        }
    }
}

impl Link for VerbsLink {
    fn max_packet_bytes(&self) -> usize {
        MAX_PACKET_BYTES
    }

    fn connect(&mut self, from: IpAddr, to: SocketAddr, greeting: &[u8]) -> io::Result<ChannelId> {
        let listener = self.adapters.active().find(|(_, it)| it.address == from);
        let (_, attachment) = listener.ok_or(io::ErrorKind::AddrNotAvailable)?;
        let channel = ChannelId(self.agenda.new_token());
        self.connections.connect(channel, attachment, to, padded(greeting));
        self.agenda.ring();
        Ok(channel)
    }

    fn accept(&mut self, channel: ChannelId, greeting: &[u8]) {
        self.connections.accept(channel, padded(greeting));
        self.agenda.ring();
    }

    fn reject(&mut self, channel: ChannelId, greeting: &[u8]) {
        self.connections.refuse(channel, padded(greeting));
        self.close(channel);
    }

    fn close(&mut self, channel: ChannelId) {
        self.connections.close(&mut self.adapters, channel);
        self.agenda.ring();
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
    fn set_rails(&mut self, rails: &[IpAddr]) {
        let has_new_rails = rails.iter().any(|rail| !self.rails.contains(rail));
        self.rails = rails.to_vec();
        self.follow_credentials();
        self.scan(true);
        self.publish();
        if has_new_rails && self.adapters.events().is_some() {
            self.scan_soon();
        }
    }

    fn listeners(&self) -> Vec<SocketAddr> {
        self.published.iter().map(|(address, _)| *address).collect()
    }

    fn flush(&mut self) {
        self.on_data_path(Endpoints::flush);
    }

    fn poll(&mut self, sink: &mut dyn FnMut(Event<'_>)) {
        self.on_data_path(|endpoints, pool| endpoints.poll(pool, sink));
    }

    fn busy_poll(&mut self, sink: &mut dyn FnMut(Event<'_>)) {
        let mut has_come = self.connections.is_empty();
        for _ in 0..BUSY_POLLS {
            if has_come {
                return;
            }
            self.on_data_path(|endpoints, pool| has_come |= endpoints.receive(pool, sink));
        }
    }

    fn arm(&mut self) {
        self.adapters.data_paths().for_each(|(endpoints, pool)| endpoints.arm(pool));
    }

    fn data_fd(&self) -> BorrowedFd<'_> {
        self.adapters.data_fd()
    }

    fn service(&mut self, now: Instant, sink: &mut dyn FnMut(Event<'_>)) -> Option<Instant> {
        self.follow_credentials();
        self.connections.destroy_retired();
        for (token, flags) in self.agenda.poller.ready(&mut Readiness::new()) {
            match token {
                CONNECTION_EVENTS => self.read_connection_events(sink),
                KERNEL_ANNOUNCEMENTS => self.read_announcements(),
                _ => self.read_device_events(token, flags, sink),
            }
        }
        if let Some((_, delay)) = self.next_scan.take_if(|(due, _)| *due <= now) {
            self.next_scan = (delay < LAST_SCAN_DELAY).then(|| (now + delay, 2 * delay));
            self.scan(self.next_scan.is_none());
        }
        self.poll_devices(sink);
        self.publish();
        let mut is_watching = self.agenda.take_watch(now)
            && self.ask_each(|endpoints, pool| endpoints.watch(pool, sink));
        let reviews = self.adapters.data_paths().filter_map(|(it, pool)| it.review(pool, now));
        let next_review = reviews.min();
        let next_step = self.connections.service(&mut self.adapters, now);
        if self.next_credit_poll.is_none_or(|due| due <= now) {
            let is_wanted = self.ask_each(|it, _| mem::take(&mut it.notices().has_lacked_credit));
            self.next_credit_poll = is_wanted.then(|| now + CREDIT_POLL_DELAY);
        }
        is_watching |= self.ask_each(|it, _| mem::take(&mut it.notices().wants_watch));
        self.connections
            .take_endings()
            .for_each(|(channel, why)| sink(Event::Ended { channel, why }));
        let deadlines = [
            next_step,
            next_review,
            self.next_credit_poll,
            self.adapters.free_idle_pools(now),
            self.next_scan.map(|(due, _)| due),
            self.agenda.finish(is_watching, now, sink),
        ];
        deadlines.into_iter().flatten().min()
    }

    fn service_fd(&self) -> BorrowedFd<'_> {
        self.agenda.poller.as_fd()
    }
}
