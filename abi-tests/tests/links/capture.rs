//! `keelgram capture` over verbs. `cli/tests/capture.rs` has the other links.

use harness::{Signal, installed, profile_dir, require, wait_until};

use crate::lab::Site;
use crate::stream::Hosts;
use crate::{Case, cases};

pub const CASES: &[Case<Site>] = cases![tcpdump_decodes_a_dns_exchange];

fn tcpdump_decodes_a_dns_exchange(site: Site) {
    require!(installed(&["dnsmasq", "dig", "tcpdump"]));
    let (hosts, Site { a, b, .. }) = (Hosts::verbs_only(site), site);
    // tcpdump takes port 5353 for DNS.
    let server = hosts.on_b("dnsmasq").routed(5353).words(
        "--no-daemon --conf-file=/dev/null --no-resolv --no-hosts --port=5353 \
         --address=/keel.test/192.0.2.7",
    );
    let server = server.spawn();
    server.wait_for("started");
    let capture = hosts.b.command(profile_dir().join("keelgram")).words("capture -w pcapng");
    let capture = capture.arg(server.pid().to_string()).spawn();
    capture.wait_for("capturing from 1 process");

    let dig = format!("-r -b {a}#4053 @{b} -p 5353 +short +tries=1 +timeout=50 keel.test");
    let dig = hosts.on_a("dig").routed(5353).words(dig).succeed();
    assert_eq!((dig.stdout.as_str(), dig.counter("tx_verbs")), ("192.0.2.7\n", 1), "{dig}");
    let decoded = || hosts.b.sh("tcpdump -Z root -n -t -r - <pcapng");
    wait_until("the answer is written", || decoded().contains("192.0.2.7"));
    capture.stop(Signal::INT).assert_printed("2 datagrams captured, 0 missed");
    let decoded = decoded();
    let (query, answer) = decoded.split_once('\n').expect("two lines");
    assert!(query.starts_with(&format!("IP {a}.4053 > {b}.5353: ")), "{decoded}");
    assert!(query.contains("? keel.test. "), "{decoded}");
    assert!(answer.starts_with(&format!("IP {b}.5353 > {a}.4053: ")), "{decoded}");
}
