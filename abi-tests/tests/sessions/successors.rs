//! The receiving process changes under a stream.

use std::time::Duration;

use harness::{Host, Signal, require};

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
        std::thread::sleep(Duration::from_millis(1200));
        let sent = sender.stop(Signal::TERM);
        let second = second.succeed();

        assert!(second.field("first") > first.field("last"), "{first}\n{second}");
        assert!(second.counter("rx_tcp") > 0 && sent.counter("sessions_opened") == 2, "{sent}");
        let unlinked = sent.counter_sum("lost_") + sent.counter_sum("fallback_");
        assert_eq!(sent.counter("tx_tcp") + unlinked, sent.field("sent") + 1, "{sent}");
    }
}

#[test]
fn workers_that_replace_each_other_get_each_datagram_once() {
    for ending in ["exit", "kill"] {
        let (a, b) = require!(Host::pair(1));
        let master = peer_script(&b, &format!("workers {ending}")).routed(5000).spawn().ready();
        let sent = send(&a, "--count 6000 --rate 5000").succeed();
        let received = master.succeed();
        assert_eq!(received.field("disordered"), 0, "{received}");
        // A worker killed between noting a number and queueing its datagram takes that one along.
        let at_risk = if ending == "kill" { received.field("workers") } else { 0 };
        assert!(received.field("received") + at_risk >= 6000, "{received}\n{sent}");
        assert_eq!(sent.counter("tx_tcp"), 6001, "{sent}");
        assert!(sent.counter("sessions_opened") > 3, "{sent}");
    }
}
