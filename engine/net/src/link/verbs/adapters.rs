//! The devices in use, and a listener for each rail that has one.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use keelgram_sys::throttled;
use rustix::event::epoll::EventFlags;

use super::budget::{FEWEST_BUFFERS, locked_memory};
use super::credit::LARGE_BYTES;
use super::endpoints::Endpoints;
use super::pool::Pool;
use super::raw::{Device, EventChannel, Id, Port, SharedContext};
use super::survey;
use crate::link::poller::{Agenda, Poller};

/// How long a device with no channels keeps its locked memory.
const POOL_LINGER: Duration = Duration::from_secs(10);

struct Adapter {
    token: u64,
    endpoints: Endpoints,
    /// Made for the first channel, so that a process that only listens locks no memory.
    pool: Option<Pool>,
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
    /// Watches every pool.
    data: Poller,
}

impl Adapters {
    pub fn new() -> io::Result<Self> {
        let (listeners, open, events, ports) = Default::default();
        Ok(Self { listeners, open, events, ports, data: Poller::new()? })
    }

    pub fn data_fd(&self) -> BorrowedFd<'_> {
        self.data.as_fd()
    }

    pub fn events(&self) -> Option<&Arc<EventChannel>> {
        self.events.as_ref()
    }

    /// Listens on each of `rails` where its device is now, and on nothing else. An error is a reason
    /// that verbs cannot be used where there is a device.
    pub fn listen_on(&mut self, rails: &[IpAddr], agenda: &mut Agenda) -> Result<(), String> {
        self.listeners.retain(|listener| rails.contains(&listener.address.ip()));
        let mut candidates = rails.iter().copied().filter(|rail| !rail.is_loopback()).peekable();
        let mut outcome = Ok(());
        if candidates.peek().is_some() && (self.events.is_some() || survey::has_devices()) {
            let events = self.open_events(agenda)?;
            for rail in candidates {
                if let Err(error) = self.listen(rail, &events, agenda) {
                    outcome = Err(format!("cannot listen on {rail}: {error}"));
                }
            }
        }
        self.listeners.sort_by_key(|it| rails.iter().position(|rail| *rail == it.address.ip()));
        outcome
    }

    fn open_events(&mut self, agenda: &Agenda) -> Result<Arc<EventChannel>, String> {
        if let Some(events) = &self.events {
            return Ok(events.clone());
        }
        let opened = EventChannel::new(survey::usable_library()?).and_then(|events| {
            agenda.poller.add(&events, super::CONNECTION_EVENTS, EventFlags::IN)?;
            Ok(events)
        });
        let events = opened.map_err(|error| format!("rdma-core finds no device: {error}"))?;
        Ok(self.events.insert(events).clone())
    }

    /// Replaces the event channel by one of this thread's. The listeners go with the old one, and
    /// can be bound again once the last id has left it.
    pub fn reopen_events(&mut self, agenda: &Agenda) -> Result<Arc<EventChannel>, String> {
        self.listeners.clear();
        self.events.take().inspect(|old| agenda.poller.remove(old));
        let events = self.open_events(agenda)?;
        let moved = self.open.iter_mut().try_for_each(|it| it.context.migrate(&events));
        moved.map(|()| events).map_err(|error| format!("cannot keep the devices: {error}"))
    }

    /// Closes every device, whose connections must be gone.
    pub fn close_all(&mut self, agenda: &Agenda) {
        for mut adapter in self.open.drain(..) {
            adapter.drop_pool(&self.data);
            agenda.poller.remove(&adapter.device);
        }
    }

    fn listen(
        &mut self,
        rail: IpAddr,
        events: &Arc<EventChannel>,
        agenda: &mut Agenda,
    ) -> io::Result<()> {
        // A bond moves its address between devices, and tells the ids that are bound to it nothing.
        let attachment = self.locate(rail, events, agenda)?;
        self.listeners.retain(|it| it.address.ip() != rail || Some(it.attachment) == attachment);
        let is_new = |found: &Attachment| self.listeners.iter().all(|it| it.attachment != *found);
        let Some(attachment) = attachment.filter(is_new) else { return Ok(()) };
        let token = agenda.new_token();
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
        agenda: &mut Agenda,
    ) -> io::Result<Option<Attachment>> {
        let token = agenda.new_token();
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
        agenda.poller.add(&device, token, EventFlags::IN)?;
        let endpoints = Endpoints::default();
        self.open.push(Adapter { token, endpoints, pool: None, device, context, idle_since: None });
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
    pub fn remove(&mut self, token: u64, agenda: &Agenda) {
        self.listeners.retain(|listener| listener.attachment.adapter != token);
        for mut adapter in self.open.extract_if(.., |it| it.token == token) {
            tracing::info!("{} was removed", adapter.device.name);
            adapter.drop_pool(&self.data);
            agenda.poller.remove(&adapter.device);
            adapter.context.release();
        }
    }

    pub fn device(&self, token: u64) -> Option<&Device> {
        self.open.iter().find(|it| it.token == token).map(|it| &*it.device)
    }

    pub fn data_path(&mut self, token: u64) -> Option<(&mut Endpoints, &mut Pool)> {
        self.open.iter_mut().find(|it| it.token == token)?.data_path()
    }

    pub fn data_paths(&mut self) -> impl Iterator<Item = (&mut Endpoints, &mut Pool)> {
        self.open.iter_mut().filter_map(Adapter::data_path)
    }

    /// Like [`Self::data_path`], but makes the pool if there is none.
    pub fn make_data_path(&mut self, token: u64) -> io::Result<(&mut Endpoints, &mut Pool)> {
        let adapter = self.open.iter_mut().find(|it| it.token == token);
        let adapter = adapter.ok_or(io::ErrorKind::NotFound)?;
        adapter.idle_since = None;
        let pool = match adapter.pool.take() {
            Some(pool) => pool,
            None => {
                let pool = Pool::new(&adapter.device)?;
                self.data.add(&pool, token, EventFlags::IN)?;
                mention_small_limit();
                pool
            }
        };
        Ok((&mut adapter.endpoints, adapter.pool.insert(pool)))
    }

    /// Destroys a device's queue pairs and queues.
    pub fn drop_pool(&mut self, token: u64) {
        self.open.iter_mut().filter(|it| it.token == token).for_each(|it| it.drop_pool(&self.data));
    }

    /// Divides the large buffers between the devices that are `in_use`.
    pub fn share_buffers(&mut self, in_use: &[u64]) {
        let share = locked_memory().buffers(in_use.len());
        for adapter in &mut self.open {
            let share = if in_use.contains(&adapter.token) { share } else { FEWEST_BUFFERS };
            if let Some((endpoints, pool)) = adapter.data_path() {
                pool.set_share(share);
                endpoints.retry_soon();
            }
        }
    }

    /// Frees unused pools and free buffers without waiting to see whether they are needed.
    pub fn reclaim_memory(&mut self) {
        for adapter in &mut self.open {
            if adapter.is_idle() {
                adapter.drop_pool(&self.data);
            }
            adapter.pool.iter_mut().for_each(Pool::release_free_buffers);
        }
    }

    /// Frees pools that have long been empty, and says when the next one will have been.
    pub fn free_idle_pools(&mut self, now: Instant) -> Option<Instant> {
        let idle = self.open.iter_mut().filter(|it| it.is_idle());
        let deadlines = idle.filter_map(|adapter| {
            let deadline = *adapter.idle_since.get_or_insert(now) + POOL_LINGER;
            if deadline <= now {
                adapter.drop_pool(&self.data);
            }
            (deadline > now).then_some(deadline)
        });
        deadlines.min()
    }
}

impl Adapter {
    fn data_path(&mut self) -> Option<(&mut Endpoints, &mut Pool)> {
        Some((&mut self.endpoints, self.pool.as_mut()?))
    }

    /// Whether it has a pool that nothing uses.
    fn is_idle(&self) -> bool {
        self.pool.is_some() && self.endpoints.is_empty()
    }

    fn drop_pool(&mut self, data: &Poller) {
        self.endpoints = Endpoints::default();
        if let Some(pool) = self.pool.take() {
            data.remove(&pool);
        }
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
