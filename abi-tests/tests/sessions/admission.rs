//! Who gets a session, and what happens to those who send nonsense.

use harness::{Host, Signal, require};

use crate::{assert_carried, assert_fell_back, peer_script, receive, send, stream};

#[test]
fn the_list_of_peers_holds_in_both_directions() {
    let (a, b) = require!(Host::pair(1));
    let receiver = receive(&b).spawn().ready();
    let sent = send(&a, "--count 20").env("KEELGRAM_PEERS", "10.77.2.0/24").succeed();
    assert_fell_back(&sent, receiver, "fallback_not_a_peer");
    assert_eq!(sent.counter("discovery_sent"), 0);

    let receiver = receive(&b).env("KEELGRAM_PEERS", "10.77.2.0/24").spawn().ready();
    let sent = send(&a, "--count 20").succeed();
    let received = assert_fell_back(&sent, receiver, "fallback_refused");
    for side in [sent, received] {
        side.assert_printed("outside KEELGRAM_PEERS");
    }
}

#[test]
fn with_shared_memory_alone_a_remote_rds_send_fails_and_opens_no_port() {
    let (a, _b) = require!(Host::pair(1));
    let sender = peer_script(&a, "unlinked").preload().env("KEELGRAM_LINKS", "shm").spawn().ready();
    assert!(!a.listens("udp", 6556));
    let sent = sender.succeed();
    sent.assert_printed("EHOSTUNREACH").assert_printed("no link in KEELGRAM_LINKS");
    assert_eq!(sent.counter("lost_no_link"), 1);
}

#[test]
fn peers_must_share_the_key() {
    let (a, b) = require!(Host::pair(1));
    let key = a.write("key", "sixteen bytes at least\n");
    let wrong = a.write("wrong", "sixteen other bytes");
    let receiver = || receive(&b).env("KEELGRAM_KEY_FILE", &key).spawn().ready();
    for senders_key in [wrong.as_path(), "".as_ref()] {
        let receiver = receiver();
        let sent = send(&a, "--count 20").env("KEELGRAM_KEY_FILE", senders_key).succeed();
        let received = assert_fell_back(&sent, receiver, "fallback_refused");
        assert!(received.counter("refused_key") > 0, "{received}");
        for side in [sent, received] {
            side.assert_printed("KEELGRAM_KEY_FILE");
        }
    }
    let receiver = receiver();
    assert_carried(&send(&a, "--count 20").env("KEELGRAM_KEY_FILE", &key).succeed(), receiver);
}

#[test]
fn past_the_session_limit_the_working_session_carries_on() {
    let (a, b) = require!(Host::pair(1));
    let server =
        peer_script(&b, "count").routed(5000).env("KEELGRAM_MAX_SESSIONS", "1").spawn().ready();
    let first = send(&a, "--rate 200").spawn();
    server.wait_for("flowing");
    let second = send(&a, "--count 20").succeed();
    assert_eq!(second.counter("fallback_refused"), 21, "{second}");
    second.assert_printed("KEELGRAM_MAX_SESSIONS");
    let first = first.stop(Signal::TERM);
    assert_eq!(first.counter("tx_tcp"), first.field("sent") + 1, "{first}");
    assert!(server.succeed().counter("refused_session_limit") > 0);
}

#[test]
fn every_refusal_is_counted_and_few_are_logged() {
    let (a, b) = require!(Host::pair(1));
    let receiver = receive(&b).env("KEELGRAM_PEERS", "10.77.2.0/24").spawn().ready();
    let crowd = peer_script(&a, "crowd").routed("5000-5001");
    let sent = crowd.env("KEELGRAM_DISCOVERY_TIMEOUT", "10s").succeed();
    for (side, counter) in [(sent, "refused_by_peer"), (receiver.succeed(), "refused_not_a_peer")] {
        assert!(side.counter(counter) > 100, "{side}");
        assert!((1..12).contains(&side.stderr.lines().count()), "{side}");
    }
}

#[test]
fn a_damaged_inbox_sends_its_remote_senders_to_the_kernel() {
    let (a, b) = require!(Host::pair(1));
    let receiver = peer_script(&b, "damaged").routed(5000).spawn().ready();
    let sender = send(&a, "--rate 20000").spawn();
    let received = receiver.succeed();
    let sent = sender.stop(Signal::TERM);
    assert!(received.counter("rx_tcp") > 0 && received.counter("rx_kernel") > 0, "{received}");
    received.assert_printed("damaged");
    assert!(sent.counter("fallback_no_engine") > 0, "{sent}");
}

#[test]
fn garbage_is_counted_and_harms_no_session() {
    let (a, b) = require!(Host::pair(1));
    let receiver = receive(&b).env("KEELGRAM_LISTEN_PORTS", "6560-6560").spawn().ready();
    let sender = stream(&a).words("send --to 10.77.1.2:5000 --rate 2000").spawn();
    receiver.wait_for("flowing");
    peer_script(&a, "garbage").succeed();
    let received = assert_carried(&sender.stop(Signal::TERM), receiver);
    assert!(
        received.counter("rx_errors") > 100 && received.counter("refused_version") > 0,
        "{received}"
    );
    assert!(received.stderr.lines().count() < 20, "{received}");
}
