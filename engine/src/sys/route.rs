//! Where the kernel would send a packet.

use std::io;
use std::net::{IpAddr, Ipv4Addr};

use smallvec::SmallVec;
use zerocopy::{FromBytes, IntoBytes};

use super::netlink::{Netlink, attributes};
use super::sockaddr;

pub const LOOPBACK_INTERFACE: u32 = 1;
const RTMSG_BYTES: usize = 12;
const IFINFOMSG_BYTES: usize = 16;
const LOOPBACK_BROADCAST: Ipv4Addr = Ipv4Addr::new(127, 255, 255, 255);
const RTM_F_FIB_MATCH: u32 = 0x2000;

pub(crate) static ROUTES: Netlink = Netlink::new(None);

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
}

/// `device` is the interface that the sender insists on, or 0.
pub fn lookup(source: Option<IpAddr>, destination: IpAddr, device: u32) -> io::Result<Route> {
    let is_loopback = destination.is_loopback() && destination != LOOPBACK_BROADCAST;
    if is_loopback && source.is_none_or(|ip| ip.is_loopback()) && device == 0 {
        let usual = if destination.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { destination };
        let source = source.unwrap_or(usual);
        return Ok(Route { kind: RouteKind::Local, source, interface: LOOPBACK_INTERFACE });
    }
    let mut route = ask(source, destination, device, 0)?;
    if route.kind == RouteKind::Local {
        route.interface = ask(source, destination, device, RTM_F_FIB_MATCH)?.interface;
    }
    Ok(route)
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
    let found = ROUTES.ask(libc::RTM_GETLINK, [0, index, 0, 0].as_bytes(), |answer| {
        let ([_, _, flags], _) = <[u32; 3]>::read_from_prefix(answer).ok()?;
        let (_, mtu) =
            attributes(answer.get(IFINFOMSG_BYTES..)?).find(|&(kind, _)| kind == libc::IFLA_MTU)?;
        let is_up = flags & libc::IFF_UP as u32 != 0;
        Some(Interface { is_up, mtu: u32::read_from_bytes(mtu).ok()? })
    });
    found.ok()
}

fn ask(source: Option<IpAddr>, destination: IpAddr, device: u32, flags: u32) -> io::Result<Route> {
    let (family, octets, length) = sockaddr::native(destination);
    let bits = length as u8 * 8;
    let mut request = SmallVec::<[u8; 64]>::new();
    request.extend([family, bits, source.map_or(0, |_| bits), 0, 0, 0, 0, 0]);
    request.extend(flags.to_ne_bytes());
    let mut add = |kind: u16, value: &[u8]| {
        request.extend_from_slice([4 + value.len() as u16, kind].as_bytes());
        request.extend_from_slice(value);
    };
    add(libc::RTA_DST, &octets[..length]);
    if let Some(source) = source {
        add(libc::RTA_SRC, &sockaddr::native(source).1[..length]);
    }
    if device != 0 {
        add(libc::RTA_OIF, device.as_bytes());
    }
    Ok(ROUTES.ask(libc::RTM_GETROUTE, &request, |answer| {
        let kind = match *answer.get(7)? {
            libc::RTN_LOCAL => RouteKind::Local,
            libc::RTN_UNICAST => RouteKind::Unicast,
            _ => RouteKind::Other,
        };
        let mut route = Route { kind, source: source.unwrap_or(destination), interface: 0 };
        for (kind, value) in attributes(answer.get(RTMSG_BYTES..)?) {
            match kind {
                libc::RTA_OIF => route.interface = u32::from_ne_bytes(value.try_into().ok()?),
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
