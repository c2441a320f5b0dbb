//! Many peers at once over verbs, as a plain user under the usual locked-memory limit.

use harness::{Command, NOBODY};

use crate::lab::{Fault, Site};
use crate::over_verbs::device_counter;
use crate::stream::{Hosts, engine_of};
use crate::{Case, cases};

pub const CASES: &[Case<Site>] = cases![
    eight_senders_never_find_the_receiver_not_ready,
    two_dozen_new_senders_lose_nothing,
    a_hundred_sessions_fit_in_8_mib_on_a_connectx,
    sessions_outgrow_a_completion_queue_that_cannot_be_resized,
];

fn plain(command: Command) -> Command {
    command.user(NOBODY).locked_memory(8 << 20)
}

fn eight_senders_never_find_the_receiver_not_ready(site: Site) {
    let hosts = Hosts::verbs_only(site);
    let refusals = || {
        device_counter(&["hw_counters/send_rnr_err"])
            + device_counter(&["hw_counters/rcvd_rnr_err"])
    };
    let before = refusals();
    let sink = plain(hosts.python(Hosts::on_b)).words(format!("sink {} 8", site.b)).spawn().ready();
    let count = harness::knob("ABI_FAN_IN", 300);
    let sender = |number: usize| {
        let sizes = ["--min-size 64", "--min-size 16 --max-size 65507"][number % 2];
        plain(hosts.sender("")).words(format!("--count {count} {sizes}")).spawn()
    };
    for sender in (0..8).map(sender).collect::<Vec<_>>() {
        let sent = sender.succeed();
        assert_eq!((sent.counter("tx_verbs"), sent.counter("failovers")), (count + 1, 0), "{sent}");
    }
    assert_eq!(sink.succeed().field("received"), 8 * count);
    assert_eq!(refusals(), before);
}

/// They start at once, so discovery and handshakes take longer than their usual time.
fn two_dozen_new_senders_lose_nothing(site: Site) {
    const SENDERS: u64 = 24;
    let hosts = Hosts::verbs_only(site).with_tcp();
    let sink =
        hosts.python(Hosts::on_b).words(format!("sink {} {SENDERS}", site.b)).spawn().ready();
    // One shell starts them, which is quicker than they can finish.
    let sender = format!(
        "{} send --bind {}:0 --to {}:5000 --count 200 --rate 200",
        harness::example("numbered_stream").display(),
        site.a,
        site.b
    );
    let crowd = format!("for _ in $(seq {SENDERS}); do {sender} & done; wait");
    let sent = hosts.on_a("sh").args(["-c", &crowd]).succeed();
    let received = sink.succeed();
    assert_eq!(received.field("received"), SENDERS * 200, "{sent}");
    let counts = ["tx_verbs", "tx_tcp"].map(|name| sent.counter(name));
    print!("({counts:?} by verbs and by TCP) ");
    assert_eq!(counts.iter().sum::<u64>(), SENDERS * 201, "{sent}");
}

/// Each source address makes a session of its own. Returns the KiB that each end has locked.
fn sessions(site: Site, profile: &'static str, count: usize) -> [u64; 2] {
    let hosts = Hosts::verbs_only(site).with_profile(profile);
    let sources: Vec<_> = (0..count).map(|number| format!("10.77.1.{}", 100 + number)).collect();
    let _addresses = Fault::extra_addresses(&hosts.a, &sources);
    let server = plain(hosts.python(Hosts::on_b)).words(format!("echo {}", site.b)).spawn().ready();
    let client = plain(hosts.python(Hosts::on_a)).words(format!("call {}", site.b));
    let client = client.args(&sources).deadline(5 * harness::PATIENCE).spawn();
    client.wait_for("round 1 done");
    let locked = [&client, &server].map(|end| {
        let open = || {
            engine_of(end).map_or(0, |it| it.sessions.iter().filter(|it| it.link.is_some()).count())
        };
        harness::wait_until("every session is listed", || open() == count);
        end.proc_status("VmPin")
    });
    for end in [client.succeed(), server.succeed()] {
        let counts = (end.counter("tx_verbs"), end.counter("failovers"), end.stderr.as_str());
        assert_eq!(counts, (2 * count as u64, 0, ""), "{end}");
    }
    locked
}

fn a_hundred_sessions_fit_in_8_mib_on_a_connectx(site: Site) {
    let locked = sessions(site, "connectx", 100);
    print!("({locked:?} KiB locked) ");
    // Each of 200 queue pairs pins 12 KiB, or the profile is not at work.
    assert!(locked.iter().all(|size| (4000..=8192).contains(size)));
}

fn sessions_outgrow_a_completion_queue_that_cannot_be_resized(site: Site) {
    sessions(site, "broadcom", 12);
}
