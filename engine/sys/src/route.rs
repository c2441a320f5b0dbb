//! Where the kernel would send a packet.

use std::io;
use std::mem::offset_of;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use linux_raw_sys::netlink::rtattr_type_t::{RTA_DPORT, RTA_IP_PROTO, RTA_SPORT, RTA_UID};
use linux_raw_sys::netlink::{RTAX_MTU, RTM_F_FIB_MATCH, ifinfomsg, rtmsg};
use smallvec::SmallVec;
use zerocopy::{FromBytes, IntoBytes};

use super::clock::Tick;
use super::netlink::{Netlink, attributes};
use super::sockaddr;

pub const LOOPBACK_INTERFACE: u32 = 1;
const RTMSG_BYTES: usize = size_of::<rtmsg>();
const IFINFOMSG_BYTES: usize = size_of::<ifinfomsg>();
const LOOPBACK_BROADCAST: Ipv4Addr = Ipv4Addr::new(127, 255, 255, 255);
/// Addresses and routing tables change far less often than sockets do.
pub const TABLE_LIFE: Duration = Duration::from_millis(500);

pub static ROUTES: Netlink = Netlink::new(None);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteKind {
    Local,
    Unicast,
    /// Broadcast, multicast and the like.
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub kind: RouteKind,
    /// The given source, or the one the kernel would choose.
    pub source: IpAddr,
    /// The way out or, for a local destination, the interface that has the address.
    pub interface: u32,
    /// The route's own limit, or what the path has been found to carry.
    mtu: Option<u32>,
}

/// All that the routing table and its rules may look at.
#[derive(Clone, Copy, Debug)]
pub struct Query {
    pub source: Option<IpAddr>,
    pub destination: IpAddr,
    /// The interface that the sender insists on, or 0.
    pub device: u32,
    pub udp: Option<UdpSelectors>,
}

/// What a policy rule may select a UDP datagram by, beyond its addresses.
#[derive(Clone, Copy, Debug)]
pub struct UdpSelectors {
    pub source_port: u16,
    pub destination_port: u16,
    pub tos: u8,
    /// Who created the socket.
    pub user: u32,
}

/// The route between two addresses, whatever is sent.
pub fn lookup(source: Option<IpAddr>, destination: IpAddr, device: u32) -> io::Result<Route> {
    Query { source, destination, device, udp: None }.route()
}

impl Query {
    pub fn route(&self) -> io::Result<Route> {
        let Self { source, destination, device, udp } = *self;
        let is_loopback = destination.is_loopback() && destination != LOOPBACK_BROADCAST;
        if is_loopback
            && source.is_none_or(|ip| ip.is_loopback())
            && device == 0
            && (udp.is_none() || is_local_table_first(destination))
        {
            let usual =
                if destination.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { destination };
            let (source, interface) = (source.unwrap_or(usual), LOOPBACK_INTERFACE);
            return Ok(Route { kind: RouteKind::Local, source, interface, mtu: None });
        }
        let mut route = ask(self, 0)?;
        if route.kind == RouteKind::Local {
            route.interface = ask(self, RTM_F_FIB_MATCH)?.interface;
        }
        Ok(route)
    }

    /// The largest packet that leaves in one piece.
    pub fn mtu(&self) -> Option<u32> {
        let route = ask(self, 0).ok()?;
        let way_out =
            if route.kind == RouteKind::Local { LOOPBACK_INTERFACE } else { route.interface };
        route.mtu.into_iter().chain(interface(way_out).map(|it| it.mtu)).min()
    }
}

/// Whether no policy rule can come between a sender and the loopback addresses of this family.
fn is_local_table_first(address: IpAddr) -> bool {
    /// From `linux/fib_rules.h`, whose header is laid out as a route's is.
    const FRA_PRIORITY: u16 = 6;
    /// By family: the tick until which the answer holds, with the answer as its lowest bit.
    static ANSWERS: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];
    let (kept, now) = (&ANSWERS[usize::from(address.is_ipv6())], Tick::now());
    if now.0 >= kept.load(Relaxed) {
        let (mut request, mut first) = ([0; RTMSG_BYTES], None);
        request[offset_of!(rtmsg, rtm_family)] = sockaddr::native(address).0;
        let _ = ROUTES.list(libc::RTM_GETRULE, &request, |rule| {
            let mut details = attributes(rule.get(RTMSG_BYTES..).unwrap_or_default());
            // Priority 0, which is the kernel's own rule's, is left out.
            first.get_or_insert(
                rule.get(offset_of!(rtmsg, rtm_table)) == Some(&libc::RT_TABLE_LOCAL)
                    && details.all(|(kind, _)| kind != FRA_PRIORITY),
            );
        });
        kept.store(now.after(TABLE_LIFE).0 & !1 | u64::from(first.unwrap_or(true)), Relaxed);
    }
    kept.load(Relaxed) & 1 != 0
}

/// The interface that has `address`, if this host does.
pub fn local_interface(address: IpAddr, scope: u32) -> Option<u32> {
    // With a source, policy routing cannot mistake the question for traffic from another host.
    let route = lookup(Some(address), address, scope).ok()?;
    (route.kind == RouteKind::Local).then_some(route.interface)
}

pub struct Interface {
    pub is_up: bool,
    pub mtu: u32,
}

pub fn interface(index: u32) -> Option<Interface> {
    let mut request = [0; IFINFOMSG_BYTES];
    index.write_to_prefix(&mut request[offset_of!(ifinfomsg, ifi_index)..]).ok()?;
    let found = ROUTES.ask(libc::RTM_GETLINK, &request, |answer| {
        let (flags, _) =
            u32::read_from_prefix(answer.get(offset_of!(ifinfomsg, ifi_flags)..)?).ok()?;
        let (_, mtu) =
            attributes(answer.get(IFINFOMSG_BYTES..)?).find(|&(kind, _)| kind == libc::IFLA_MTU)?;
        let is_up = flags & libc::IFF_UP as u32 != 0;
        Some(Interface { is_up, mtu: u32::read_from_bytes(mtu).ok()? })
    });
    found.ok()
}

fn ask(query: &Query, flags: u32) -> io::Result<Route> {
    let Query { source, destination, device, udp } = *query;
    let (family, octets, length) = sockaddr::native(destination);
    let bits = length as u8 * 8;
    let mut request = SmallVec::<[u8; 128]>::from_elem(0, RTMSG_BYTES);
    request[offset_of!(rtmsg, rtm_family)] = family;
    request[offset_of!(rtmsg, rtm_dst_len)] = bits;
    request[offset_of!(rtmsg, rtm_src_len)] = source.map_or(0, |_| bits);
    request[offset_of!(rtmsg, rtm_tos)] = udp.map_or(0, |it| it.tos);
    request[offset_of!(rtmsg, rtm_flags)..].copy_from_slice(flags.as_bytes());
    let mut add = |kind: u16, value: &[u8]| {
        request.extend_from_slice([4 + value.len() as u16, kind].as_bytes());
        request.extend_from_slice(value);
        request.resize(request.len().next_multiple_of(4), 0);
    };
    add(libc::RTA_DST, &octets[..length]);
    if let Some(source) = source {
        add(libc::RTA_SRC, &sockaddr::native(source).1[..length]);
    }
    if device != 0 {
        add(libc::RTA_OIF, device.as_bytes());
    }
    if let Some(udp) = udp {
        add(RTA_IP_PROTO as u16, &[libc::IPPROTO_UDP as u8]);
        add(RTA_SPORT as u16, &udp.source_port.to_be_bytes());
        add(RTA_DPORT as u16, &udp.destination_port.to_be_bytes());
        add(RTA_UID as u16, udp.user.as_bytes());
    }
    Ok(ROUTES.ask(libc::RTM_GETROUTE, &request, |answer| {
        let kind = match *answer.get(offset_of!(rtmsg, rtm_type))? {
            libc::RTN_LOCAL => RouteKind::Local,
            libc::RTN_UNICAST => RouteKind::Unicast,
            _ => RouteKind::Other,
        };
        let mut route =
            Route { kind, source: source.unwrap_or(destination), interface: 0, mtu: None };
        for (kind, value) in attributes(answer.get(RTMSG_BYTES..)?) {
            match kind {
                libc::RTA_OIF => route.interface = u32::from_ne_bytes(value.try_into().ok()?),
                libc::RTA_METRICS => {
                    let mtu = attributes(value).find(|&(kind, _)| kind == RTAX_MTU as u16);
                    route.mtu = mtu.and_then(|(_, mtu)| u32::read_from_bytes(mtu).ok());
                }
                libc::RTA_PREFSRC if source.is_none() => {
                    let four = <[u8; 4]>::try_from(value).map(IpAddr::from);
                    route.source = four.or(<[u8; 16]>::try_from(value).map(IpAddr::from)).ok()?;
                }
                _ => {}
            }
        }
        Some(route)
    })?)
}
