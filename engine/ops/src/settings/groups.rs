//! The multicast groups and broadcast addresses that are routed.

use std::net::IpAddr;

use ipnet::IpNet;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GroupSet(Vec<IpNet>);

impl GroupSet {
    pub(super) fn new(subnets: Vec<IpNet>) -> Self {
        Self(subnets)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Only the routing table knows whether an address that is not multicast is a broadcast one.
    #[inline]
    pub fn contains(&self, address: IpAddr) -> bool {
        self.0.iter().any(|subnet| subnet.contains(&address))
    }

    pub fn may_have_broadcast(&self) -> bool {
        self.0.iter().any(|subnet| subnet.addr().is_ipv4() && !subnet.addr().is_multicast())
    }
}
