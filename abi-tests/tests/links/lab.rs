//! Where a test runs, and the faults that it can cause there.

use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use harness::Host;
use keelgram_net::link::rails::Interfaces;
use keelgram_net::link::{self, LinkKind};

/// A link, and the addresses of its two ends.
#[derive(Clone, Copy)]
pub struct Site {
    pub kind: LinkKind,
    pub a: IpAddr,
    pub b: IpAddr,
}

impl Site {
    pub fn loopback(kind: LinkKind) -> Self {
        Self { kind, a: Ipv4Addr::LOCALHOST.into(), b: Ipv4Addr::new(127, 0, 0, 2).into() }
    }

    pub fn rail(kind: LinkKind, rail: u8) -> Self {
        let end = |end| Ipv4Addr::new(10, 77, rail, end).into();
        Self { kind, a: end(1), b: end(2) }
    }

    /// Both ends on the first RDMA device of this machine, so that nothing leaves it.
    pub fn own_device() -> Option<Self> {
        let rails = Interfaces::read().ok()?.rails().into_iter().filter(|rail| rail.has_carrier);
        let mut verbs = link::open(LinkKind::Verbs).ok()?;
        verbs.set_rails(&rails.map(|rail| rail.address).collect::<Vec<_>>());
        let address = verbs.listeners().first()?.ip();
        Some(Self { kind: LinkKind::Verbs, a: address, b: address })
    }
}

/// The kernel may take a second to act on a carrier's return, and carries nothing until then.
pub fn await_rail(host: &Host, interface: &str) {
    let show = || host.command("ip").args(["link", "show", interface]).succeed().stdout;
    harness::wait_until("the rail is up", || show().contains("state UP"));
}

/// In the guest, the switch's port comes back later than the host's, and so does the route. An ARP
/// request that was sent in between is lost, and the rail carries nothing until it is repeated.
pub fn await_switch(rail: u8) {
    let script = format!(
        "bridge link show dev a{rail}-cable; ip route show table 1{rail}1; ip neighbour show 10.77.{rail}.0/24"
    );
    harness::wait_until("the switch forwards", || {
        let state = Host::current().sh(&script);
        !state.contains("INCOMPLETE")
            && state.contains("state forwarding")
            && state.contains(&format!("10.77.{rail}.2 dev a{rail}"))
    });
}

/// Something broken, until this is dropped.
#[must_use]
pub struct Fault {
    host: Host,
    repair: String,
}

impl Fault {
    fn cause(host: &Host, harm: &str, repair: String) -> Self {
        let fault = Self { host: host.clone(), repair };
        host.sh(harm);
        fault
    }

    /// In the guest, the cable of `a1` is `a1-cable`. Between namespaces it is `a1` itself.
    pub fn link_down(host: &Host, interface: &str) -> Self {
        let set = |state| format!("ip link set {interface} {state}");
        Self::cause(host, &set("down"), set("up"))
    }

    /// Drops whatever arrives at these interfaces.
    pub fn silence(host: &Host, interfaces: &str) -> Self {
        Self::rule(host, &format!("iifname {{ {interfaces} }} drop"))
    }

    /// Applies an nftables rule to whatever arrives.
    pub fn rule(host: &Host, rule: &str) -> Self {
        let table = format!("inet fault_{}", rule.replace(|c: char| !c.is_alphanumeric(), ""));
        let harm = format!(
            "nft 'table {table} {{ chain arrivals {{ type filter hook prerouting priority -300; \
             {rule}; }}; }}'"
        );
        Self::cause(host, &harm, format!("nft delete table {table}"))
    }

    /// Makes a file seem empty.
    pub fn unreadable(host: &Host, file: &str) -> Self {
        Self::replaced(host, file, "/dev/null".as_ref())
    }

    pub fn replaced(host: &Host, file: &str, by: &Path) -> Self {
        Self::cause(
            host,
            &format!("mount --bind {} {file}", by.display()),
            format!("umount {file}"),
        )
    }

    /// Keeps plain users from a device file.
    pub fn private(host: &Host, file: &Path) -> Self {
        let chmod = |mode| format!("chmod {mode} {}", file.display());
        Self::cause(host, &chmod(600), chmod(666))
    }

    pub fn standard_mtu(host: &Host, interface: &str) -> Self {
        let set = |mtu| format!("ip link set {interface} mtu {mtu}");
        Self::cause(host, &set(1500), set(9000))
    }

    /// Addresses for sockets, on no rail.
    pub fn extra_addresses(host: &Host, addresses: &[String]) -> Self {
        let each = |verb| {
            format!("printf 'address {verb} %s/32 dev lo\\n' {} | ip -batch -", addresses.join(" "))
        };
        Self::cause(host, &each("add"), each("delete"))
    }

    /// Makes `bond0`, of two interfaces that each have a device. The first is active.
    pub fn bond(host: &Host, address: IpAddr, slaves: [&str; 2]) -> Self {
        let each = |script: &str| slaves.map(|slave| script.replace("SLAVE", slave)).concat();
        let add = each(
            "ip link add SLAVE type veth peer name SLAVE-cable; ip link set SLAVE-cable up; \
             ip link set SLAVE master bond0; rdma link add rxe_SLAVE type rxe netdev SLAVE; ",
        );
        let make = format!(
            "set -e; modprobe bonding max_bonds=0; ip link add bond0 up type bond mode active-backup; \
             {add} ip address add {address}/24 dev bond0"
        );
        Self::cause(
            host,
            &make,
            each("rdma link delete rxe_SLAVE; ip link delete SLAVE; ") + "ip link delete bond0",
        )
    }

    /// Returns only once every process has let go of the device.
    pub fn adapter_removed(host: &Host, interface: &str) -> Self {
        let repair = format!("rdma link add rxe_{interface} type rxe netdev {interface}");
        Self::cause(host, &format!("rdma link delete rxe_{interface}"), repair)
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        let repaired = self.host.command("sh").args(["-c", &self.repair]).run();
        assert!(repaired.status.success() || std::thread::panicking(), "{repaired}");
    }
}
