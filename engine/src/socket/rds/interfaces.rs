//! Which addresses can carry RDS.

use std::net::IpAddr;

use zerocopy::{FromBytes, IntoBytes};

use crate::sys::route::{self, ROUTES};

/// The address is this host's, on an interface that is up. It need not be a rail: a cluster's virtual
/// address is reached over the rails of its host.
pub fn can_carry(address: IpAddr, scope: u32) -> bool {
    route::local_interface(address, scope).is_some_and(is_up)
}

fn is_up(interface: u32) -> bool {
    let flags = ROUTES.ask(libc::RTM_GETLINK, [0, interface, 0, 0].as_bytes(), |answer| {
        <[u32; 3]>::read_from_prefix(answer).ok().map(|([_, _, flags], _)| flags)
    });
    flags.is_ok_and(|flags| flags & libc::IFF_UP as u32 != 0)
}
