//! On one host, numbered streams arrive once, whole and in order, and the kernel carries none.

use harness::{Command, Host, NOBODY, Output, example, other_users, require};

const EVERY_SIZE: &str = "--min-size 0 --max-size 65507";

fn stream(host: &Host) -> Command {
    host.command(example("numbered_stream")).routed("5000-5001")
}

fn assert_shared_memory_carried(host: &Host, sent: &Output, received: &Output) {
    assert_eq!(received.field("received"), sent.field("sent"));
    assert!(sent.counter("tx_shm") > sent.field("sent"), "{sent}");
    assert_eq!(sent.counter_sum("lost_") + received.counter_sum("lost_"), 0, "{sent}\n{received}");
    host.assert_kernel_bypassed();
}

/// Sends flat out to a reader that pauses for a second, beside a second stream.
fn paused_reader(host: &Host, receiver: Command, sender: Command) {
    let receiver = receiver.words("--second-port 5001 --pause-ms 1000").spawn().ready();
    // The default timeout leaves a loaded machine only a second to spare.
    let sent = sender.words("--second-port 5001").env("KEELGRAM_STALL_TIMEOUT", "30s").succeed();
    let received = receiver.succeed();
    assert_shared_memory_carried(host, &sent, &received);
    assert!(received.field("second_during_pause") >= 50, "the second port stalled too: {received}");
}

#[test]
fn a_paused_udp_reader_loses_nothing_and_stalls_no_other_port() {
    for address in ["127.0.0.1", "[::1]"] {
        let host = require!(Host::new());
        paused_reader(
            &host,
            stream(&host).words(format!("receive --bind {address}:5000")),
            stream(&host).words(format!("send --to {address}:5000 --count 30000 {EVERY_SIZE}")),
        );
    }
}

#[test]
fn a_paused_rds_reader_loses_nothing_and_stalls_no_other_port() {
    let host = require!(Host::new());
    require!(other_users()); // only root can force a send buffer of 1 MiB
    let send = "send --rds --bind 127.0.0.1:0 --to 127.0.0.1:5000 --count 5000";
    paused_reader(
        &host,
        stream(&host).words("receive --rds --bind 127.0.0.1:5000"),
        stream(&host).words(send).words("--min-size 0 --max-size 1048576"),
    );
}

#[test]
fn a_paused_reader_loses_nothing_between_users() {
    require!(other_users());
    for (reader, writer) in [(0, NOBODY), (NOBODY, 0), (NOBODY, NOBODY), (NOBODY, NOBODY - 1)] {
        let host = require!(Host::new());
        let send = format!("send --to 127.0.0.1:5000 --count 5000 {EVERY_SIZE}");
        paused_reader(
            &host,
            stream(&host).user(reader).words("receive --bind 127.0.0.1:5000"),
            stream(&host).user(writer).words(send),
        );
    }
}

#[test]
fn a_sender_that_exits_before_the_reader_runs_loses_nothing() {
    for kind in ["", "--rds"] {
        let host = require!(Host::new());
        let receiver =
            stream(&host).words(format!("receive {kind} --bind 127.0.0.1:5000")).spawn().ready();
        receiver.signal(harness::Signal::STOP);
        let send = format!("send {kind} --bind 127.0.0.1:0 --to 127.0.0.1:5000 --count 100");
        let sent = stream(&host).words(send).succeed();
        receiver.signal(harness::Signal::CONT);
        assert_shared_memory_carried(&host, &sent, &receiver.succeed());
    }
}

#[test]
fn a_port_that_is_not_listed_stays_with_the_kernel() {
    let host = require!(Host::new());
    let receiver = stream(&host).words("receive --bind 127.0.0.1:6000").spawn().ready();
    stream(&host).words("send --to 127.0.0.1:6000 --count 20").succeed();
    receiver.succeed();
    assert_eq!(host.kernel_udp().received, 21);
}
