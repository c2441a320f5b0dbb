//! What can be wrong between the two hosts of `Host::pair(1)`.

use harness::Host;

/// Applies an nftables rule to what arrives from the other host.
pub fn filter(host: &Host, rule: &str) {
    let chain = format!("type filter hook input priority 0; iifname != lo {rule};");
    host.command("nft")
        .arg(format!("table inet fault {{ chain arrivals {{ {chain} }}; }}"))
        .succeed();
}

pub fn lose_one_in_a_hundred(clients: &Host, server: &Host) {
    for host in [clients, server] {
        filter(host, "numgen random mod 100 0 drop");
    }
}

pub fn drop_packets_above(bytes: u32, mtu: u32, clients: &Host, server: &Host) {
    for (host, interface) in [(clients, "a1"), (server, "b1")] {
        // A veth pair would otherwise carry many segments as one packet.
        host.command("ip")
            .words(format!("link set {interface} mtu {mtu} gso_max_segs 1"))
            .succeed();
        filter(host, &format!("meta length > {bytes} drop"));
    }
}
