//! RDS between two hosts must do what Linux's own module was recorded to do.

use std::fs;
use std::time::Duration;

use harness::{Host, other_users, repository, require};

#[test]
fn rds_between_hosts_matches_the_kernel() {
    require!(other_users()); // only root can force buffer sizes
    let host = require!(Host::new());
    let probe = host.python("abi-tests/probes/rds_hosts_probe.py").preload();
    let output = probe.deadline(Duration::from_secs(300)).succeed();
    let recorded = fs::read_to_string(repository("abi-tests/probes/rds_hosts.expected")).unwrap();
    assert_eq!(output.stdout, recorded, "{output}");
    assert!(output.counter("tx_tcp") > 50 && output.counter("tx_shm") == 0, "{output}");
}

#[test]
fn the_loopback_probe_matches_over_the_tcp_link() {
    require!(other_users());
    let probe = require!(Host::new()).python("abi-tests/probes/af_rds_probe.py").arg("--check");
    let probe = probe.arg(repository("abi-tests/probes/af_rds.expected")).preload();
    let output = probe.env("KEELGRAM_LINKS", "tcp").deadline(Duration::from_secs(300)).succeed();
    output.assert_printed("68 passed, 0 failed");
    assert_eq!(output.counter("tx_shm"), 0, "{output}");
}
