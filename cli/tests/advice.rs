//! What the command says of sockets that drop, of programs that are not routed and of the packet
//! filter.

mod common;

use common::{KEELGRAM, inner_pid, json_of, keelgram, plain_script, udp_script};
use harness::{Host, NOBODY, build_c, installed, other_users, require};
use serde_json::Value;

fn warnings(host: &Host, flags: &str, topic: &str) -> Vec<Value> {
    let report = json_of(keelgram(host, "doctor").words(flags));
    let findings = report["findings"].as_array().unwrap().iter();
    let on_topic: Vec<_> = findings.filter(|it| it["topic"] == topic).collect();
    assert!(!on_topic.is_empty() && !report.to_string().contains("not checked: "), "{report}");
    on_topic.into_iter().filter(|it| it["status"] == "warning").cloned().collect()
}

fn text<'a>(finding: &'a Value, field: &str) -> &'a str {
    finding[field].as_str().unwrap()
}

#[test]
fn the_command_for_a_socket_that_drops_gets_it_routed() {
    let host = require!(Host::new());
    let collect = "s = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM); s.bind(('::1', 5000))
print(\"it's $ready; ready\"); sys.stdin.read()";
    let burst = "s = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
for _ in range(700): s.sendto(b'x' * 1000, ('::1', 5000))";
    let collector = plain_script(&host, collect).spawn().ready();
    assert_eq!(warnings(&host, "", "drops"), [] as [Value; 0]);
    plain_script(&host, burst).succeed();
    let dropped = host.kernel_udp().dropped;
    let [finding] = &warnings(&host, "", "drops")[..] else { panic!("one socket drops") };
    let detail = text(finding, "detail");
    assert!(detail.starts_with("[::1]:5000 (/usr/bin/python3, pid "), "{detail}");
    assert!(detail.contains(&format!("dropped {dropped} datagrams")), "{detail}");
    drop(collector);

    let command = text(finding, "remedy").split('`').nth(1).unwrap();
    let collector = host.shell(&command.replacen("keelgram", KEELGRAM, 1)).spawn();
    collector.wait_for("it's $ready; ready");
    assert_eq!(udp_script(&host, burst).succeed().counter("tx_shm"), 700);
    assert_eq!(warnings(&host, "", "drops"), [] as [Value; 0]);
    plain_script(&host, burst).succeed();
    assert!(text(&warnings(&host, "", "drops")[0], "remedy").contains("these senders are not"));
}

#[test]
fn a_program_that_cannot_be_routed_gets_other_advice() {
    let host = require!(Host::new());
    let program = build_c("cli/tests/programs/deaf.c", "static-deaf", &["-static"]);
    let deaf = host.command(program).routed(5000).spawn().listening("udp", 5000);
    plain_script(&host, "for _ in range(700): s.sendto(b'x' * 1000, ('127.0.0.1', 5000))")
        .succeed();
    let found = warnings(&host, "", "drops");
    let remedy = text(&found[0], "remedy");
    assert!(remedy.contains("net.core.rmem_max") && !remedy.contains("keelgram run"), "{remedy}");
    keelgram(&host, "stat").arg(inner_pid(&deaf)).succeed().assert_printed("statically linked");
}

#[test]
fn stat_says_why_a_process_is_not_routed() {
    let host = require!(other_users().and(Host::new()));
    let idle = "print('ready'); sys.stdin.read()";
    let bind = &format!("s.bind(('127.0.0.1', 2055)); {idle}");
    for (command, cause) in [
        (plain_script(&host, bind), "has not loaded the library"),
        (udp_script(&host, idle), "holds no bound UDP socket"),
        (udp_script(&host, bind), "KEELGRAM_UDP_PORTS does not list 2055."),
        (udp_script(&host, bind).env("KEELGRAM_UDP_PORT", "2055"), "mean KEELGRAM_UDP_PORTS?"),
        (plain_script(&host, bind).routed("2055;514"), "\"2055;514\" is not valid"),
    ] {
        let process = command.spawn().ready();
        let stat = keelgram(&host, "stat").arg(inner_pid(&process));
        stat.clone().succeed().assert_printed(cause);
        stat.user(NOBODY).succeed().assert_printed("only root can tell");
    }
    keelgram(&host, "stat 99999").succeed().assert_printed("it is not running");
}

/// Each rule, alone in its chain, with whether datagrams routed on port 5000 would bypass it.
fn assert_bypassed(host: &Host, rules: &[(&str, bool)], add: impl Fn(&str, &str) -> String) {
    let chain = |index| format!("chain{index}x");
    rules
        .iter()
        .enumerate()
        .for_each(|(index, (rule, _))| drop(host.sh(&add(&chain(index), rule))));
    let found = warnings(host, "--udp-ports 5000", "packet filter");
    for (index, (rule, is_bypassed)) in rules.iter().enumerate() {
        let naming = found.iter().filter(|it| text(it, "detail").contains(&chain(index)));
        assert_eq!(naming.count(), usize::from(*is_bypassed), "{rule}: {found:#?}");
    }
}

#[test]
fn nftables_rules_that_routing_would_bypass_are_named() {
    let host = require!(installed(&["nft"]).and(Host::new()));
    host.sh("nft 'table inet wall { set closed { type inet_service; elements = { 7, 5000 }; }
                                    set other { type inet_service; elements = { 7 }; }; }'");
    let rules = [
        ("udp dport 5000 drop", true),
        ("udp sport 4000-6000 limit rate over 5/second drop", true),
        ("ip saddr 10.0.0.5 udp dport { 53, 4990-5010 } accept", true),
        ("meta l4proto { tcp, udp } th dport @closed reject", true),
        ("ip saddr . udp dport { 10.0.0.5 . 5000 } accept", true),
        ("udp dport vmap { 53 : accept, 5000 : drop }", true),
        ("udp dport != 53 drop", true),
        ("udp dport > 1023 drop", true),
        ("ip protocol udp drop", true),
        ("udp dport 5000 ct state new counter accept", false),
        ("udp dport 5001 drop", false),
        ("udp dport != 5000 drop", false),
        ("udp dport @other drop", false),
        ("tcp dport 5000 drop", false),
        ("meta l4proto tcp th dport 5000 drop", false),
        ("ct state established accept", false),
    ];
    assert_bypassed(&host, &rules, |chain, rule| {
        format!("nft 'add chain inet wall {chain}; add rule inet wall {chain} {rule}'")
    });

    // With no settings, the ports are those of the programs that run.
    let bind = "s.bind(('0.0.0.0', 5001)); print('ready'); sys.stdin.read()";
    let _server = udp_script(&host, bind).spawn().ready();
    let found = warnings(&host, "", "packet filter");
    assert!(found.iter().any(|it| text(it, "detail").contains("chain10x")), "{found:#?}");
}

#[test]
fn iptables_rules_that_routing_would_bypass_are_named_once() {
    let host = require!(installed(&["iptables"]).and(Host::new()));
    let rules = [
        ("-p udp --dport 5000 -j DROP", true),
        ("-p udp -s 10.0.0.5 --dport 4000:6000 -j ACCEPT", true),
        ("-p udp ! --dport 53 -j DROP", true),
        ("-p udp -j DROP", true),
        ("-p udp --dport 5000 -j ACCEPT", false),
        ("-p udp --dport 5001 -j DROP", false),
        ("-p tcp --dport 5000 -j DROP", false),
    ];
    assert_bypassed(&host, &rules, |chain, rule| {
        format!("iptables -N {chain}; iptables -A {chain} {rule}")
    });
}
