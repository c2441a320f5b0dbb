//! `keelgram stat`, `ping` and `doctor` against real processes and hosts.

mod common;

use std::collections::HashSet;
use std::fs;

use common::keelgram;
use harness::{
    Command, Host, NOBODY, PYTHON, Process, Signal, other_users, repository, require, wait_until,
};
use keelgram_ops::stats::Counter;
use serde_json::{Value, json};

fn json_of(command: Command) -> Value {
    let output = command.arg("--json").run();
    serde_json::from_str(&output.stdout).unwrap_or_else(|error| panic!("{error}: {output}"))
}

/// A program that has run `script` on a routed UDP socket `s`, and waits.
fn holder(host: &Host, script: &str) -> Command {
    let start = "import socket, sys; s = socket.socket(type=socket.SOCK_DGRAM)";
    let whole = format!("{start}\n{script}\nprint('ready', flush=True); sys.stdin.read()");
    host.command(PYTHON).args(["-Sc", &whole]).routed("5000-5001")
}

/// Sends itself five datagrams, reads two, and sends one to a port that nobody holds.
const TALK_TO_ITSELF: &str = "s.bind(('127.0.0.1', 5000))
open('/proc/self/comm', 'w').write('a\"\\n\\x1b\\\\')
for _ in range(5): s.sendto(b'x' * 100, ('127.0.0.1', 5000))
s.recv(100); s.recv(100); s.sendto(b'', ('127.0.0.1', 5001))";

fn listener(host: &Host, flags: &str) -> Process {
    let process = keelgram(host, "ping --listen").words(flags).spawn();
    process.wait_for("Answering pings");
    process
}

#[test]
fn stat_reads_a_stopped_process() {
    let host = require!(Host::new());
    keelgram(&host, "stat").succeed().assert_printed("No process");
    let program = holder(&host, TALK_TO_ITSELF).spawn().ready();
    program.signal(Signal::STOP);

    let report = json_of(keelgram(&host, "stat"));
    let process = &report["processes"][0];
    assert_eq!(process["name"], "a\"\n\x1b\\", "{report}");
    assert_eq!([&process["counters"]["tx_shm"], &process["counters"]["rx_shm"]], [5, 2]);
    assert_eq!(process["sockets"][0]["address"], "127.0.0.1:5000");
    assert_eq!(process["sockets"][0]["queued_datagrams"], 3);
    assert_eq!(json_of(keelgram(&host, "stat 1")), json!({"processes": []}));
    keelgram(&host, "stat 1").succeed().assert_printed("Process 1 has no routed socket");

    let text = keelgram(&host, "stat").succeed();
    text.assert_printed("sent      shm 5").assert_printed("fallback_no_socket 1");
    assert!(!text.stdout.contains('\x1b'), "{text}");

    let metrics = keelgram(&host, "stat --prometheus").succeed();
    let labels = format!(r#"{{pid="{}",name="a\"\\n\\u{{1b}}\\"}}"#, process["pid"]);
    metrics.assert_printed(&format!("\nkeelgram_tx_shm_total{labels} 5\n"));
    let mut series = HashSet::new();
    for line in metrics.stdout.lines().filter(|line| !line.starts_with('#')) {
        let (name, value) = line.rsplit_once(' ').unwrap();
        assert!(value.parse::<u64>().is_ok() && series.insert(name), "{line}");
    }
}

#[test]
fn stat_shows_a_user_only_their_own() {
    require!(other_users());
    let host = require!(Host::new());
    let _theirs = holder(&host, TALK_TO_ITSELF).spawn().ready();
    let _own = holder(&host, "s.bind(('127.0.0.1', 5001))").user(NOBODY).spawn().ready();
    let users = |command| {
        let report = json_of(command);
        report["processes"]
            .as_array()
            .unwrap()
            .iter()
            .map(|each| each["user"].clone())
            .collect::<Vec<_>>()
    };
    assert_eq!(users(keelgram(&host, "stat").user(NOBODY)), [NOBODY]);
    assert_eq!(users(keelgram(&host, "stat")), [0, NOBODY]);
}

#[test]
fn stat_watches_rates_sessions_and_a_failover() {
    let (a, b) = require!(Host::pair(2));
    let stream = |host: &Host| host.command(harness::example("numbered_stream")).routed("5000");
    let _receiver = stream(&b).words("receive --bind 10.77.1.2:5000").spawn().ready();
    let _sender = stream(&a).words("send --to 10.77.1.2:5000 --rate 500 --seconds 60").spawn();
    let session = || json_of(keelgram(&a, "stat"))["processes"][0]["sessions"][0].clone();
    wait_until("a session is up", || session()["link"] == "tcp");
    assert_eq!([&session()["rail"], &session()["peer"]], ["10.77.1.1", "10.77.1.2"]);

    let watched = keelgram(&a, "stat --watch --interval 0.3 --count 3 --json").succeed();
    let rate = |line| {
        serde_json::from_str::<Value>(line).unwrap()["processes"][0]["rates"]["tx_pkts"].as_u64()
    };
    let rates: Vec<_> = watched.stdout.lines().map(rate).collect();
    assert!(rates.len() == 3 && rates.iter().any(|rate| *rate > Some(0)), "{watched}");

    b.sh("ip link set b1 down");
    wait_until("the session has moved", || {
        session()["rail"] == "10.77.2.1" && session()["failovers"] != 0
    });
}

#[test]
fn ping_tells_the_rails_apart() {
    let (a, b) = require!(Host::pair(2));
    let silent = keelgram(&a, "ping 10.77.1.2 -W 100ms").run();
    assert_eq!(silent.status.code(), Some(1));
    silent.assert_printed("0/10").assert_printed("keelgram ping --listen");

    let _listener = listener(&b, "");
    let replies = |arguments| {
        let report = json_of(keelgram(&a, "ping -c 3").words(arguments));
        let path = |path: &Value| json!([path["interface"], path["link"], path["answered"]]);
        report["paths"].as_array().unwrap().iter().map(path).collect::<Value>()
    };
    for host in ["10.77.1.2 -W 10", "fd77:2::2 -W 10"] {
        assert_eq!(replies(host), json!([["a1", "tcp", 3], ["a2", "tcp", 3]]));
    }
    assert_eq!(replies("127.0.0.1"), json!([["local", "shm", 3]]));
    b.sh("ip link set b2 down");
    assert_eq!(replies("10.77.1.2"), json!([["a1", "tcp", 3], ["a2", "tcp", 0]]));
    keelgram(&a, "ping 10.77.1.2 --peers 10.77.2.0/24").run().assert_printed("is not a peer");
}

#[test]
fn a_refusal_is_named_once_by_ping_and_doctor_and_counted_by_stat() {
    let (a, b) = require!(Host::pair(1));
    b.write("key", "sixteen bytes or more");
    let keyed = listener(&b, "--key-file key");
    for command in ["ping", "doctor"] {
        let output = keelgram(&a, command).arg("10.77.1.2").env("KEELGRAM_TYPO", "1").run();
        let causes = format!("{}{}", output.stdout, output.stderr)
            .matches("the same KEELGRAM_KEY_FILE")
            .count();
        assert_eq!((output.status.code(), causes), (Some(1), 1), "{output}");
    }
    keelgram(&b, "stat").succeed().assert_printed("refused_key");
    drop(keyed);

    let _choosy = listener(&b, "--peers 10.77.9.0/24");
    keelgram(&a, "ping 10.77.1.2").run().assert_printed("KEELGRAM_PEERS");
    keelgram(&b, "stat").succeed().assert_printed("refused_not_a_peer");
}

#[test]
fn doctor_gives_each_fault_a_remedy() {
    let (a, b) = require!(Host::pair(1));
    let topics = |command: Command, status: &str| {
        let report = json_of(command);
        let findings = report["findings"].as_array().unwrap();
        assert!(findings.iter().all(|each| (each["status"] == "ok") == each["remedy"].is_null()));
        let chosen = findings.iter().filter(|each| each["status"] == status);
        chosen.map(|each| each["topic"].as_str().unwrap().to_owned()).collect::<Vec<_>>()
    };
    let doctor =
        |arguments| keelgram(&a, "doctor --udp-ports 5000 --links shm,tcp").words(arguments);
    assert_eq!(topics(doctor("--spin fast"), "problem"), ["settings"]);
    assert_eq!(topics(doctor("--rails a9"), "problem"), ["rails"]);
    assert_eq!(topics(doctor("10.77.1.2 -W 100ms"), "problem"), ["peer"]);
    assert_eq!(doctor("--rails a9").run().status.code(), Some(1));
    assert_eq!(topics(doctor("").env("KEELGRAM_RAIL", "a1"), "warning"), ["settings"]);

    let _listener = listener(&b, "");
    doctor("10.77.1.2 -W 10").succeed().assert_printed("10.77.1.2 answers over tcp from a1");

    let limited = a.command("setpriv").words("--bounding-set -ipc_lock prlimit --memlock=65536");
    let limited = limited.arg(common::KEELGRAM).words("doctor --links verbs");
    assert!(topics(limited, "problem").contains(&"locked memory".to_owned()));
}

#[test]
fn the_manual_lists_every_counter() {
    let page = fs::read_to_string(repository("docs/command.md")).unwrap();
    let (_, section) = page.split_once("\n## Counters\n").unwrap();
    let listed: HashSet<_> =
        section.lines().filter_map(|row| row.strip_prefix("| `")?.split('`').next()).collect();
    assert_eq!(listed, Counter::ALL.iter().map(|counter| counter.name()).collect());
}
