//! CPython's own socket tests.

use std::time::Duration;

use harness::{Command, Host, Output, PYTHON, Skip, repository, require};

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

fn same_results_routed(group: &str, at_least: u64) -> Result<(Host, Output), Skip> {
    let (plain, host) = (host_with_suite()?, Host::new()?);
    let expected = suite(&plain, group).spawn();
    let observed = suite(&host, group).routed("all").succeed();
    let expected = expected.succeed();
    let changed: Vec<_> =
        observed.stdout.lines().filter(|line| !expected.stdout.contains(line)).collect();
    assert!(observed.stdout == expected.stdout, "{changed:#?}\n{}", observed.stderr);
    assert!(observed.field("passed") >= at_least, "{observed}");
    Ok((host, observed))
}

#[test]
fn udp_tests_give_the_same_results() {
    let (host, output) = require!(same_results_routed("udp", 100));
    assert!(output.counter("tx_shm") > 100, "{output}");
    host.assert_kernel_bypassed();
}

#[test]
fn selector_tests_give_the_same_results() {
    require!(same_results_routed("selectors", 50));
}

#[test]
fn asyncio_datagram_tests_give_the_same_results() {
    let (host, output) = require!(same_results_routed("asyncio", 30));
    assert!(output.counter("tx_shm") > 10, "{output}");
    host.assert_kernel_bypassed();
}

#[test]
fn all_eight_rds_tests_pass_and_none_is_skipped() {
    let output = suite(&require!(host_with_suite()), "rds").preload().succeed();
    assert_eq!((output.field("passed"), output.field("other")), (8, 0), "{output}");
    assert!(output.counter("tx_shm") >= 5, "{output}");
}
