//! Sessions in good health.

use std::time::Duration;

use harness::{Host, Process, Signal, example, other_users, require, wait_until};
use keelgram_ops::stats::Counter;
use keelgram_socket::survey::Engine;

use crate::{SERVER, assert_carried, peer_script, receive, send, stream};

#[test]
fn a_paused_reader_loses_nothing_and_stalls_no_other_port() {
    require!(other_users()); // only root can force a send buffer of 1 MiB
    for (kind, options) in [
        ("", "--count 20000 --max-size 65507"),
        ("--rds", "--count 3000 --max-size 1048576 --bind 10.77.1.1:0"),
    ] {
        let (a, b) = require!(Host::pair(1));
        let both = format!("{kind} --second-port 5001");
        let receiver = receive(&b).words(&both).words("--pause-ms 1000").spawn().ready();
        let sent = send(&a, options).words("--min-size 0").words(both).succeed();
        let received = assert_carried(&sent, receiver);
        assert!(sent.counter("stalls_recvd") > 0, "{sent}");
        assert!(received.field("second_during_pause") >= 50, "{received}");
    }
}

#[test]
fn all_ports_stall_under_memory_pressure_and_nothing_is_lost() {
    let (a, b) = require!(Host::pair(1));
    let receiver = receive(&b).words("--pause-ms 300").env("KEELGRAM_RECEIVE_MEMORY", "64KiB");
    let receiver = receiver.spawn().ready();
    let received = assert_carried(&send(&a, "--count 5000 --min-size 1000").succeed(), receiver);
    assert!(received.counter("stall_all_sent") > 0, "{received}");
}

#[test]
fn a_sender_that_is_short_of_memory_waits_rather_than_queues() {
    let (a, b) = require!(Host::pair(1));
    let receiver = receive(&b).spawn().ready();
    // Its window alone would be more than it may allocate.
    let sender = a.command("prlimit").arg("--data=14000000").arg(example("numbered_stream"));
    let sender = sender.routed("5000").env("KEELGRAM_INBOX_SIZE", "8MiB");
    let sender = sender.env("KEELGRAM_STALL_TIMEOUT", "30s");
    let sender = sender.words(format!("send --to {SERVER} --min-size 30000")).spawn();
    let engine = |process: &Process| Engine::read(format!("/proc/{}", process.pid()).as_ref());
    wait_until("data flows", || engine(&receiver).is_some_and(|it| it.counter(Counter::RxTcp) > 0));
    receiver.signal(Signal::STOP);
    let is_waiting = || {
        let before = engine(&sender).map(|it| it.counter(Counter::TxTcp));
        std::thread::sleep(Duration::from_millis(200));
        engine(&sender).map(|it| it.counter(Counter::TxTcp)) == before
    };
    wait_until("the sender waits", is_waiting);
    receiver.signal(Signal::CONT);
    sender.signal(Signal::TERM);
    assert_carried(&sender.succeed(), receiver);
}

#[test]
fn ipv6_and_addresses_on_no_rail_are_reached() {
    let (a, b) = require!(Host::pair(1));
    a.sh("ip addr add 10.99.0.1/32 dev lo; ip route add 10.99.0.2 via 10.77.1.2 src 10.99.0.1");
    b.sh("ip addr add 10.99.0.2/32 dev lo; ip route add 10.99.0.1 via 10.77.1.1");
    for address in ["[fd77:1::2]:5000", "10.99.0.2:5000"] {
        let stream = |host, rail| {
            stream(host).env("KEELGRAM_RAILS", rail).env("KEELGRAM_PEERS", "10.99.0.0/24,fd77::/16")
        };
        let receiver = stream(&b, "b1").words(format!("receive --bind {address}")).spawn().ready();
        let sent = stream(&a, "a1").words(format!("send --to {address} --count 1000")).succeed();
        assert_carried(&sent, receiver);
    }
}

#[test]
fn a_rail_is_used_before_the_kernel_calls_it_running() {
    let (a, b) = require!(Host::pair(1));
    // A new interface is in this state for up to a second.
    b.sh("ip link set b1 mode dormant state dormant; ip link show b1 | grep -q 'state DORMANT'");
    let receiver = receive(&b).spawn().ready();
    assert_carried(&send(&a, "--count 10").succeed(), receiver);
}

#[test]
fn a_stopped_receiver_is_not_taken_for_dead() {
    let (a, b) = require!(Host::pair(2));
    let receiver = receive(&b).spawn().ready();
    let sender = send(&a, "--max-size 9000").spawn();
    receiver.wait_for("flowing");
    receiver.signal(Signal::STOP);
    std::thread::sleep(Duration::from_millis(1500));
    receiver.signal(Signal::CONT);
    assert_carried(&sender.stop(Signal::TERM), receiver);
}

#[test]
fn what_a_stopped_receiver_has_not_acknowledged_at_exit_is_counted() {
    let (a, b) = require!(Host::pair(1));
    let receiver = receive(&b).spawn().ready();
    let sender = send(&a, "--rate 100").env("KEELGRAM_LINGER", "200ms").spawn();
    receiver.wait_for("flowing");
    receiver.signal(Signal::STOP);
    std::thread::sleep(Duration::from_millis(100));
    let sent = sender.stop(Signal::TERM);
    assert!(sent.counter("lost_linger") > 0, "{sent}");
    assert_eq!(sent.counter("tx_tcp") + sent.counter("lost_linger"), sent.field("sent") + 1);
    sent.assert_printed("lost_linger");
}

#[test]
fn rds_info_shows_what_a_stopped_receiver_has_not_acknowledged() {
    let (a, b) = require!(Host::pair(1));
    let receiver = receive(&b).arg("--rds").spawn().ready();
    let sender = send(&a, "--rds --bind 10.77.1.1:4000 --rate 100").spawn();
    receiver.wait_for("flowing");
    receiver.signal(Signal::STOP);
    let oldest = peer_script(&a, "unacknowledged").preload().succeed();
    assert_eq!(oldest.stdout, "64 10.77.1.1 10.77.1.2 4000 5000\n");
    receiver.signal(Signal::CONT);
    assert_carried(&sender.stop(Signal::TERM), receiver);
}

#[test]
fn an_idle_session_closes_and_the_next_send_opens_another() {
    let (a, b) = require!(Host::pair(1));
    let receiver = receive(&b).env("KEELGRAM_IDLE_TIMEOUT", "50ms").spawn().ready();
    let sender = send(&a, "--rate 1 --count 3").spawn();
    receiver.wait_for("flowing");
    wait_until("the session closes", || b.sh("ss -Htn state established").is_empty());
    let sent = sender.succeed();
    assert!(sent.counter("sessions_opened") >= 2, "{sent}");
    assert_carried(&sent, receiver);
}
