//! The devices in use, and a listener for each rail that has one.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;

use super::pool::Pool;
use super::raw::{Device, EventChannel, Id, SLOT_BYTES, SharedContext};
use super::survey::{self, FEWEST_SLOTS, USUAL_SLOTS};
use crate::link::poller::{Agenda, Poller};
use crate::log::Throttle;

/// How long a device with no channels keeps its locked memory.
const POOL_LINGER: Duration = Duration::from_secs(10);

pub struct Adapter {
    token: u64,
    /// Made for the first channel, so that a process that only listens locks no memory.
    pub pool: Option<Pool>,
    pub device: Arc<Device>,
    context: SharedContext,
    idle_since: Option<Instant>,
}

pub struct Listener {
    pub address: SocketAddr,
    pub adapter: u64,
    pub is_active: bool,
    pub token: u64,
    id: Id,
}

/// Adapters are named by the token of their descriptor and of the id that hears of their removal.
#[derive(Default)]
pub struct Adapters {
    pub listeners: Vec<Listener>,
    open: Vec<Adapter>,
    pub events: Option<Arc<EventChannel>>,
    /// Each rail's last port, so that it returns where peers remember it.
    ports: BTreeMap<IpAddr, u16>,
}

impl Adapters {
    /// Listens on each of `rails` that has a device, and on nothing else. An error is a reason that
    /// verbs cannot be used where there is a device.
    pub fn listen_on(&mut self, rails: &[IpAddr], agenda: &mut Agenda) -> Result<(), String> {
        self.listeners.retain(|listener| rails.contains(&listener.address.ip()));
        let is_new = |rail: &IpAddr| self.listeners.iter().all(|it| it.address.ip() != *rail);
        let new: Vec<_> =
            rails.iter().copied().filter(|it| !it.is_loopback() && is_new(it)).collect();
        let mut outcome = Ok(());
        if !new.is_empty() && (self.events.is_some() || survey::has_devices()) {
            let events = self.event_channel(agenda)?;
            for rail in new {
                if let Err(error) = self.listen(rail, &events, agenda) {
                    outcome = Err(format!("cannot listen on {rail}: {error}"));
                }
            }
        }
        self.listeners.sort_by_key(|it| rails.iter().position(|rail| *rail == it.address.ip()));
        outcome
    }

    fn event_channel(&mut self, agenda: &mut Agenda) -> Result<Arc<EventChannel>, String> {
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

    fn listen(
        &mut self,
        rail: IpAddr,
        events: &Arc<EventChannel>,
        agenda: &mut Agenda,
    ) -> io::Result<()> {
        let Some(adapter) = self.adapter_for(rail, events, agenda)? else { return Ok(()) };
        let token = agenda.new_token();
        let bind = |port| Id::bind(events, SocketAddr::new(rail, port), token);
        let id = bind(self.ports.get(&rail).copied().unwrap_or(0)).or_else(|_| bind(0))?;
        id.listen()?;
        let address = id.source().ok_or(io::ErrorKind::AddrNotAvailable)?;
        self.ports.insert(rail, address.port());
        let is_active = is_port_active(&self.open, adapter, &id);
        self.listeners.push(Listener { address, adapter, is_active, token, id });
        Ok(())
    }

    /// Binding is the way to ask which device, if any, has an address.
    fn adapter_for(
        &mut self,
        rail: IpAddr,
        events: &Arc<EventChannel>,
        agenda: &mut Agenda,
    ) -> io::Result<Option<u64>> {
        let token = agenda.new_token();
        let probe = Id::bind(events, SocketAddr::new(rail, 0), token);
        let Some(probe) = probe.ok().filter(Id::has_device) else { return Ok(None) };
        if let Some(known) = self.open.iter().find(|it| it.device.owns(&probe)) {
            return Ok(Some(known.token));
        }
        let context = SharedContext::new(probe)?;
        let device = Device::open(context.id())?;
        agenda.poller.add(&device, token, EventFlags::IN)?;
        self.open.push(Adapter { token, pool: None, device, context, idle_since: None });
        Ok(Some(token))
    }

    pub fn active(&self) -> impl Iterator<Item = &Listener> {
        self.listeners.iter().filter(|listener| listener.is_active)
    }

    pub fn read_port_states(&mut self) {
        for listener in &mut self.listeners {
            listener.is_active = is_port_active(&self.open, listener.adapter, &listener.id);
        }
    }

    /// Closes everything of a device whose connections are gone, so that its removal can finish.
    pub fn remove(&mut self, token: u64, agenda: &Agenda, data: &Poller) {
        self.listeners.retain(|listener| listener.adapter != token);
        for mut adapter in self.open.extract_if(.., |it| it.token == token) {
            tracing::info!("{} was removed", adapter.device.name);
            adapter.drop_pool(data);
            agenda.poller.remove(&adapter.device);
            adapter.context.release();
        }
    }

    pub fn get(&mut self, token: u64) -> Option<&mut Adapter> {
        self.open.iter_mut().find(|it| it.token == token)
    }

    pub fn pool(&mut self, adapter: u64) -> Option<&mut Pool> {
        self.get(adapter)?.pool.as_mut()
    }

    pub fn pools(&mut self) -> impl Iterator<Item = &mut Pool> {
        self.open.iter_mut().filter_map(|adapter| adapter.pool.as_mut())
    }

    pub fn make_pool(&mut self, token: u64, data: &Poller) -> io::Result<&mut Pool> {
        let devices = self.open.len();
        let adapter = self.get(token).ok_or(io::ErrorKind::NotFound)?;
        adapter.idle_since = None;
        let pool = match adapter.pool.take() {
            Some(pool) => pool,
            None => {
                let pool = largest_pool(&adapter.device, devices)?;
                data.add(&pool, token, EventFlags::IN)?;
                pool
            }
        };
        Ok(adapter.pool.insert(pool))
    }

    /// Frees pools that have long been empty, and says when the next one will have been.
    pub fn free_idle_pools(&mut self, now: Instant, data: &Poller) -> Option<Instant> {
        let idle = self.open.iter_mut().filter(|it| it.pool.as_ref().is_some_and(Pool::is_empty));
        let deadlines = idle.filter_map(|adapter| {
            let deadline = *adapter.idle_since.get_or_insert(now) + POOL_LINGER;
            if deadline <= now {
                adapter.drop_pool(data);
            }
            (deadline > now).then_some(deadline)
        });
        deadlines.min()
    }
}

impl Adapter {
    pub fn drop_pool(&mut self, data: &Poller) {
        if let Some(pool) = self.pool.take() {
            data.remove(&pool);
        }
    }
}

fn is_port_active(open: &[Adapter], token: u64, id: &Id) -> bool {
    open.iter().any(|it| it.token == token && it.device.is_port_active(id.device_port()))
}

/// The program may have locked memory of its own, so a refusal halves the pool.
fn largest_pool(device: &Arc<Device>, devices: usize) -> io::Result<Pool> {
    static THROTTLE: Throttle = Throttle::new();
    let mut slots = survey::slots_within(survey::locked_memory().limit, devices);
    let pool = loop {
        match Pool::new(device, slots) {
            Err(_) if slots > FEWEST_SLOTS => slots = (slots / 2).max(FEWEST_SLOTS),
            result => break result?,
        }
    };
    if slots < USUAL_SLOTS && THROTTLE.allow() {
        let [size, full] = [slots, USUAL_SLOTS].map(|slots| 2 * slots * SLOT_BYTES / 1024);
        let message = format!(
            "the locked-memory limit (ulimit -l) shrinks {}'s buffers from {full} to {size} KiB",
            device.name
        );
        // The usual limit over two to four devices is no cause for alarm.
        match slots < USUAL_SLOTS / 4 {
            true => tracing::warn!("{message}"),
            false => tracing::info!("{message}"),
        }
    }
    Ok(pool)
}
