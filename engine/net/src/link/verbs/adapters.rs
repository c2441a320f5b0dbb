//! The devices in use, and a listener for each rail that has one.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use keelgram_sys::throttled;
use rustix::event::epoll::EventFlags;

use super::access::Access;
use super::budget::{FEWEST_BUFFERS, locked_memory};
use super::credit::LARGE_BYTES;
use super::raw::{Device, EventChannel, Id, Port, SharedContext};
use super::survey;
use super::workshop::Workshop;
use crate::link::poller::Poller;

/// The link numbers the channels that it opens from 1, and the manager all else from here.
const FIRST_TOKEN: u64 = 1 << 62;
/// How long a device with no channels keeps its locked memory.
const POOL_LINGER: Duration = Duration::from_secs(10);

struct Adapter {
    token: u64,
    /// Made for the first channel, so that a process that only listens locks no memory.
    workshop: Option<Workshop>,
    device: Arc<Device>,
    context: SharedContext,
    idle_since: Option<Instant>,
}

/// A rail, and the port of an adapter that has its address now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Attachment {
    pub address: IpAddr,
    pub adapter: u64,
    pub port: u8,
}

struct Listener {
    attachment: Attachment,
    address: SocketAddr,
    is_active: bool,
    token: u64,
    _id: Id,
}

/// Adapters are named by the token of their descriptor and of the id that hears of their removal.
pub struct Adapters {
    listeners: Vec<Listener>,
    open: Vec<Adapter>,
    events: Option<Arc<EventChannel>>,
    /// Each rail's last port, so that it returns where peers remember it.
    ports: BTreeMap<IpAddr, u16>,
    /// The link's, whose descriptor has the manager run.
    poller: Arc<Poller>,
    last_token: u64,
}

impl Adapters {
    pub fn new(poller: Arc<Poller>) -> Self {
        let (listeners, open, events, ports) = Default::default();
        Self { listeners, open, events, ports, poller, last_token: FIRST_TOKEN }
    }

    /// A number that names no other channel or descriptor of the link.
    pub fn new_token(&mut self) -> u64 {
        self.last_token += 1;
        self.last_token
    }

    pub fn events(&self) -> Option<&Arc<EventChannel>> {
        self.events.as_ref()
    }

    /// Listens on each of `rails` where its device is now, and on nothing else. An error is a reason
    /// that verbs cannot be used where there is a device.
    pub fn listen_on(&mut self, rails: &[IpAddr]) -> Result<(), String> {
        self.listeners.retain(|listener| rails.contains(&listener.address.ip()));
        let mut candidates = rails.iter().copied().filter(|rail| !rail.is_loopback()).peekable();
        let mut outcome = Ok(());
        if candidates.peek().is_some() && (self.events.is_some() || survey::has_devices()) {
            let events = self.open_events()?;
            for rail in candidates {
                if let Err(error) = self.listen(rail, &events) {
                    outcome = Err(format!("cannot listen on {rail}: {error}"));
                }
            }
        }
        self.listeners.sort_by_key(|it| rails.iter().position(|rail| *rail == it.address.ip()));
        outcome
    }

    fn open_events(&mut self) -> Result<Arc<EventChannel>, String> {
        if let Some(events) = &self.events {
            return Ok(events.clone());
        }
        let opened = EventChannel::new(survey::usable_library()?).and_then(|events| {
            self.poller.add(&events, super::manager::CONNECTION_EVENTS, EventFlags::IN)?;
            Ok(events)
        });
        let events = opened.map_err(|error| format!("rdma-core finds no device: {error}"))?;
        Ok(self.events.insert(events).clone())
    }

    /// Replaces the event channel by one of this thread's. The listeners go with the old one, and
    /// can be bound again once the last id has left it.
    pub fn reopen_events(&mut self) -> Result<Arc<EventChannel>, String> {
        self.listeners.clear();
        self.events.take().inspect(|old| self.poller.remove(old));
        let events = self.open_events()?;
        let moved = self.open.iter_mut().try_for_each(|it| it.context.migrate(&events));
        moved.map(|()| events).map_err(|error| format!("cannot keep the devices: {error}"))
    }

    /// Closes every device, whose connections must be gone.
    pub fn close_all(&mut self, link: Access<'_>) {
        for mut adapter in self.open.drain(..) {
            adapter.close_workshop(link);
            self.poller.remove(&adapter.device);
        }
    }

    fn listen(&mut self, rail: IpAddr, events: &Arc<EventChannel>) -> io::Result<()> {
        // A bond moves its address between devices, and tells the ids that are bound to it nothing.
        let attachment = self.locate(rail, events)?;
        self.listeners.retain(|it| it.address.ip() != rail || Some(it.attachment) == attachment);
        let is_new = |found: &Attachment| self.listeners.iter().all(|it| it.attachment != *found);
        let Some(attachment) = attachment.filter(is_new) else { return Ok(()) };
        let token = self.new_token();
        let bind = |port| Id::bind(events, SocketAddr::new(rail, port), token);
        let id = bind(self.ports.get(&rail).copied().unwrap_or(0)).or_else(|_| bind(0))?;
        id.listen()?;
        let address = id.source().ok_or(io::ErrorKind::AddrNotAvailable)?;
        self.ports.insert(rail, address.port());
        let is_active = self.port(attachment).is_active;
        self.listeners.push(Listener { attachment, address, is_active, token, _id: id });
        Ok(())
    }

    /// Binding is the way to ask which device, if any, has an address.
    fn locate(
        &mut self,
        address: IpAddr,
        events: &Arc<EventChannel>,
    ) -> io::Result<Option<Attachment>> {
        let token = self.new_token();
        let probe = match Id::bind(events, SocketAddr::new(address, 0), token) {
            Ok(probe) if probe.has_device() => probe,
            Err(error) if matches!(error.raw_os_error(), Some(libc::EACCES | libc::ENOMEM)) => {
                return Err(error);
            }
            _ => return Ok(None),
        };
        let port = probe.device_port();
        if let Some(known) = self.open.iter_mut().find(|it| it.device.owns(&probe)) {
            known.context.follow(probe, known.token)?;
            return Ok(Some(Attachment { address, adapter: known.token, port }));
        }
        let context = SharedContext::new(probe)?;
        let device = Device::open(context.id())?;
        self.poller.add(&device, token, EventFlags::IN)?;
        self.open.push(Adapter { token, workshop: None, device, context, idle_since: None });
        Ok(Some(Attachment { address, adapter: token, port }))
    }

    /// The listeners whose ports are up.
    pub fn active(&self) -> impl Iterator<Item = (SocketAddr, Attachment)> {
        self.listeners.iter().filter(|it| it.is_active).map(|it| (it.address, it.attachment))
    }

    pub fn attachment_of(&self, listener: u64) -> Option<Attachment> {
        self.listeners.iter().find(|it| it.token == listener).map(|it| it.attachment)
    }

    /// Says whether `token` named one.
    pub fn drop_listener(&mut self, token: u64) -> bool {
        self.listeners.extract_if(.., |listener| listener.token == token).count() > 0
    }

    pub fn port(&self, attachment: Attachment) -> Port {
        port_of(&self.open, attachment)
    }

    pub fn read_port_states(&mut self) {
        for listener in &mut self.listeners {
            listener.is_active = port_of(&self.open, listener.attachment).is_active;
        }
    }

    /// Closes everything of a device whose connections are gone, so that its removal can finish.
    pub fn remove(&mut self, token: u64, link: Access<'_>) {
        self.listeners.retain(|listener| listener.attachment.adapter != token);
        for mut adapter in self.open.extract_if(.., |it| it.token == token) {
            tracing::info!("{} was removed", adapter.device.name);
            adapter.close_workshop(link);
            self.poller.remove(&adapter.device);
            adapter.context.release();
        }
    }

    pub fn device(&self, token: u64) -> Option<&Device> {
        self.open.iter().find(|it| it.token == token).map(|it| &*it.device)
    }

    pub fn workshop(&mut self, token: u64) -> Option<&mut Workshop> {
        self.open.iter_mut().find(|it| it.token == token)?.workshop.as_mut()
    }

    /// Like [`Self::workshop`], but makes it if there is none.
    pub fn open_workshop(&mut self, token: u64, link: Access<'_>) -> io::Result<&mut Workshop> {
        let adapter = self.open.iter_mut().find(|it| it.token == token);
        let adapter = adapter.ok_or(io::ErrorKind::NotFound)?;
        adapter.idle_since = None;
        let workshop = match adapter.workshop.take() {
            Some(workshop) => workshop,
            None => {
                Workshop::new(token, &adapter.device, link).inspect(|_| mention_small_limit())?
            }
        };
        Ok(adapter.workshop.insert(workshop))
    }

    /// Destroys a device's queue pairs and queues.
    pub fn close_workshop(&mut self, token: u64, link: Access<'_>) {
        self.open.iter_mut().filter(|it| it.token == token).for_each(|it| it.close_workshop(link));
    }

    /// Divides the large buffers between the devices that are `in_use`.
    pub fn share_buffers(&self, in_use: &[u64], link: Access<'_>) {
        let share = locked_memory().buffers(in_use.len());
        for Adapter { token, .. } in &self.open {
            link.with_data_path(*token, |endpoints, pool, _| {
                pool.set_share(if in_use.contains(token) { share } else { FEWEST_BUFFERS });
                endpoints.retry_soon();
            });
        }
    }

    /// Frees unused pools and free buffers without waiting to see whether they are needed.
    pub fn reclaim_memory(&mut self, link: Access<'_>) {
        self.open.iter_mut().filter(|it| it.is_idle()).for_each(|it| it.close_workshop(link));
        link.with(|link, _| link.data_paths.iter().for_each(|(_, it)| it.large().release_from(0)));
    }

    /// Frees pools that have long been empty, and says when the next one will have been.
    pub fn free_idle_pools(&mut self, now: Instant, link: Access<'_>) -> Option<Instant> {
        let idle = self.open.iter_mut().filter(|it| it.is_idle());
        let deadlines = idle.filter_map(|adapter| {
            let deadline = *adapter.idle_since.get_or_insert(now) + POOL_LINGER;
            if deadline <= now {
                adapter.close_workshop(link);
            }
            (deadline > now).then_some(deadline)
        });
        deadlines.min()
    }
}

impl Adapter {
    /// Whether it has a pool that nothing uses.
    fn is_idle(&self) -> bool {
        self.workshop.as_ref().is_some_and(Workshop::is_empty)
    }

    fn close_workshop(&mut self, link: Access<'_>) {
        self.workshop.take().into_iter().for_each(|workshop| workshop.close(link));
    }
}

fn port_of(open: &[Adapter], attachment: Attachment) -> Port {
    let adapter = open.iter().find(|it| it.token == attachment.adapter);
    adapter.map(|it| it.device.port(attachment.port)).unwrap_or_default()
}

fn mention_small_limit() {
    let memory = locked_memory();
    if let Some(limit) = memory.limit.filter(|limit| *limit < memory.wanted) {
        let size = memory.buffers(1) * LARGE_BYTES / 1024;
        let message =
            format!("the locked-memory limit (ulimit -l) shrinks the verbs buffers to {size} KiB");
        match limit < memory.wanted / 4 {
            true => throttled!(warn, "{message}"),
            false => throttled!(info, "{message}"),
        }
    }
}
