//! The host's addresses, and which of them may carry sessions.

use std::ffi::CStr;
use std::net::{IpAddr, Ipv4Addr};
use std::{io, iter, ptr};

use ipnet::IpNet;
use keelgram_ops::settings::{self, Settings};
use keelgram_sys::slow;

use super::sockaddr;

/// One address of an interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rail {
    pub address: IpAddr,
    pub subnet: IpNet,
    pub interface: String,
    /// The interface is up and its cable is in.
    pub has_carrier: bool,
}

/// The host's addresses at one moment, without link-local IPv6 ones.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Interfaces(Vec<Rail>);

impl Interfaces {
    pub fn read() -> io::Result<Self> {
        slow::call();
        let mut first = ptr::null_mut();
        // SAFETY: `first` is a valid place for the head of the list.
        if unsafe { libc::getifaddrs(&mut first) } != 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the entries come from getifaddrs, and no reference outlives freeifaddrs.
        unsafe {
            let entries = iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref());
            let rails = entries.filter_map(|entry| describe(entry)).collect();
            libc::freeifaddrs(first);
            Ok(Self(rails))
        }
    }

    pub fn addresses(&self) -> &[Rail] {
        &self.0
    }

    /// The addresses that `KEELGRAM_RAILS` allows, best first, with or without carrier.
    pub fn rails(&self) -> Vec<Rail> {
        self.rails_under(settings::get())
    }

    fn rails_under(&self, settings: &Settings) -> Vec<Rail> {
        let rank = |rail: &Rail| settings.rail_rank(&rail.interface, rail.address);
        let mut rails: Vec<_> =
            self.0.iter().filter(|rail| rank(rail).is_some()).cloned().collect();
        rails.sort_by_key(|rail| (rank(rail), rail.address.is_loopback(), rail.address.is_ipv6()));
        rails
    }

    /// The directly attached subnets, whether or not they are rails.
    pub fn subnets(&self) -> Vec<IpNet> {
        let mut subnets: Vec<_> = self.0.iter().map(|rail| rail.subnet).collect();
        subnets.sort_unstable();
        subnets.dedup();
        subnets
    }
}

/// # Safety
/// `entry` is part of a live list from `getifaddrs`.
unsafe fn describe(entry: &libc::ifaddrs) -> Option<Rail> {
    // SAFETY: the addresses are null or valid, and the name is a C string.
    let (address, mask, label) = unsafe {
        let (address, mask) = (sockaddr::read(entry.ifa_addr), sockaddr::read(entry.ifa_netmask));
        (address?.ip(), mask.map(|mask| mask.ip()), CStr::from_ptr(entry.ifa_name))
    };
    if matches!(address, IpAddr::V6(address) if address.is_unicast_link_local()) {
        return None;
    }
    let subnet = IpNet::with_netmask(address, mask.unwrap_or(Ipv4Addr::BROADCAST.into())).ok()?;
    // An alias is labelled `eth0:1`.
    let interface = label.to_string_lossy().split(':').next()?.to_owned();
    // Not `IFF_RUNNING`, which the kernel may set a second after packets have begun to flow.
    let carrier = (libc::IFF_UP | libc::IFF_LOWER_UP) as u32;
    Some(Rail {
        address,
        subnet: subnet.trunc(),
        interface,
        has_carrier: entry.ifa_flags & carrier == carrier,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host() -> Interfaces {
        let rail = |(interface, address): (&str, &str)| {
            let net: IpNet = address.parse().unwrap();
            let (address, subnet) = (net.addr(), net.trunc());
            Rail { address, subnet, interface: interface.into(), has_carrier: true }
        };
        let addresses = [
            ("lo", "127.0.0.1/8"),
            ("eth0", "fd00::1/64"),
            ("eth0", "10.0.0.1/24"),
            ("eth0", "10.0.0.2/24"),
            ("ib0", "10.1.0.1/16"),
        ];
        Interfaces(addresses.map(rail).into())
    }

    fn rails(setting: &str) -> Vec<String> {
        let (settings, _) = settings::parse([("KEELGRAM_RAILS", setting)]);
        host().rails_under(&settings).iter().map(|rail| rail.address.to_string()).collect()
    }

    #[test]
    fn by_default_every_address_is_a_rail_and_loopback_is_last() {
        assert_eq!(rails(""), ["10.0.0.1", "10.0.0.2", "10.1.0.1", "fd00::1", "127.0.0.1"]);
    }

    #[test]
    fn the_setting_filters_and_orders() {
        assert_eq!(rails("ib0, 10.0.0.2"), ["10.1.0.1", "10.0.0.2"]);
    }

    #[test]
    fn a_subnet_with_two_addresses_is_listed_once() {
        assert_eq!(host().subnets().len(), 4);
    }

    #[test]
    fn this_host_has_loopback() {
        let interfaces = Interfaces::read().unwrap();
        let is_loopback = |rail: &&Rail| rail.address == Ipv4Addr::LOCALHOST;
        let rail = interfaces.addresses().iter().find(is_loopback).unwrap();
        assert_eq!((rail.interface.as_str(), rail.has_carrier), ("lo", true));
        assert_eq!(rail.subnet.to_string(), "127.0.0.0/8");
    }
}
