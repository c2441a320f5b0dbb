//! Asks the kernel about a socket's multicast memberships, however and by whomever they were made.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;

use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::route::ROUTES;
use crate::{raw, slow, sockaddr};

/// Twice what Linux allows by default.
const MAX_SOURCES: usize = 128;

type Storage = [u8; size_of::<libc::sockaddr_storage>()];

/// `struct group_filter`, without its sources.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct GroupFilter {
    interface: u32,
    padding: u32,
    group: Storage,
    mode: i32,
    sources: u32,
}

/// Whether the socket has joined `group` on `interface`, with a filter that lets `source` through.
pub fn admits(fd: RawFd, group: IpAddr, interface: u32, source: IpAddr) -> bool {
    let verdict = |interface| filter_verdict(fd, group, interface, source);
    // For IPv6, Linux applies the filter of the latest join, whatever its interface.
    verdict(interface) == Some(true)
        && (group.is_ipv4() || interfaces().into_iter().all(|it| verdict(it) != Some(false)))
}

/// `None` if the socket has not joined there.
fn filter_verdict(fd: RawFd, group: IpAddr, interface: u32, source: IpAddr) -> Option<bool> {
    slow::call();
    let mut request =
        GroupFilter { interface, sources: MAX_SOURCES as u32, ..FromZeros::new_zeroed() };
    sockaddr::encode(SocketAddr::new(group, 0), &mut request.group);
    let mut bytes = request.as_mut_bytes().to_vec();
    bytes.resize(bytes.len() + MAX_SOURCES * size_of::<Storage>(), 0);
    let level = if group.is_ipv4() { libc::SOL_IP } else { libc::SOL_IPV6 };
    raw::get_option_bytes(fd, level, libc::MCAST_MSFILTER, &mut bytes).ok()?;
    let (filter, list) = GroupFilter::read_from_prefix(&bytes).ok()?;
    let mut sources = list.chunks(size_of::<Storage>()).take(filter.sources as usize);
    let is_named = sources.any(|it| sockaddr::decode(it).is_some_and(|it| it.ip() == source));
    Some(filter.sources as usize <= MAX_SOURCES && is_named == (filter.mode == libc::MCAST_INCLUDE))
}

/// The interfaces on which a group can be joined, or none if the kernel will not say.
pub fn interfaces() -> Vec<u32> {
    const ABLE: u32 = (libc::IFF_MULTICAST | libc::IFF_LOOPBACK) as u32;
    let mut indexes = Vec::new();
    let _ = ROUTES.list(libc::RTM_GETLINK, &[0; 16], |link| {
        if let Ok(([_, index, flags], _)) = <[u32; 3]>::read_from_prefix(link)
            && flags & libc::IFF_UP as u32 != 0
            && flags & ABLE != 0
        {
            indexes.push(index);
        }
    });
    indexes
}
