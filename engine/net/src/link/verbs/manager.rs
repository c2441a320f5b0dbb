//! The part of the verbs link that makes slow calls: it follows devices, opens and closes channels,
//! and registers memory. Packets go on moving meanwhile.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;

use super::access::Access;
use super::adapters::{Adapters, Attachment};
use super::connections::{Connections, Site};
use super::raw::{CmEvent, DeviceEvent, Extension};
use crate::link::poller::{Poller, Readiness};
use crate::link::watcher::Watcher;
use crate::link::{ChannelId, Ending, Greeting, Manager, Owner, Transport};

pub const CONNECTION_EVENTS: u64 = u64::MAX;
const KERNEL_ANNOUNCEMENTS: u64 = u64::MAX - 1;
/// Some of them make a queue pair, and this thread has other tasks.
const EVENTS_PER_RUN: usize = 4;

/// A device's files and addresses appear some time after it is announced, so rails that have none
/// are tried again, at intervals that double.
const FIRST_SCAN_DELAY: Duration = Duration::from_millis(20);
const LAST_SCAN_DELAY: Duration = Duration::from_secs(3);

/// What the link leaves for its manager.
pub enum Order {
    SetRails(Vec<IpAddr>),
    Connect {
        channel: ChannelId,
        attachment: Attachment,
        to: SocketAddr,
        greeting: Greeting,
    },
    Accept(ChannelId, Greeting),
    Refuse(ChannelId, Greeting),
    Close(ChannelId),
    /// The channel has broken, and the owner knows.
    Discard(ChannelId),
    /// A packet of this size did not get through to this peer.
    NoteNarrow(IpAddr, usize),
    Extend(u64, Extension),
}

pub struct VerbsManager {
    pub connections: Connections,
    pub adapters: Adapters,
    poller: Arc<Poller>,
    /// Absent where a sandbox forbids it. New devices are then found when rails change.
    announcements: Option<Watcher>,
    rails: Vec<IpAddr>,
    /// When rails are next matched with devices, and the delay after that.
    next_scan: Option<(Instant, Duration)>,
    /// The listeners that the link was last told about.
    published: Vec<(SocketAddr, Attachment)>,
    /// The last reason given for not using a device, so that it is given once.
    complaint: Option<String>,
}

impl VerbsManager {
    pub fn new(poller: &Arc<Poller>) -> io::Result<Self> {
        let announcements = Watcher::for_devices().ok();
        if let Some(watcher) = &announcements {
            poller.add(watcher, KERNEL_ANNOUNCEMENTS, EventFlags::IN)?;
        }
        Ok(Self {
            connections: Connections::default(),
            adapters: Adapters::new(poller.clone()),
            poller: poller.clone(),
            announcements,
            rails: Vec::new(),
            next_scan: None,
            published: Vec::new(),
            complaint: None,
        })
    }

    fn at<'a>(&'a mut self, link: Access<'a>) -> (&'a mut Connections, Site<'a>) {
        (&mut self.connections, Site { adapters: &mut self.adapters, link })
    }

    fn obey(&mut self, order: Order, now: Instant, link: Access<'_>) {
        let (connections, site) = &mut self.at(link);
        match order {
            Order::SetRails(rails) => self.set_rails(rails, link),
            Order::Connect { channel, attachment, to, greeting } => {
                connections.connect(channel, attachment, to, greeting);
            }
            Order::Accept(channel, greeting) => connections.accept(channel, greeting),
            Order::Refuse(channel, greeting) => connections.refuse(channel, greeting),
            Order::Close(channel) => connections.close(site, channel),
            Order::Discard(channel) => connections.end(site, channel, Ending::PathFailed),
            Order::NoteNarrow(peer, mtu) => connections.note_narrow(peer, mtu, now),
            Order::Extend(adapter, extension) => {
                let outcome = extension.register();
                link.with_data_path(adapter, |endpoints, pool, sink| {
                    if pool.large().extend(outcome).is_ok() {
                        endpoints.refill(pool, sink);
                    }
                });
            }
        }
    }

    /// It reports no event directly.
    pub fn set_rails(&mut self, rails: Vec<IpAddr>, link: Access<'_>) {
        let has_new_rails = rails.iter().any(|rail| !self.rails.contains(rail));
        self.rails = rails;
        self.follow_credentials(link);
        self.scan(true);
        // The link has dropped the listeners of any rail that was gone, however briefly.
        self.publish(link);
        if has_new_rails && self.adapters.events().is_some() {
            self.scan_soon();
        }
    }

    /// Listens without a word in the log, and returns any reason why it could not.
    pub fn listen_quietly(&mut self, rails: &[IpAddr], link: Access<'_>) -> Option<String> {
        self.rails = rails.to_vec();
        let complaint = self.adapters.listen_on(rails).err();
        self.publish(link);
        complaint
    }

    fn scan_soon(&mut self) {
        self.next_scan = Some((Instant::now() + FIRST_SCAN_DELAY, 2 * FIRST_SCAN_DELAY));
    }

    fn scan(&mut self, may_complain: bool) {
        let complaint = self.adapters.listen_on(&self.rails).err();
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

    /// Tells the link where it listens, and ends the channels of rails that are no longer usable.
    fn publish(&mut self, link: Access<'_>) {
        let usable: Vec<_> = self.adapters.active().collect();
        link.with(|link, _| link.publish(&usable));
        let is_gone = |attachment| usable.iter().all(|(_, usable)| *usable != attachment);
        let (connections, site) = &mut self.at(link);
        connections.end_where(site, is_gone);
        self.published = usable;
    }

    /// Ends a device's channels and destroys its queue pairs, after delivering what has arrived.
    fn empty_adapter(&mut self, token: u64, link: Access<'_>) {
        link.with(|link, sink| link.poll(sink));
        let (connections, site) = &mut self.at(link);
        connections.abandon(site, |adapter| adapter == token);
        self.adapters.close_workshop(token, link);
    }

    fn remove_adapter(&mut self, token: u64, link: Access<'_>) {
        self.empty_adapter(token, link);
        self.adapters.remove(token, link);
    }

    /// After a change of credentials, moves to an event channel that this thread can use. Open
    /// channels carry on. If there is none to be had, as after `chroot`, they end.
    fn follow_credentials(&mut self, link: Access<'_>) {
        if !self.adapters.events().is_some_and(|events| events.refuses_this_thread()) {
            return;
        }
        tracing::info!("credentials have changed: reopening the connection manager");
        let (connections, site) = &mut self.at(link);
        match site.adapters.reopen_events() {
            Ok(events) => connections.migrate(site, &events),
            Err(reason) => {
                connections.abandon(site, |_| true);
                self.adapters.close_all(link);
                self.complain(Some(reason));
            }
        }
        self.scan(true);
    }

    fn read_connection_events(&mut self, link: Access<'_>) {
        for _ in 0..EVENTS_PER_RUN {
            let Some((token, event)) = self.adapters.events().and_then(|it| it.next()) else {
                return;
            };
            let channel = ChannelId(token);
            match event {
                CmEvent::Requested(id, offer) => {
                    if let Some(attachment) = self.adapters.attachment_of(token) {
                        let channel = ChannelId(self.adapters.new_token());
                        self.connections.offer(channel, attachment, id, offer, link);
                    }
                }
                CmEvent::DeviceRemoved if self.adapters.device(token).is_some() => {
                    self.remove_adapter(token, link);
                }
                // A bond moved the address to another device, or the listener's device is going.
                CmEvent::Failed | CmEvent::DeviceRemoved if !self.connections.contains(channel) => {
                    if self.adapters.drop_listener(token) {
                        self.scan_soon();
                    }
                }
                event => {
                    let (connections, site) = &mut self.at(link);
                    connections.handle(site, channel, event);
                }
            }
        }
    }

    fn read_device_events(&mut self, token: u64, flags: EventFlags, link: Access<'_>) {
        while let Some(event) = self.adapters.device(token).and_then(|it| it.next_event()) {
            match event {
                DeviceEvent::PortChanged => self.adapters.read_port_states(),
                DeviceEvent::AddressesChanged => self.scan_soon(),
                DeviceEvent::QueuePairFailed(number) => {
                    link.with_data_path(token, |it, pool, _| it.fail_number(pool, number));
                }
                DeviceEvent::Failed => self.empty_adapter(token, link),
                DeviceEvent::Other => {}
            }
        }
        // A driver that can disown its users does so without waiting for them.
        if flags.intersects(EventFlags::ERR | EventFlags::HUP) {
            self.remove_adapter(token, link);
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

impl Manager for VerbsManager {
    fn run(&mut self, now: Instant, owner: Owner<'_>) -> Option<Instant> {
        let link = Access(owner);
        self.follow_credentials(link);
        for order in link.with(|link, _| link.take_orders()).unwrap_or_default() {
            self.obey(order, now, link);
        }
        self.connections.destroy_retired();
        for (token, flags) in self.poller.ready(&mut Readiness::new()) {
            match token {
                CONNECTION_EVENTS => self.read_connection_events(link),
                KERNEL_ANNOUNCEMENTS => self.read_announcements(),
                _ => self.read_device_events(token, flags, link),
            }
        }
        if let Some((_, delay)) = self.next_scan.take_if(|(due, _)| *due <= now) {
            self.next_scan = (delay < LAST_SCAN_DELAY).then(|| (now + delay, 2 * delay));
            self.scan(self.next_scan.is_none());
        }
        if !self.adapters.active().eq(self.published.iter().copied()) {
            self.publish(link);
        }
        let (connections, site) = &mut self.at(link);
        let deadlines = [
            connections.service(site, now),
            self.adapters.free_idle_pools(now, link),
            self.next_scan.map(|(due, _)| due),
        ];
        deadlines.into_iter().flatten().min()
    }
}
