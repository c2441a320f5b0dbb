//! The probes must print what real kernels were recorded to print.

use std::time::Duration;

use harness::{Command, Host, other_users, repository, require};

fn probe(host: &Host, name: &str) -> Command {
    let recorded = repository(&format!("abi-tests/probes/{name}.expected"));
    let probe = host.python(&format!("abi-tests/probes/{name}_probe.py"));
    probe.arg("--check").arg(recorded).deadline(Duration::from_secs(300))
}

#[test]
fn udp_over_shared_memory() {
    let host = require!(Host::new());
    let output = probe(&host, "udp").routed("47000-47999").succeed();
    output.assert_printed("78 passed, 0 failed");
    assert!(output.counter("tx_shm") > 300, "{output}");
    host.assert_kernel_bypassed();
}

#[test]
fn udp_over_the_tcp_link() {
    let host = require!(Host::new());
    let output = probe(&host, "udp").routed("47000-47999").env("KEELGRAM_LINKS", "tcp").run();
    // One of its senders is killed while its datagram waits for a session, which only shared memory
    // is sure to survive.
    let failed: Vec<_> = output.stdout.lines().filter_map(|line| line.strip_suffix(':')).collect();
    assert!(failed.iter().all(|case| *case == "sender_exits_at_once"), "{output}");
    output.assert_printed(&format!("{} passed, {} failed", 78 - failed.len(), failed.len()));
    // Discovery uses kernel UDP, so here the library's counters are the evidence.
    assert!(output.counter("tx_tcp") > 300 && output.counter("tx_shm") == 0, "{output}");
}

#[test]
fn a_socket_shut_for_writing_keeps_no_sender_waiting() {
    let host = require!(Host::new());
    let case = probe(&host, "udp").arg("--only=shutdown_write_still_receives");
    let case = case.routed("47000-47999").env("KEELGRAM_LINKS", "tcp");
    let output = case.env("KEELGRAM_DISCOVERY_TIMEOUT", "1h").succeed();
    assert_eq!(["tx_tcp", "fallback_no_engine"].map(|it| output.counter(it)), [1, 1], "{output}");
}

#[test]
fn rds_over_shared_memory() {
    require!(other_users());
    let output = probe(&require!(Host::new()), "af_rds").preload().succeed();
    output.assert_printed("68 passed, 0 failed");
}
