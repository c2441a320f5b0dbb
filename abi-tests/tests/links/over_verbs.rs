//! Unmodified programs over verbs, with the device's own counters as the evidence.

use std::net::Ipv4Addr;
use std::time::Duration;
use std::{env, fs};

use harness::{Command, Host, NOBODY, Output, PYTHON, Signal, example, repository, test_program};
use keelgram_net::link;

use crate::lab::{Fault, Site};
use crate::stream::{Hosts, assert_intact};
use crate::{Case, cases};

/// For both ends on one device, and for a rail.
pub const BASIC_CASES: &[Case<Site>] = cases![sockperf_works, the_rds_example_works];

pub const CASES: &[Case<Site>] = cases![
    a_paused_reader_loses_nothing_and_stalls_no_other_port,
    a_sender_that_exits_at_once_loses_nothing,
    a_parent_and_its_child_both_use_verbs,
];

pub const LIMIT_CASES: &[Case<Site>] = cases![
    a_plain_user_has_enough_locked_memory,
    a_small_limit_shrinks_the_pools_and_says_so,
    a_tiny_limit_means_tcp_and_says_so,
];

/// These choose their own addresses and ports, so they run only in the guest.
pub const SUITE_CASES: &[Case<Site>] =
    cases![qperf_works_over_rds, all_eight_rds_tests_of_cpython_pass, the_udp_probe_matches,];

/// These change the machine.
pub const SETUP_CASES: &[Case<Site>] =
    cases![without_rdma_core_tcp_is_used_and_the_log_says_why, rxe_setup_makes_a_usable_device];

const SOME_PROBE_CASES: &str = "ipv6_echo reply_source_address largest_datagram ip_pktinfo \
    tos_and_ttl epoll_edge fork_both_receive exec_inherits_socket";

/// Packets received by all RDMA devices.
fn device_packets() -> u64 {
    device_counter(&["hw_counters/rcvd_pkts", "counters/port_rcv_packets"])
}

/// The sum over all RDMA devices of the first of these counters that each has.
pub fn device_counter(names: &[&str]) -> u64 {
    let count = |device: link::Device| {
        let port = format!("/sys/class/infiniband/{}/ports/{}", device.name, device.port);
        names.iter().find_map(|counter| {
            fs::read_to_string(format!("{port}/{counter}")).ok()?.trim().parse::<u64>().ok()
        })
    };
    link::devices()
        .into_iter()
        .filter_map(count)
        .reduce(|sum, each| sum + each)
        .expect("such a counter")
}

/// Runs a client that waits for each answer, and checks that the device carried them all.
pub fn assert_device_carries(at_least: u64, client: impl FnOnce() -> Output) -> Output {
    let before = device_packets();
    let output = client();
    let sent = output.counter("tx_verbs");
    assert!(sent >= at_least && sent == output.counter("tx_pkts"), "{output}");
    assert_eq!(output.counter_sum("fallback_"), 0, "{output}");
    // The kernel caches these counters for some milliseconds.
    harness::wait_until("the device counts them", || device_packets() >= before + sent);
    output
}

/// Gives a client that runs for a number of seconds, its last argument, enough for 100 datagrams.
fn long_enough(client: Command) -> Output {
    let mut runs = ["1", "4", "16", "48"].iter().map(|time| client.clone().arg(time).succeed());
    runs.find(|output| output.counter("tx_verbs") >= 100).expect("100 datagrams in the longest run")
}

fn sockperf_works(site: Site) {
    let (hosts, Site { a, b, .. }) = (Hosts::verbs_only(site), site);
    let server = hosts.on_b("sockperf").words(format!("server -i {b} -p 5000")).spawn();
    let server = server.listening("udp", 5000);
    let line = format!("ping-pong -i {b} -p 5000 --client_ip {a} --mps 20000 -t");
    let client = assert_device_carries(100, || long_enough(hosts.on_a("sockperf").words(line)));
    client.assert_printed(
        "dropped messages = 0; # duplicated messages = 0; # out-of-order messages = 0",
    );
    assert_eq!(server.stop(Signal::INT).stderr + &client.stderr, "");
}

fn the_rds_example_works(site: Site) {
    let (hosts, Site { a, b, .. }) = (Hosts::verbs_only(site), site);
    let server = hosts.on_b(example("rds_echo")).words(format!("serve {b}:4000")).spawn().ready();
    let client = hosts.on_a(example("rds_echo")).words(format!("ask {a}:0 {b}:4000 500"));
    let client = assert_device_carries(500, || client.succeed());
    print!(
        "({} posts for {} datagrams) ",
        client.counter("posted_sends"),
        client.counter("tx_verbs")
    );
    assert_eq!(server.succeed().counter("rx_verbs"), client.counter("tx_verbs"));
}

fn a_paused_reader_loses_nothing_and_stalls_no_other_port(site: Site) {
    let hosts = Hosts::verbs_only(site);
    for family in ["", "--rds"] {
        let receiver = hosts.receiver(family).words("--second-port 5001 --pause-ms 1000");
        let receiver = receiver.spawn().ready();
        let flood = "--second-port 5001 --count 600 --min-size 0 --max-size 65507";
        let (sent, received) = (hosts.sender(family).words(flood).succeed(), receiver.succeed());
        assert_intact(&sent, &received);
        assert!(received.field("second_during_pause") >= 20, "the second port stalled: {received}");
    }
}

/// Sends a burst and exits. `prepare` changes both commands.
pub fn burst(hosts: &Hosts, prepare: impl Fn(Command) -> Command) -> Output {
    let receiver = prepare(hosts.receiver("")).spawn().ready();
    let sent = prepare(hosts.sender("")).words("--count 200 --min-size 0 --max-size 65507");
    let sent = sent.succeed();
    assert_intact(&sent, &receiver.succeed());
    sent
}

fn a_sender_that_exits_at_once_loses_nothing(site: Site) {
    burst(&Hosts::verbs_only(site), |command| command);
}

fn a_parent_and_its_child_both_use_verbs(site: Site) {
    let (hosts, Site { a, b, .. }) = (Hosts::verbs_only(site), site);
    let _server = hosts.on_b(example("rds_echo")).words(format!("serve {b}:4000")).spawn().ready();
    let client = hosts.on_a(test_program("forking_client")).words(format!("{a}:0 {b}:4000"));
    let output = assert_device_carries(300, || client.succeed());
    assert_eq!((output.field("low_descriptors"), output.field("child_holds")), (0, 0), "{output}");
}

/// qperf links rdma-core itself, and its server forks for each test.
fn qperf_works_over_rds(site: Site) {
    // It binds the addresses of its TCP connection, which are the same on one host.
    let hosts = Hosts::verbs_only(Site { a: site.b, ..site });
    // On one processor the client would win every race.
    let server = hosts.on_b("chrt").words("--fifo 1 qperf");
    let client = hosts.on_a("qperf").words(format!("{} -t 1 rds_lat rds_bw", site.b));
    let client = harness::run_qperf(&server, &client);
    client.assert_printed("latency  =").assert_printed("bw  =");
    assert!(client.counter("tx_verbs") > 20 && client.counter("tx_shm") == 0, "{client}");
}

/// A burst between plain users who may lock this many KiB.
fn burst_within(site: Site, kibibytes: u64) -> Output {
    let prepare = |command: Command| {
        command.user(NOBODY).locked_memory(kibibytes << 10).env("KEELGRAM_LINKS", "verbs,tcp")
    };
    burst(&Hosts::verbs_only(site), prepare)
}

fn a_plain_user_has_enough_locked_memory(site: Site) {
    let sent = burst_within(site, 8192);
    assert_eq!((sent.counter("tx_tcp"), sent.stderr.as_str()), (0, ""), "{sent}");
}

fn a_small_limit_shrinks_the_pools_and_says_so(site: Site) {
    let sent = burst_within(site, 1024);
    sent.assert_printed("the locked-memory limit (ulimit -l) shrinks");
    assert_eq!(sent.counter("tx_tcp"), 0, "{sent}");
}

fn a_tiny_limit_means_tcp_and_says_so(site: Site) {
    for limit in [64, 16] {
        let sent = burst_within(site, limit);
        sent.assert_printed(&format!("the locked-memory limit (ulimit -l) is {limit} KiB"));
        assert_eq!((sent.counter("tx_verbs"), sent.stderr.lines().count()), (0, 1), "{sent}");
    }
}

fn all_eight_rds_tests_of_cpython_pass(site: Site) {
    let runner = repository("abi-tests/programs/cpython_suite.py");
    let suite = Hosts::verbs_only(site).on_a(PYTHON).arg("-B").arg(runner).arg("rds");
    let output = suite.deadline(Duration::from_secs(300)).succeed();
    assert_eq!((output.field("passed"), output.field("other")), (8, 0), "{output}");
    assert!(output.counter("tx_verbs") >= 5 && output.counter("tx_shm") == 0, "{output}");
}

/// Each case takes seconds under emulation, so all of them run only with `ABI_GUEST_PROBE='*'`.
fn the_udp_probe_matches(site: Site) {
    let cases = env::var("ABI_GUEST_PROBE").unwrap_or(SOME_PROBE_CASES.into());
    let probe = Host::current().python("abi-tests/probes/udp_probe.py");
    let probe = probe.args(cases.split_whitespace().map(|case| format!("--only={case}")));
    let probe = probe.arg("--check").arg(repository("abi-tests/probes/udp.expected"));
    let probe = probe.routed("47000-47999").env("KEELGRAM_LINKS", "verbs");
    let probe = probe.env("KEELGRAM_RAILS", site.a.to_string());
    let output = probe.deadline(Duration::from_secs(3000)).run();
    // That case kills a sender whose datagram still waits for a session.
    let mut failed = output.stdout.lines().filter_map(|line| line.strip_suffix(':'));
    assert!(failed.all(|case| case == "sender_exits_at_once"), "{output}");
    output.assert_printed(" passed, ");
    print!("({}) ", output.stdout.lines().last().unwrap_or_default());
    assert!(output.counter("tx_verbs") > 0 && output.counter("tx_shm") == 0, "{output}");
}

fn without_rdma_core_tcp_is_used_and_the_log_says_why(site: Site) {
    let library = Host::current().sh("realpath /usr/lib/*/librdmacm.so.1");
    let _fault = Fault::unreadable(&Host::current(), library.trim());
    let sent = burst(&Hosts::verbs_only(site), |it| it.env("KEELGRAM_LINKS", "verbs,tcp"));
    sent.assert_printed("install rdma-core");
    assert_eq!(sent.counter("tx_verbs"), 0, "{sent}");
}

fn rxe_setup_makes_a_usable_device(site: Site) {
    let setup = || Host::current().command(repository("scripts/rxe-setup"));
    let has_device = || link::devices().iter().any(|device| device.name == "rxe_keelgram0");
    setup().succeed();
    assert!(has_device());
    let address = Ipv4Addr::new(192, 0, 2, 1).into();
    the_rds_example_works(Site { a: address, b: address, ..site });
    setup().arg("--remove").succeed();
    assert!(!has_device());
    // What these tests would use on a machine that has devices.
    the_rds_example_works(Site::own_device().expect("a device"));
}
