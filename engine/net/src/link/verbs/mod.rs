//! The verbs link: reliable connections over InfiniBand and RoCE.
//!
//! `adapters` follows devices and rails, `connections` opens and closes channels, and `pool` and
//! `endpoint` move their packets under the rules of `credit` and `budget`. Only `raw` calls
//! rdma-core. It asks of a device only what every one has: no shared receive queue, no resizing, no
//! inline data and no prompt timeout.

mod adapters;
pub mod budget;
pub mod checkup;
mod completions;
mod connections;
mod credit;
mod endpoint;
mod flow;
mod framing;
mod mtu;
mod outbox;
mod pool;
mod raw;
pub mod survey;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, IoSlice};
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;

use self::adapters::{Adapters, Attachment};
use self::connections::{Connection, Remnant, Retired};
use self::endpoint::Endpoint;
use self::framing::MAX_PACKET_BYTES;
use self::mtu::NarrowPaths;
use self::pool::Pool;
use self::raw::DeviceEvent;
use super::poller::{Agenda, Poller, Readiness};
use super::watcher::Watcher;
use super::{Busy, ChannelId, Ending, Event, Link, Sink, padded};

const CONNECTION_EVENTS: u64 = u64::MAX;
const KERNEL_ANNOUNCEMENTS: u64 = u64::MAX - 1;
/// Some of them make a queue pair, and the owner's lock is held meanwhile.
const EVENTS_PER_SERVICE: usize = 4;
const LINGERING_POLLS: usize = 16;
/// How soon `service` looks for credit that packets wait for, in case nobody else is polling.
const CREDIT_POLL_DELAY: Duration = Duration::from_millis(1);

/// A device's files and addresses appear some time after it is announced, so rails that have none
/// are tried again, at intervals that double.
const FIRST_SCAN_DELAY: Duration = Duration::from_millis(20);
const LAST_SCAN_DELAY: Duration = Duration::from_secs(3);

pub struct VerbsLink {
    connections: BTreeMap<ChannelId, Connection>,
    /// When each channel is to dial or accept.
    steps: BTreeSet<(Instant, ChannelId)>,
    retired: Vec<Retired>,
    remnants: Vec<Remnant>,
    narrow_paths: NarrowPaths,
    /// A channel has gone since the buffers were divided.
    are_shares_stale: bool,
    next_credit_poll: Option<Instant>,
    /// Why a handshake last failed here.
    last_failure: Option<String>,
    adapters: Adapters,
    agenda: Agenda,
    data: Poller,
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
            connections: BTreeMap::new(),
            steps: BTreeSet::new(),
            retired: Vec::new(),
            remnants: Vec::new(),
            narrow_paths: NarrowPaths::default(),
            are_shares_stale: false,
            next_credit_poll: None,
            last_failure: None,
            adapters: Adapters::default(),
            agenda,
            data: Poller::new()?,
            announcements,
            rails: Vec::new(),
            next_scan: None,
            published: Vec::new(),
            complaint: None,
        })
    }

    fn endpoint(&mut self, channel: ChannelId) -> Option<(&mut Pool, u32)> {
        let connection = self.connections.get(&channel)?;
        self.adapters.pool(connection.attachment.adapter).zip(connection.key)
    }

    fn touch(&mut self, channel: ChannelId) -> Option<&mut Endpoint> {
        self.endpoint(channel).and_then(|(pool, key)| pool.touch(key))
    }

    fn poll_pools(&mut self, sink: Sink<'_>) {
        self.adapters.pools().for_each(|pool| pool.poll(sink));
    }

    /// Runs `work` on each pool, and asks for `service` if that leaves it something to do.
    #[inline(always)]
    fn on_data_path(&mut self, mut work: impl FnMut(&mut Pool)) {
        for pool in self.adapters.pools() {
            work(pool);
            if mem::take(&mut pool.wants_watch) {
                self.agenda.watch();
            }
            if pool.has_lacked_credit && self.next_credit_poll.is_none() {
                self.next_credit_poll = Some(Instant::now() + CREDIT_POLL_DELAY);
                self.agenda.ring();
            }
            if !pool.failed.is_empty() {
                self.agenda.ring();
            }
        }
    }

    fn scan_soon(&mut self) {
        self.next_scan = Some((Instant::now() + FIRST_SCAN_DELAY, 2 * FIRST_SCAN_DELAY));
        self.agenda.ring();
    }

    fn scan(&mut self, may_complain: bool) {
        let complaint = self.adapters.listen_on(&self.rails, &mut self.agenda).err();
        if may_complain && complaint != self.complaint {
            complaint.iter().for_each(|reason| tracing::warn!("not using verbs: {reason}"));
            self.complaint = complaint;
        }
    }

    /// Ends the channels of rails that are no longer usable, and tells the owner of any change.
    fn publish(&mut self) {
        let listeners = || self.adapters.active().map(|it| (it.address, it.attachment));
        if !listeners().eq(self.published.iter().copied()) {
            let usable: Vec<_> = listeners().collect();
            self.end_where(|attachment| usable.iter().all(|(_, usable)| *usable != attachment));
            self.published = usable;
            self.agenda.note_listeners_changed();
        }
    }

    /// Ends a device's channels and destroys its queue pairs, after delivering what has arrived.
    fn empty_adapter(&mut self, token: u64, sink: Sink<'_>) {
        self.poll_pools(sink);
        self.end_where(|attachment| attachment.adapter == token);
        self.destroy_retired();
        self.remnants.retain(|remnant| remnant.adapter != token);
        if let Some(adapter) = self.adapters.get(token) {
            adapter.drop_pool(&self.data);
        }
    }

    fn remove_adapter(&mut self, token: u64, sink: Sink<'_>) {
        self.empty_adapter(token, sink);
        self.adapters.remove(token, &self.agenda, &self.data);
    }

    /// After a change of credentials, moves to an event channel that this thread can use. Open
    /// channels carry on. If there is none to be had, as after `chroot`, they end.
    fn follow_credentials(&mut self) {
        if !self.adapters.events().is_some_and(|events| events.refuses_this_thread()) {
            return;
        }
        tracing::info!("credentials have changed: reopening the connection manager");
        match self.adapters.reopen_events(&self.agenda) {
            Some(events) => self.migrate_connections(&events),
            None => {
                self.end_where(|_| true);
                self.destroy_retired();
                self.remnants.clear();
                self.adapters.close_all(&self.agenda, &self.data);
            }
        }
        self.scan(true);
    }

    /// Ends the channels that have broken, and remembers what they showed of their paths.
    fn end_failed(&mut self, now: Instant) {
        let failed = self.adapters.pools().flat_map(|pool| pool.failed.drain(..));
        for channel in failed.collect::<Vec<_>>() {
            self.end(channel, Ending::PathFailed);
        }
        for (peer, mtu) in self.adapters.pools().flat_map(|pool| pool.narrow.drain(..)) {
            if let Some(lower) = self.narrow_paths.note_loss(peer, mtu, now) {
                tracing::warn!("verbs packets of {mtu} bytes do not reach {peer}: trying {lower}");
            }
        }
    }

    fn read_connection_events(&mut self, sink: Sink<'_>) {
        for _ in 0..EVENTS_PER_SERVICE {
            let Some((token, event)) = self.adapters.events().and_then(|it| it.next()) else {
                return;
            };
            self.handle(token, event, sink);
        }
    }

    fn read_device_events(&mut self, token: u64, flags: EventFlags, sink: Sink<'_>) {
        while let Some(event) = self.adapters.get(token).and_then(|it| it.device.next_event()) {
            match event {
                DeviceEvent::PortChanged => self.adapters.read_port_states(),
                DeviceEvent::AddressesChanged => self.scan_soon(),
                DeviceEvent::QueuePairFailed(number) => {
                    self.adapters.pool(token).into_iter().for_each(|pool| pool.fail_number(number));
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

    fn max_packet_bytes(&self) -> usize {
        MAX_PACKET_BYTES
    }

    fn connect(&mut self, from: IpAddr, to: SocketAddr, greeting: &[u8]) -> io::Result<ChannelId> {
        self.start_connecting(from, to, greeting)
    }

    fn accept(&mut self, channel: ChannelId, greeting: &[u8]) {
        self.start_accepting(channel, padded(greeting));
    }

    fn reject(&mut self, channel: ChannelId, greeting: &[u8]) {
        self.refuse(channel, padded(greeting));
        self.close(channel);
    }

    fn close(&mut self, channel: ChannelId) {
        self.agenda.forget(channel);
        self.close_gently(channel);
    }

    fn send(&mut self, channel: ChannelId, parts: &[IoSlice<'_>]) -> Result<(), Busy> {
        let (pool, key) = self.endpoint(channel).ok_or(Busy)?;
        pool.send(key, parts)
    }

    fn acknowledge(&mut self, channel: ChannelId, value: u64) {
        if let Some(endpoint) = self.touch(channel) {
            endpoint.acknowledgement = Some(value);
        }
    }

    fn heed_acknowledgements(&mut self, channel: ChannelId, is_heeding: bool) {
        if let Some((pool, key)) = self.endpoint(channel) {
            pool.heed(key, is_heeding);
        }
    }

    fn heartbeat(&mut self, channel: ChannelId) {
        if let Some(endpoint) = self.touch(channel) {
            endpoint.wants_heartbeat = true;
        }
    }

    fn flush(&mut self) {
        self.on_data_path(Pool::flush);
    }

    fn poll(&mut self, sink: &mut dyn FnMut(Event<'_>)) {
        self.on_data_path(|pool| pool.poll(sink));
    }

    fn linger(&mut self, sink: &mut dyn FnMut(Event<'_>)) {
        let mut has_come = self.connections.is_empty();
        for _ in 0..LINGERING_POLLS {
            if has_come {
                return;
            }
            self.on_data_path(|pool| has_come |= pool.receive(sink));
        }
    }

    fn arm(&mut self) {
        self.adapters.pools().for_each(Pool::arm);
    }

    fn data_fd(&self) -> BorrowedFd<'_> {
        self.data.as_fd()
    }

    fn service(&mut self, now: Instant, sink: &mut dyn FnMut(Event<'_>)) -> Option<Instant> {
        self.follow_credentials();
        self.destroy_retired();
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
        self.poll_pools(sink);
        self.publish();
        let mut is_watching = false;
        if self.agenda.take_watch(now) {
            self.adapters.pools().for_each(|pool| is_watching |= pool.watch(sink));
        }
        let next_review = self.adapters.pools().filter_map(|pool| pool.review(now)).min();
        self.end_failed(now);
        let next_step = self.take_step();
        self.destroy_retired();
        if mem::take(&mut self.are_shares_stale) {
            self.share_buffers();
        }
        if self.next_credit_poll.is_none_or(|due| due <= now) {
            let flags = self.adapters.pools().map(|pool| mem::take(&mut pool.has_lacked_credit));
            let is_wanted = flags.fold(false, |any, each| any | each);
            self.next_credit_poll = is_wanted.then(|| now + CREDIT_POLL_DELAY);
        }
        self.adapters.pools().for_each(|pool| is_watching |= mem::take(&mut pool.wants_watch));
        let deadlines = [
            next_step,
            next_review,
            self.next_credit_poll,
            self.clear_remnants(now),
            self.adapters.free_idle_pools(now, &self.data),
            self.next_scan.map(|(due, _)| due),
            self.agenda.finish(is_watching, now, sink),
        ];
        deadlines.into_iter().flatten().min()
    }

    fn service_fd(&self) -> BorrowedFd<'_> {
        self.agenda.poller.as_fd()
    }
}
