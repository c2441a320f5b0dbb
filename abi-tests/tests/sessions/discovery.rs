//! Finding the holder of a port, and doing without one.

use harness::{Host, Process, Signal, example, installed, require};

use crate::{SERVER, assert_carried, assert_fell_back, peer_script, receive, send, stream};

fn plain_receiver(host: &Host) -> Process {
    host.command(example("numbered_stream"))
        .words(format!("receive --bind {SERVER}"))
        .spawn()
        .ready()
}

fn bystander(host: &Host) -> Process {
    stream(host).words("receive --bind 10.77.1.2:5001").spawn().ready()
}

#[test]
fn another_engine_relays_the_query_and_its_duty_survives_it() {
    let (a, b) = require!(Host::pair(1));
    for is_relay_killed in [false, true] {
        let (receiver, relay) = (receive(&b).spawn().ready(), bystander(&b));
        let relay = if is_relay_killed { Err(relay.stop(Signal::KILL)) } else { Ok(relay) };
        assert_carried(&send(&a, "--count 100").succeed(), receiver);
        drop(relay);
    }
}

#[test]
fn a_stopped_holder_of_the_discovery_port_is_replaced() {
    for family in ["", "--rds"] {
        let (a, b) = require!(Host::pair(1));
        let (receiver, holder) = (receive(&b).words(family).spawn().ready(), bystander(&b));
        holder.signal(Signal::STOP);
        let sent = send(&a, "--bind 10.77.1.1:0 --count 200 --rate 50 --max-size 100")
            .words(family)
            .succeed();
        assert_eq!(receiver.succeed().field("received"), sent.field("sent"));
        assert!(sent.counter("tx_tcp") > 0 && sent.counter_sum("lost_") == 0, "{sent}");
    }
}

#[test]
fn a_plain_peer_gets_plain_udp_without_a_wait() {
    for has_engine in [false, true] {
        let (a, b) = require!(Host::pair(1));
        let (receiver, _engine) = (plain_receiver(&b), has_engine.then(|| bystander(&b)));
        // The harness would give up long before this timeout.
        let sent = send(&a, "--count 50").env("KEELGRAM_DISCOVERY_TIMEOUT", "1h").succeed();
        assert_fell_back(&sent, receiver, "fallback_no_engine");
    }
}

#[test]
fn a_silent_host_gets_plain_udp_after_the_timeout() {
    require!(installed(&["nft"]));
    let (a, b) = require!(Host::pair(1));
    b.sh("nft 'table inet t { chain c { type filter hook input priority 0; udp dport 6556 drop; }; }'");
    let receiver = receive(&b).spawn().ready();
    let sent = send(&a, "--count 50").env("KEELGRAM_DISCOVERY_TIMEOUT", "100ms").succeed();
    assert_fell_back(&sent, receiver, "fallback_no_engine");
}

#[test]
fn without_fallback_the_very_first_send_fails() {
    let (a, b) = require!(Host::pair(1));
    let receiver = plain_receiver(&b);
    let sent = send(&a, "--count 5").env("KEELGRAM_FALLBACK", "off").run();
    assert_eq!((sent.field("sent"), sent.field("failed")), (0, 6), "{sent}");
    assert_eq!(receiver.stop(Signal::KILL).stdout, "ready\n");

    let receiver = receive(&b).spawn().ready();
    assert_carried(&send(&a, "--count 5").env("KEELGRAM_FALLBACK", "off").succeed(), receiver);
}

#[test]
fn a_firewall_needs_only_the_documented_ports() {
    require!(installed(&["nft"]));
    let (a, b) = require!(Host::pair(1));
    for host in [&a, &b] {
        host.sh("nft 'table ip t { chain c { type filter hook input priority 0; policy drop; \
                 ct state established accept; udp dport 6556 accept; th dport 6560-6563 accept; }; }'");
    }
    let receiver = receive(&b).env("KEELGRAM_LISTEN_PORTS", "6560-6563").spawn().ready();
    let sent = send(&a, "--count 100").env("KEELGRAM_LISTEN_PORTS", "6560-6563").succeed();
    assert_carried(&sent, receiver);
}

#[test]
fn a_new_socket_for_a_known_peer_costs_one_proof_and_its_grant() {
    let (a, b) = require!(Host::pair(1));
    let server = peer_script(&b, "mirror 100").routed(5000).spawn().ready();
    let client = peer_script(&a, "fresh_sockets 100").routed(5000).succeed();
    for end in [client, server.succeed()] {
        assert_eq!(end.counter("rx_tcp"), 100, "{end}");
        // Each end would send 400 if every flow asked. A busy machine adds some repeats.
        assert!(end.counter("discovery_sent") < 200, "{end}");
    }
}
