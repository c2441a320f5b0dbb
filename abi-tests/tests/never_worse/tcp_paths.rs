//! The TCP link on paths that lose some packets, or all large ones.

use harness::{Command, Host, MachineDelay, Output, Skip, installed, require, test_program};

use crate::PORTS;
use crate::faults::{drop_packets_above, filter, lose_one_in_a_hundred};
use crate::findings::{Finding, confirm, insist, several_at_once, suspect};

fn workload(host: &Host, words: &str) -> Command {
    host.command(test_program("workload")).words(words).arg("address=10.77.1.2").routed(PORTS)
}

/// Before Linux 6.15 a socket cannot ask to resend sooner than after 200 ms.
fn can_resend_soon() -> bool {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").expect("Linux");
    release.split('.').map_while(|part| part.parse().ok()).collect::<Vec<u32>>() >= vec![6, 15]
}

fn resend_slowly(a: &Host, b: &Host) {
    for (host, interface) in [(a, "a1"), (b, "b1")] {
        host.sh(&format!("ip route replace 10.77.1.0/24 dev {interface} rto_min 200ms"));
    }
}

struct Exchange {
    client: Output,
    server: Output,
    machine_delay_ms: u64,
    resends_soon: bool,
}

impl Exchange {
    fn counted(&self, prefix: &str) -> u64 {
        self.client.counter_sum(prefix) + self.server.counter_sum(prefix)
    }

    fn is_within(&self, field: &str, limit_ms: u64) -> Result<(), Finding> {
        let delay = self.client.field(field).max(self.server.field(field));
        eprintln!("{field}={delay}");
        suspect(delay <= limit_ms + 4 * self.machine_delay_ms, format!("{field}={delay}"))
    }
}

/// Requires a session to carry all that a client with these options sends, and `check` to pass,
/// both where the kernel resends soon and where it does not.
fn assert_carried(
    fault: impl Fn(&Host, &Host) + Sync,
    options: &str,
    check: impl Fn(&Exchange) -> Result<(), Finding> + Sync,
) {
    let attempt = |is_slow: bool| -> Result<_, Skip> {
        installed(&["nft"])?;
        let (a, b) = Host::pair(1)?;
        if is_slow {
            resend_slowly(&a, &b);
        }
        fault(&a, &b);
        let server = workload(&b, "serve").spawn().ready();
        let machine = MachineDelay::watch();
        let client = workload(&a, "ask").words(options).succeed();
        let run = Exchange {
            client,
            server: server.succeed(),
            machine_delay_ms: machine.longest_ms(),
            resends_soon: !is_slow && can_resend_soon(),
        };
        let (client, server) = (&run.client, &run.server);
        let is_whole = server.field("crowd_received") == client.field("sent")
            && client.field("crowd_received")
                == server.counter("tx_tcp") + server.counter_sum("lost_");
        let verdict =
            insist(client.field("disordered") + server.field("disordered") == 0, "disorder")
                .and_then(|()| suspect(run.counted("fallback_") == 0, "the kernel carried some"))
                .and_then(|()| insist(is_whole, "some did not arrive"))
                .and_then(|()| check(&run));
        Ok((verdict, format!("resending slowly: {is_slow}\n{client}\n{server}")))
    };
    let found = require!(several_at_once(2, 2, |at| confirm(|| attempt(at == 1))));
    assert!(found.is_empty(), "{}", found.join("\n\n"));
}

/// The limits are for a kernel that resends soon, and for one that does not.
fn assert_loss_is_ridden_out(options: &str, p99_ms: [u64; 2]) {
    assert_carried(lose_one_in_a_hundred, options, |run| {
        insist(run.counted("failovers") == 0, "a failover")?;
        run.is_within("crowd_p99_ms", p99_ms[usize::from(!run.resends_soon)])
    });
}

#[test]
fn one_percent_loss_fails_no_idle_session() {
    // Each client is a session, which carries little but heartbeats.
    assert_loss_is_ridden_out("clients=4 rate=1 count=5 replies=1", [1000; 2]);
}

#[test]
fn one_percent_loss_fails_no_conversation() {
    assert_loss_is_ridden_out("clients=3 rate=2000 count=1500 replies=1 window=1", [30, 80]);
}

#[test]
fn one_percent_loss_fails_no_stream() {
    assert_loss_is_ridden_out("clients=2 rate=5000 count=15000 size=1200", [30, 450]);
}

#[test]
fn a_connection_that_loses_a_segment_again_and_again_is_kept() {
    // Only a datagram has zeros so far in. The first three are dropped.
    let fault = |_: &Host, server: &Host| {
        filter(server, "meta l4proto tcp @th,4000,32 0 numgen inc mod 100000 < 3 drop");
    };
    assert_carried(fault, "rate=2 count=3 size=1000", |run| {
        insist(run.counted("failovers") == 0, "a failover")
    });
}

#[test]
fn a_lost_syn_is_soon_made_up_for() {
    let fault =
        |_: &Host, server: &Host| filter(server, "tcp flags syn numgen inc mod 100000 0 drop");
    assert_carried(fault, "count=10", |run| run.is_within("crowd_worst_ms", 250));
}

#[test]
fn small_segments_pass_a_black_hole() {
    // Bursts of small datagrams make large segments: from the client, and then from the server.
    for options in ["rate=20000 count=4000 size=200", "rate=50 count=30 size=200 replies=100"] {
        for (mtu, largest, steps) in [(9000, 1500, 1), (1500, 1280, 1), (1500, 576, 2)] {
            assert_carried(
                |a, b| drop_packets_above(largest, mtu, a, b),
                options,
                |run| {
                    let log = format!("{}{}", run.client.stderr, run.server.stderr);
                    suspect(log.contains("check its MTU"), "the log does not say why")?;
                    run.is_within("crowd_worst_ms", 300 * steps)
                },
            );
        }
    }
}
