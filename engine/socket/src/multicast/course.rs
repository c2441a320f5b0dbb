//! From where, and by which interface, Linux would send a datagram to a group.

use std::ffi::c_int;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::RawFd;

use keelgram_proto::group::Channel;
use keelgram_shm::SocketState;
use keelgram_sys::route::{self, LOOPBACK_INTERFACE, Query, RouteKind, UdpSelectors};
use keelgram_sys::{raw, sockaddr};

use crate::send::routes::Target;

/// Datagrams that differ in any of this may have different members, and so are different feeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Course {
    pub channel: Channel,
    pub ttl: u8,
    loops: bool,
}

impl Course {
    /// `None` if the destination is no group, or the kernel would refuse it. `ttl` is the send's
    /// own, if it has one.
    pub fn find(fd: RawFd, state: &SocketState, target: &Target, ttl: Option<u8>) -> Option<Self> {
        let option = |level, name: c_int| raw::get_option::<u32>(fd, level, name).unwrap_or(0);
        let group = target.destination.ip();
        let mut source = target.source.filter(|own| !own.is_multicast() && *own != group);
        let (device, usual_ttl, loops) = match group {
            IpAddr::V4(_) if !group.is_multicast() => {
                (option(libc::SOL_SOCKET, libc::SO_BROADCAST) != 0).then_some(())?;
                (0, state.ttl().into(), 1)
            }
            IpAddr::V4(_) => {
                let chosen =
                    Ipv4Addr::from(option(libc::SOL_IP, libc::IP_MULTICAST_IF).to_ne_bytes());
                let chosen = Some(IpAddr::V4(chosen)).filter(|it| !it.is_unspecified());
                source = source.or(chosen);
                let device = match state.multicast_device() {
                    0 => chosen.and_then(|it| route::local_interface(it, 0)).unwrap_or(0),
                    device => device,
                };
                let option = |name| option(libc::SOL_IP, name);
                (device, option(libc::IP_MULTICAST_TTL), option(libc::IP_MULTICAST_LOOP))
            }
            IpAddr::V6(_) => {
                let names =
                    [libc::IPV6_MULTICAST_IF, libc::IPV6_MULTICAST_HOPS, libc::IPV6_MULTICAST_LOOP];
                names.map(|name| option(libc::SOL_IPV6, name)).into()
            }
        };
        let Target { source_port, destination, dscp, .. } = *target;
        let (destination_port, user) = (destination.port(), state.owner());
        let query = Query {
            source,
            destination: group,
            device: if target.device == 0 { device } else { target.device },
            udp: Some(UdpSelectors { source_port, destination_port, tos: dscp, user }),
        };
        let route = query.route().ok().filter(|route| route.kind == RouteKind::Other)?;
        let source = match route.source {
            // The kernel has found no address, and sends without one.
            own if own == group && group.is_ipv4() => Ipv4Addr::UNSPECIFIED.into(),
            own => own,
        };
        let channel = Channel {
            source: sockaddr::scoped(source, source_port, route.interface),
            group: sockaddr::scoped(group, destination_port, route.interface),
            interface: route.interface,
        };
        Some(Self { channel, ttl: ttl.unwrap_or(usual_ttl as u8), loops: loops != 0 })
    }

    pub fn leaves_host(&self) -> bool {
        self.channel.interface != LOOPBACK_INTERFACE && self.ttl != 0
    }
}
