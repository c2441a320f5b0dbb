//! CPython's own socket tests.

use std::time::Duration;

use harness::{Command, Host, PYTHON, Skip, repository, require};

fn host_with_suite() -> Result<Host, Skip> {
    let host = Host::new()?;
    let found =
        host.command(PYTHON).args(["-Bc", "import test.test_socket"]).run().status.success();
    found
        .then_some(host)
        .ok_or(Skip("CPython's test suite is not installed (scripts/test installs it)".into()))
}

fn suite(host: &Host, group: &str) -> Command {
    let runner = repository("abi-tests/programs/cpython_suite.py");
    host.command(PYTHON).arg("-B").arg(runner).arg(group).deadline(Duration::from_secs(240))
}

/// Returns how many datagrams shared memory carried, which must be all that the suite sends.
fn same_results_routed(group: &str, at_least: u64) -> Result<u64, Skip> {
    let (plain, host) = (host_with_suite()?, Host::new()?);
    let expected = suite(&plain, group).spawn();
    let observed = suite(&host, group).routed("all").succeed();
    let expected = expected.succeed();
    let changed: Vec<_> =
        observed.stdout.lines().filter(|line| !expected.stdout.contains(line)).collect();
    assert!(observed.stdout == expected.stdout, "{changed:#?}\n{}", observed.stderr);
    assert!(observed.field("passed") >= at_least, "{observed}");
    host.assert_kernel_bypassed();
    let routed = observed.counters.get("tx_shm").copied().unwrap_or(0);
    assert_eq!(routed + host.kernel_udp().refused, plain.kernel_udp().sent, "{observed}");
    Ok(routed)
}

#[test]
fn udp_tests_give_the_same_results() {
    assert_ne!(require!(same_results_routed("udp", 100)), 0);
}

#[test]
fn selector_tests_give_the_same_results() {
    require!(same_results_routed("selectors", 50));
}

#[test]
fn asyncio_datagram_tests_give_the_same_results() {
    assert_ne!(require!(same_results_routed("asyncio", 30)), 0);
}

#[test]
fn all_eight_rds_tests_pass_and_none_is_skipped() {
    for link in ["shm", "tcp"] {
        let suite = suite(&require!(host_with_suite()), "rds").preload();
        let output = suite.env("KEELGRAM_LINKS", link).succeed();
        assert_eq!((output.field("passed"), output.field("other")), (8, 0), "{output}");
        assert!(output.counter(&format!("tx_{link}")) >= 5, "{output}");
    }
}
