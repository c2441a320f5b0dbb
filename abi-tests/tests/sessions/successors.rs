//! The receiving process changes under a stream.

use harness::{Host, Signal, other_users, require, wait_until};
use keelgram_ops::stats::Counter;
use keelgram_socket::survey::{Engine, survey};

use crate::{peer_script, receive, send};

#[test]
fn a_restarted_peer_is_reached_again_and_every_loss_is_counted() {
    for (kind, source) in [("", ""), ("--rds", "--bind 10.77.1.1:0")] {
        let (a, b) = require!(Host::pair(2));
        let first = peer_script(&b, &format!("die {kind}")).routed(5000).spawn().ready();
        let sender = send(&a, &format!("{kind} {source} --rate 2000")).spawn();
        let first = first.finish();
        let second = receive(&b).words(kind).words("--allow-loss").spawn().ready();
        second.wait_for("flowing");
        // A UDP flow that found nobody has used the kernel meanwhile.
        let is_linked = |it: &Engine| it.pid == second.pid() && it.counter(Counter::RxTcp) > 0;
        wait_until("a link reaches the successor", || survey().iter().any(is_linked));
        let sent = sender.stop(Signal::TERM);
        let second = second.succeed();

        assert!(second.field("first") > first.field("last"), "{first}\n{second}");
        assert_eq!(sent.counter("sessions_opened"), 2, "{sent}");
        let unlinked = sent.counter_sum("lost_") + sent.counter_sum("fallback_");
        assert_eq!(sent.counter("tx_tcp") + unlinked, sent.field("sent") + 1, "{sent}");
    }
}

const COUNT: u64 = 1200;

/// The numbers that the holders of one socket read, for UDP and for RDS, all of them by the link.
fn read_while_changing_hands(way: &str, check: impl Fn(Vec<u64>)) {
    for (kind, options) in [("udp", ""), ("rds", "--rds --bind 10.77.1.1:0")] {
        let (a, b) = require!(Host::pair(1));
        let holders = b.python("abi-tests/programs/changing_holders.py").args([way, kind]);
        let holders = holders.routed(5000).env("KEELGRAM_STALL_TIMEOUT", "30s").spawn().ready();
        let sender = send(&a, &format!("{options} --count {COUNT} --rate 4000"));
        // A successor that is slow to start cannot be told from a program without the library, and
        // would rightly be sent kernel UDP.
        let sender = sender.env("KEELGRAM_DISCOVERY_TIMEOUT", "10s");
        let sent = sender.env("KEELGRAM_LINGER", "30s").succeed();
        assert_eq!(sent.counter("tx_tcp"), COUNT + 1, "{sent}");
        wait_until("the stream ends", || holders.stdout().contains("ended"));
        check(holders.stdout().split_whitespace().filter_map(|word| word.parse().ok()).collect());
    }
}

fn assert_complete(numbers: Vec<u64>) {
    let first_wrong = (0..).zip(&numbers).find(|(expected, number)| expected != *number);
    assert_eq!((first_wrong, numbers.len() as u64), (None, COUNT));
}

fn assert_nothing_is_disturbed(way: &str) {
    read_while_changing_hands(way, assert_complete);
}

#[test]
fn a_stream_follows_fork() {
    assert_nothing_is_disturbed("fork");
}

#[test]
fn a_stream_follows_daemonising() {
    assert_nothing_is_disturbed("daemon");
}

#[test]
fn a_stream_follows_exec() {
    assert_nothing_is_disturbed("execute");
}

#[test]
fn a_stream_follows_spawn() {
    assert_nothing_is_disturbed("spawn");
}

#[test]
fn a_stream_follows_scm_rights() {
    assert_nothing_is_disturbed("scm_rights");
}

#[test]
fn a_stream_follows_chroot_and_setuid() {
    require!(other_users());
    assert_nothing_is_disturbed("confine");
}

#[test]
fn a_stream_outlives_each_killed_holder() {
    assert_nothing_is_disturbed("kill");
}

#[test]
fn workers_that_are_killed_and_replaced_share_a_stream() {
    read_while_changing_hands("prefork", |mut numbers| {
        numbers.sort_unstable();
        assert_complete(numbers);
    });
}
