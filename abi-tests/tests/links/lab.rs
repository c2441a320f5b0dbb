//! Where a test runs, and the faults that it can cause there.

use std::net::{IpAddr, Ipv4Addr};

use harness::Host;
use keelgram_engine::link::rails::Interfaces;
use keelgram_engine::link::{self, LinkKind};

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
        let table = format!("inet silence_{}", interfaces.replace([',', ' '], ""));
        let harm = format!(
            "nft 'table {table} {{ chain arrivals {{ type filter hook prerouting priority -300; \
             iifname {{ {interfaces} }} drop; }}; }}'"
        );
        Self::cause(host, &harm, format!("nft delete table {table}"))
    }

    /// Makes a file seem empty.
    pub fn unreadable(host: &Host, file: &str) -> Self {
        Self::cause(host, &format!("mount --bind /dev/null {file}"), format!("umount {file}"))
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
