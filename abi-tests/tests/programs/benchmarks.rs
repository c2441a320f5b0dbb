//! Measuring tools. Their figures are not judged here, only that they work.

use harness::{Host, Output, Signal, installed, require, run_qperf};

use crate::{Stage, every_way};

/// The number that follows `label` in the output.
fn figure_after(output: &Output, label: &str) -> f64 {
    let after =
        output.stdout.rsplit_once(label).map(|(_, after)| after.trim_start_matches([' ', '=']));
    let number = after.and_then(|text| text.split([' ', ';', '\n']).next()?.parse().ok());
    number.unwrap_or_else(|| panic!("no figure after {label:?}: {output}"))
}

fn sockperf(stage: &Stage, waiting: &str) {
    stage.host.write("feed", "U:127.0.0.1:5000\n");
    let run = |mode: &str| {
        let server = stage.serve(&format!("sockperf server -f feed -F {waiting}")).spawn();
        let server = server.listening("udp", 5000);
        let client = stage.ask(&format!("sockperf {mode} -f feed -F {waiting} -t 1")).succeed();
        (client, server.stop(Signal::INT))
    };
    let (client, _) = run("ping-pong --mps 2000");
    assert!(figure_after(&client, "ReceivedMessages") > 0.0, "{client}");
    client.assert_printed(
        "# dropped messages = 0; # duplicated messages = 0; # out-of-order messages = 0",
    );

    let (client, server) =
        run(if stage.both_routed() { "throughput" } else { "throughput --mps 2000" });
    assert!(figure_after(&client, "Total of") > 0.0, "{client}");
    assert!(server.status.success() && figure_after(&server, "Total") > 0.0, "{server}");
}

#[test]
fn sockperf_with_recvfrom() {
    every_way(&["sockperf"], "5000", |stage| sockperf(stage, "recvfrom"));
}

#[test]
fn sockperf_with_select() {
    every_way(&["sockperf"], "5000", |stage| sockperf(stage, "select"));
}

#[test]
fn sockperf_with_poll() {
    every_way(&["sockperf"], "5000", |stage| sockperf(stage, "poll"));
}

#[test]
fn sockperf_with_epoll() {
    every_way(&["sockperf"], "5000", |stage| sockperf(stage, "epoll"));
}

#[test]
fn iperf3() {
    every_way(&["iperf3"], "5000-5002", |stage| {
        for (port, options) in [(5000, ""), (5001, "--reverse"), (5002, "--parallel 3")] {
            let server =
                stage.serve(&format!("iperf3 -s -1 -p {port}")).spawn().listening("tcp", port);
            let line =
                format!("iperf3 -c 127.0.0.1 -p {port} -u -b 5M -l 1200 -t 1 --json {options}");
            let client = stage.ask(&line).succeed();
            server.succeed();
            let report: serde_json::Value = serde_json::from_str(&client.stdout).expect("JSON");
            let total = &report["end"]["sum"];
            assert!(total["packets"].as_u64() > Some(0), "{client}");
            assert!(!stage.both_routed() || total["lost_packets"] == 0, "{client}");
        }
    });
}

#[test]
fn iperf2() {
    every_way(&["iperf"], "5000", |stage| {
        let _server = stage.serve("iperf -s -u -p 5000").spawn().listening("udp", 5000);
        let client = stage.ask("iperf -c 127.0.0.1 -u -p 5000 -b 5M -t 1").succeed();
        client.assert_printed("Server Report");
        if stage.both_routed() {
            client.assert_printed("(0%)");
        }
    });
}

/// Runs both RDS tests of qperf, and returns the client's output.
fn qperf(server: &Host, client: &Host, address: &str) -> Output {
    let client = client.command("qperf").arg(address).words("-t 1 -uu rds_lat rds_bw");
    let output = run_qperf(&server.command("qperf").preload(), &client.preload());
    assert!(
        figure_after(&output, " latency") > 0.0 && figure_after(&output, " bw") > 0.0,
        "{output}"
    );
    output
}

#[test]
fn qperf_over_rds_on_one_host() {
    require!(installed(&["qperf"]));
    let host = require!(Host::new());
    let output = qperf(&host, &host, "127.0.0.1");
    assert!(output.counter("tx_shm") > 100, "{output}");
}

#[test]
fn qperf_over_rds_between_hosts() {
    require!(installed(&["qperf"]));
    let (a, b) = require!(Host::pair(1));
    let output = qperf(&b, &a, "10.77.1.2");
    assert!(output.counter("tx_tcp") > 100, "{output}");
}
