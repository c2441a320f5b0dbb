//! Where a socket's datagrams go. The kernel decides; its answers are kept for one clock tick, or
//! until either socket changes.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use keelgram_ops::settings;
use keelgram_ops::settings::LinkChoice;
use keelgram_proto::{Fallback, Kind};
use keelgram_shm::{Flags, Inbox};
use keelgram_sys::clock::Tick;
use keelgram_sys::route::{Query, RouteKind, TABLE_LIFE, UdpSelectors};
use keelgram_sys::{diag, sockaddr, throttled};

use crate::Runtime;
use crate::door::DoorName;
use crate::door::client::DoorAddress;
use crate::door::ring::OutboundRing;
use crate::door::sign::Sign;

/// How long an unused route still vouches for a host that the routing table has lost.
const REMOTE_MEMORY: Duration = Duration::from_secs(30);
const FIRST_SWEEP: usize = 32;

/// What a send asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Target {
    pub destination: SocketAddr,
    /// `None` leaves the choice to the routing table.
    pub source: Option<IpAddr>,
    pub source_port: u16,
    pub device: u32,
    /// The bits of the TOS byte that a routing rule may select by.
    pub dscp: u8,
}

/// What a route depends on in the socket that sends.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    pub runtime: &'static Runtime,
    pub kind: Kind,
    pub owner: u32,
    /// The destination's last datagram to it came by kernel UDP.
    pub was_asked_by_kernel: bool,
}

#[derive(Clone)]
pub(crate) enum Path {
    Inbox {
        inbox: Arc<Inbox>,
        epoch: u32,
    },
    Door(DoorAddress),
    Net,
    /// A fallback, and its reason.
    Kernel(Fallback),
    /// Not routed at all: a broadcast, or an error for the kernel to report.
    Unrouted,
}

#[derive(Clone)]
pub(crate) struct Route {
    pub target: Target,
    pub source: SocketAddr,
    pub interface: u32,
    pub path: Path,
    /// Tried before the door.
    pub ring: Option<Arc<OutboundRing>>,
    /// The last datagram went through the kernel.
    pub used_kernel: bool,
    query: Query,
    kind: RouteKind,
    /// Asked only for a socket that forbids fragments.
    mtu: Option<u32>,
    routed_at: Tick,
    pub checked_at: Tick,
    pub bindings: u32,
}

impl Route {
    #[inline(always)]
    pub fn is_fresh(&self, now: Tick, bindings: u32) -> bool {
        self.checked_at == now
            && self.bindings == bindings
            && !matches!(&self.path, Path::Inbox { inbox, epoch } if inbox.epoch() != *epoch)
            && self.ring.as_ref().is_none_or(|ring| ring.is_open())
    }

    /// Asks the kernel, using what is still good of `old`.
    pub fn find(origin: Origin, target: Target, old: Option<&Self>, now: Tick) -> Self {
        let mut route = match old {
            Some(old) if now.since(old.routed_at) < TABLE_LIFE => old.clone(),
            _ => Self::from_routing_table(origin, target, old, now),
        };
        route.used_kernel = old.is_some_and(|old| old.used_kernel);
        route.bindings = origin.runtime.bindings();
        route.path = match route.kind {
            RouteKind::Other => Path::Unrouted,
            RouteKind::Local if settings::get().allows(LinkChoice::Shm) => {
                route.local_path(origin, old.map(|old| &old.path), now)
            }
            _ if origin.was_asked_by_kernel => Path::Kernel(Fallback::NoEngine),
            RouteKind::Local | RouteKind::Unicast => Path::Net,
        };
        route.ring = match route.path {
            Path::Door(door) => {
                origin.runtime.door_clients().ring(door.name, (route.source, target.destination))
            }
            _ => None,
        };
        // Nothing would tell us when these change.
        let is_fleeting = match &route.path {
            Path::Inbox { inbox, .. } => inbox.is_in_doubt(now),
            Path::Door(_) => route.ring.is_none(),
            Path::Kernel(Fallback::NoSocket) | Path::Unrouted => true,
            Path::Net | Path::Kernel(_) => false,
        };
        route.checked_at = if is_fleeting { Tick::default() } else { now };
        route
    }

    /// The largest payload that leaves in one packet.
    pub fn max_unfragmented_bytes(&mut self) -> usize {
        let mtu = *self.mtu.get_or_insert_with(|| self.query.mtu().unwrap_or(u32::MAX));
        (mtu as usize).saturating_sub(if self.source.is_ipv4() { 28 } else { 48 })
    }

    /// The door turned out to lead nowhere.
    pub fn fall_back(&mut self, reason: Fallback, now: Tick) {
        (self.path, self.ring, self.checked_at) = (Path::Kernel(reason), None, now);
    }

    fn from_routing_table(origin: Origin, target: Target, old: Option<&Self>, now: Tick) -> Self {
        let (kind, Target { destination, source, source_port, device, dscp }) =
            (origin.kind, target);
        let (destination_port, user) = (destination.port(), origin.owner);
        let udp = (kind == Kind::Udp).then_some(UdpSelectors {
            source_port,
            destination_port,
            tos: dscp,
            user,
        });
        let query = Query { source, destination: destination.ip(), device, udp };
        let found = query.route();
        let remote = old.filter(|old| old.kind == RouteKind::Unicast);
        let source = found.as_ref().map(|route| route.source).ok();
        let source = source.or(remote.map(|old| old.source.ip())).or(target.source);
        let route_kind = match &found {
            Ok(route) => route.kind,
            Err(error) if kind == Kind::Udp && error.kind() == ErrorKind::PermissionDenied => {
                RouteKind::Other
            }
            // A session may have another rail, and RDS waits for the route to return.
            Err(_) if remote.is_some() || kind == Kind::Rds => RouteKind::Unicast,
            Err(_) => RouteKind::Other,
        };
        let interface = found.map_or(0, |route| route.interface);
        let source = source.unwrap_or(destination.ip());
        Self {
            target,
            source: sockaddr::scoped(source, target.source_port, interface),
            interface,
            path: Path::Unrouted,
            ring: None,
            used_kernel: false,
            query,
            kind: route_kind,
            mtu: None,
            routed_at: if route_kind == RouteKind::Other { Tick::default() } else { now },
            checked_at: now,
            bindings: 0,
        }
    }

    fn local_path(&self, origin: Origin, old: Option<&Path>, now: Tick) -> Path {
        let (kind, destination) = (origin.kind, self.target.destination);
        // Read first, so that a change during the lookup is noticed by the next send.
        let known = match old {
            Some(Path::Inbox { inbox, .. }) => Some((inbox, inbox.epoch())),
            _ => None,
        };
        let door = match kind {
            Kind::Rds => DoorAddress { name: DoorName::Rds(destination), owner: None },
            Kind::Udp => match diag::udp_receiver(self.source, destination, self.interface) {
                // A socket that is connected to this very address was not translated on its way here.
                Ok(Some(found)) if origin.was_asked_by_kernel && !found.is_connected => {
                    return Path::Kernel(Fallback::NoEngine);
                }
                Ok(Some(found)) => {
                    DoorAddress { name: DoorName::Udp(found.cookie), owner: Some(found.user) }
                }
                Ok(None) => return Path::Kernel(Fallback::NoSocket),
                Err(diag::NO_MODULE) => return Path::Kernel(Fallback::Unsupported),
                Err(_) => return Path::Kernel(Fallback::Resources),
            },
        };
        // A process that has closed its own copy of the socket still has the inbox in this route.
        let kept = || {
            let (inbox, epoch) = known.filter(|(inbox, _)| inbox.is_intact())?;
            let is_same = door.name == DoorName::Udp(inbox.identity().0);
            is_same.then(|| (Arc::clone(inbox), epoch))
        };
        if let Some(own) =
            origin.runtime.registry().by_door(door.name).filter(|own| own.door().is_open())
        {
            // What another process has left at the door was sent first.
            own.door_server().answer();
        }
        let Some((inbox, epoch)) =
            origin.runtime.mapped_inboxes().find(origin.runtime, door.name, now).or_else(kept)
        else {
            return Path::Door(door);
        };
        if kind == Kind::Udp && inbox.has(Flags::KERNEL_ONLY) && !inbox.state().has_unseen_reader()
        {
            return Path::Kernel(Fallback::Unsupported);
        }
        if kind == Kind::Udp && (inbox.state().has_unseen_reader() || inbox.is_reader_unseen(now)) {
            return Path::Kernel(report_unseen_reader(destination));
        }
        let known = known.filter(|(known, _)| Arc::ptr_eq(known, &inbox));
        Path::Inbox { epoch: known.map_or(epoch, |(_, epoch)| epoch), inbox }
    }
}

/// The true reason why the door of `destination` has refused a datagram.
pub(crate) fn explain_refusal(
    door: DoorName,
    destination: SocketAddr,
    reason: Fallback,
) -> Fallback {
    let is_shut = reason == Fallback::NoEngine && matches!(door, DoorName::Udp(_));
    if is_shut && Sign::Unseen.is_at(door) { report_unseen_reader(destination) } else { reason }
}

fn report_unseen_reader(destination: SocketAddr) -> Fallback {
    throttled!(warn, "no hook has seen {destination} being read; sending by kernel UDP");
    Fallback::ReaderUnseen
}

#[derive(Default)]
pub(crate) struct Routes {
    latest: Option<Route>,
    others: BTreeMap<Target, Route>,
    sweep_at: usize,
    swept_at: Tick,
}

impl Routes {
    #[inline(always)]
    pub fn get(&mut self, target: &Target) -> Option<&mut Route> {
        if self.latest.as_ref().is_none_or(|route| route.target != *target) {
            let route = self.others.remove(target)?;
            return Some(self.put(route));
        }
        self.latest.as_mut()
    }

    /// Has the next send to `destination` choose its path anew.
    pub fn expire(&mut self, destination: SocketAddr) {
        let first = Target { destination, source: None, source_port: 0, device: 0, dscp: 0 };
        let is_for_it = |route: &&mut Route| route.target.destination == destination;
        let others = self.others.range_mut(first..).map(|(_, route)| route).take_while(is_for_it);
        for route in self.latest.iter_mut().filter(is_for_it).chain(others) {
            route.checked_at = Tick::default();
        }
    }

    pub fn put(&mut self, route: Route) -> &mut Route {
        if let Some(previous) = self.latest.take().filter(|it| it.target != route.target) {
            self.others.insert(previous.target, previous);
        }
        let now = Tick::now();
        if self.others.len() > self.sweep_at || now.since(self.swept_at) >= TABLE_LIFE {
            self.others.retain(|_, it| it.is_lasting(now));
            (self.sweep_at, self.swept_at) = (FIRST_SWEEP.max(self.others.len() * 2), now);
        }
        self.latest.insert(route)
    }
}

impl Route {
    fn is_lasting(&self, now: Tick) -> bool {
        let age = now.since(self.routed_at);
        match &self.path {
            Path::Inbox { inbox, epoch } => age < TABLE_LIFE && inbox.epoch() == *epoch,
            Path::Door(_) => age < TABLE_LIFE && self.ring.is_some(),
            Path::Unrouted => false,
            Path::Kernel(_) => age < TABLE_LIFE,
            Path::Net => age < REMOTE_MEMORY,
        }
    }
}
