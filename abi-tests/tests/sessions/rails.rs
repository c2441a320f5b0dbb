//! Rails that go and come.

use harness::{Host, Signal, require, wait_until};

use crate::peer_script;

#[test]
fn a_rail_that_comes_while_descriptors_are_short_is_used_afterwards() {
    // Only loopback, since a new interface goes on announcing changes for seconds.
    let b = require!(Host::new());
    b.sh("ip address add 10.77.1.2/24 dev lo");
    let server = peer_script(&b, "starved").routed(5000).spawn();
    server.wait_for("starved");
    b.sh("ip address add 10.77.9.2/24 dev lo");
    server.wait_for("cannot read the host's addresses");
    server.input("\n");
    wait_until("the new rail has a listener", || b.sh("ss -Hltn").contains("10.77.9.2:"));
}

#[test]
fn new_sockets_converse_while_the_rail_of_their_addresses_is_down() {
    // A strict reverse-path filter stops the proof of a new UDP port, and RDS needs none.
    for (kind, filter) in [("udp", 0), ("udp", 2), ("rds", 1)] {
        let (a, b) = require!(Host::pair(2));
        for host in [&a, &b] {
            host.sh(&format!(
                "for it in /proc/sys/net/ipv4/conf/*/rp_filter; do echo {filter} >$it; done"
            ));
        }
        // A loose filter wants some route to the source, and an interface that is down has none.
        b.sh("ip route add default dev b2");
        let [server, client] = [(&b, "server"), (&a, "client")].map(|(host, role)| {
            peer_script(host, &format!("converse {role} {kind}")).routed(5000).spawn()
        });
        server.wait_for("ready");
        for word in ["before", "during", "still"] {
            client.input(&format!("{word}\n"));
            client.wait_for(word);
            b.sh("ip link set b1 down");
        }
        let asked = client.succeed();
        assert_eq!([asked.counter("tx_tcp"), asked.counter("rx_tcp")], [3, 3], "{asked}");
        server.stop(Signal::KILL);
    }
}
