//! `keelgram capture` against real programs, read back by tcpdump. `abi-tests/tests/links` has the
//! case for verbs.

mod common;

use std::time::{SystemTime, UNIX_EPOCH};
use std::{fs, thread};

use common::{KEELGRAM, inner_pid, keelgram, udp_script};
use harness::{
    Command, Host, NOBODY, Output, Process, Signal, example, installed, other_users, require,
    wait_until,
};
use keelgram_ops::stats::tap::LEASE;

const DNSMASQ: &str = "--keep-in-foreground --conf-file=/dev/null --no-resolv --no-hosts \
    --pid-file --log-facility=/dev/null --port=53 --address=/keel.test/192.0.2.7";

/// Sends each line of its input to the port that the line starts with.
const SEND_LINES: &str = "s.bind(('127.0.0.1', 5001)); print('ready')
for line in sys.stdin: s.sendto(line.encode(), ('127.0.0.1', int(line[:4]))); print('sent', line)";

fn host() -> Result<Host, harness::Skip> {
    installed(&["tcpdump"]).and(Host::new())
}

fn start(capture: Command) -> Process {
    let process = capture.spawn();
    process.wait_for("capturing from");
    process
}

fn tcpdump(host: &Host, flags: &str) -> Vec<String> {
    host.sh(&format!("tcpdump -Z root -n {flags} -r - <pcapng")).lines().map(Into::into).collect()
}

/// How many datagrams a capture says that it captured, and missed.
fn totals(capture: &Output) -> (u64, u64) {
    let words = capture.stderr.lines().last().unwrap_or_default().split(' ');
    let numbers: Vec<_> = words.filter_map(|word| word.parse().ok()).collect();
    assert!(capture.status.success() && numbers.len() == 2, "{capture}");
    (numbers[0], numbers[1])
}

fn has_ring(process: &Process) -> bool {
    fs::read_to_string(format!("/proc/{}/maps", process.pid())).unwrap().contains("keelgram-tap")
}

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64()
}

fn time_of(line: &str) -> f64 {
    line.split(' ').next().unwrap().parse().unwrap()
}

/// `ends` are the client's address and the server's, for each family.
fn tcpdump_decodes_dns(client: &Host, server: &Host, ends: [(&str, &str); 2], link: &str) {
    let dnsmasq = server.command("dnsmasq").words(DNSMASQ).routed(53).spawn().listening("udp", 53);
    wait_until("it has given up root", || dnsmasq.proc_status("Uid") != 0);
    let capture = keelgram(server, "capture --port 53 --write pcapng").arg(inner_pid(&dnsmasq));
    let (capture, began) = (start(capture), now());
    for (from, to) in ends {
        let dig = format!("-r -b {from}#4053 @{to} +short +tries=1 +timeout=30 keel.test");
        let dig = client.command("dig").words(dig).routed(53).succeed();
        assert_eq!((dig.stdout.as_str(), dig.counter(link)), ("192.0.2.7\n", 1), "{dig}");
    }
    let ended = now();
    assert_eq!(totals(&capture.stop(Signal::INT)), (4, 0));

    let lines = tcpdump(server, "-tt");
    for ((from, to), [query, answer]) in ends.iter().zip(lines.as_chunks().0) {
        assert!(query.contains(&format!(" {from}.4053 > {to}.53: ")), "{query}");
        assert!(answer.contains(&format!(" {to}.53 > {from}.4053: ")), "{answer}");
        assert!(query.contains(" A? keel.test. ") && answer.contains(" A 192.0.2.7 "), "{lines:?}");
    }
    let times = lines.iter().map(|line| time_of(line));
    assert!([began].into_iter().chain(times).chain([ended]).is_sorted(), "{began} {lines:?}");
    let checked = tcpdump(server, "-vv").concat();
    // With the space, since the query's random cookie is printed in hexadecimal.
    assert!(checked.matches("udp sum ok").count() == 4 && !checked.contains("bad "), "{checked}");
}

#[test]
fn dns_through_shared_memory() {
    let host = require!(other_users().and(installed(&["dnsmasq", "dig"])).and(host()));
    tcpdump_decodes_dns(&host, &host, [("127.0.0.3", "127.0.0.2"), ("::1", "::1")], "tx_shm");
}

#[test]
fn dns_over_tcp() {
    require!(other_users().and(installed(&["dnsmasq", "dig", "tcpdump"])));
    let (a, b) = require!(Host::pair(1));
    tcpdump_decodes_dns(&a, &b, [("10.77.1.1", "10.77.1.2"), ("fd77:1::1", "fd77:1::2")], "tx_tcp");
}

#[test]
fn a_datagram_between_two_captured_programs_appears_once() {
    let host = require!(host());
    let read = "s.bind(('127.0.0.1', 5000)); print('ready')\nwhile True: print(s.recv(9))";
    let receiver = udp_script(&host, read).spawn().ready();
    let sender = udp_script(&host, SEND_LINES).spawn().ready();
    let pipe = format!("{KEELGRAM} capture -p 53,4990:5000 -c 4 -w - | tcpdump -Z root -n -A -r -");
    let [piped, whole] = [host.shell(&pipe), keelgram(&host, "capture -w pcapng")].map(start);
    sender.input("5001 aside\n5000 same\n5000 same\n5000 same\n5000 last\n5000 late\n");
    receiver.wait_for("late");
    let piped = piped.succeed().stdout;
    let counts = ["same", "last", "aside", "late"].map(|word| piped.matches(word).count());
    assert_eq!(counts, [3, 1, 0, 0], "{piped}");
    whole.signal(Signal::INT);
    assert_eq!(totals(&whole.stop(Signal::TERM)), (6, 0));
    assert_eq!(host.sh("stat --format %a pcapng"), "600\n");
    host.assert_kernel_bypassed();
}

#[test]
fn a_datagram_that_is_read_late_has_the_time_of_its_arrival() {
    let host = require!(host());
    let read = "s.bind(('127.0.0.1', 5000)); print('ready')
for line in sys.stdin: print(s.recv(99))";
    let receiver = udp_script(&host, read).spawn().ready();
    let sender = udp_script(&host, SEND_LINES).spawn().ready();
    // After these the sender writes straight into the inbox.
    for word in ["one", "two", "three"] {
        sender.input(&format!("5000 {word}\n"));
        receiver.input("\n");
        receiver.wait_for(word);
    }
    let capture = start(keelgram(&host, "capture -c 1 -w pcapng").arg(inner_pid(&receiver)));
    let before = now();
    sender.input("5000 four\n");
    sender.wait_for("four");
    let after = now();
    receiver.input("\n");
    capture.succeed();
    assert!((before..after).contains(&time_of(&tcpdump(&host, "-tt")[0])));
}

#[test]
fn joined_segments_long_rds_messages_and_a_program_that_starts_later_are_captured() {
    let host = require!(host());
    let capture = start(keelgram(&host, "capture -w pcapng"));
    let script = "s.bind(('127.0.0.1', 5000)); s.setsockopt(17, 104, 1); s.setsockopt(17, 103, 100)
r = socket.socket(21, socket.SOCK_SEQPACKET); r.bind(('127.0.0.1', 4000))
def send(line): s.sendto(b'x' * int(line), ('127.0.0.1', 5000)); s.recv(999); print('sent', line)
print('ready')
for line in iter(input, 'rds'): send(line)
r.sendto(b'x' * 70000, ('127.0.0.1', 4000)); print('done'); sys.stdin.read()";
    let program = udp_script(&host, script).spawn().ready();
    wait_until("the capture has found it", || {
        program.input("0\n");
        has_ring(&program)
    });
    program.input("250\nrds\n");
    program.wait_for("done");
    totals(&capture.stop(Signal::INT));
    let lines = tcpdump(&host, "-q");
    let lengths = lines.iter().filter_map(|line| line.rsplit(' ').next()).filter(|&it| it != "0");
    assert_eq!(lengths.collect::<Vec<_>>(), ["100", "100", "50", "65507"], "{lines:?}");
}

#[test]
fn a_forked_daemons_first_datagram_is_captured() {
    let host = require!(host());
    let daemon = "import os, select; s.bind(('127.0.0.1', 5000))
if os.fork(): os.wait()
else: select.select([s], [], [], 0.01); print('ready'); s.recv(99); sys.stdin.read()";
    let _daemon = udp_script(&host, daemon).spawn().ready();
    let capture = keelgram(&host, "capture -c 1 -w pcapng").spawn();
    capture.wait_for("capturing from 2 processes");
    udp_script(&host, "s.sendto(b'first', ('127.0.0.1', 5000))").succeed();
    capture.succeed();
    assert!(tcpdump(&host, "-A").concat().contains("first"));
}

#[test]
fn another_user_is_refused_and_sees_nothing() {
    let host = require!(other_users().and(host()));
    let theirs = udp_script(&host, SEND_LINES).user(1234).spawn().ready();
    let named = keelgram(&host, "capture -c 1 -w pcapng").arg(inner_pid(&theirs));
    let refusal = named.clone().user(NOBODY).run();
    assert_eq!(refusal.assert_printed("only root and its own user").status.code(), Some(1));
    assert!(!host.scratch().join("pcapng").exists());

    let stranger = start(keelgram(&host, "capture -w -").user(NOBODY));
    let owner = start(named.user(1234));
    theirs.input("5001 secret\n");
    assert_eq!(totals(&owner.succeed()), (1, 0));
    assert_eq!(totals(&stranger.stop(Signal::INT)), (0, 0));
}

#[test]
fn bad_requests_name_their_cause() {
    let host = require!(Host::new());
    for (arguments, status, cause) in [
        ("capture 99999 -w pcapng", 1, "no process 99999"),
        ("capture -w missing/pcapng", 1, "cannot write to \"missing/pcapng\": No such file"),
        ("capture -w /dev/full", 1, "No space left"),
        ("capture -p 0 -w -", 2, "--port"),
        ("capture", 2, "--write"),
    ] {
        let output = keelgram(&host, arguments).run();
        assert_eq!(output.assert_printed(cause).status.code(), Some(status), "{output}");
    }
}

#[test]
fn what_a_stopped_capture_misses_is_counted_exactly() {
    let host = require!(host());
    let script = "s.bind(('127.0.0.1', 5000)); print('ready')
for line in sys.stdin:
    for _ in range(int(line)): s.sendto(b'x' * 1000, ('127.0.0.1', 5001))
    print('sent', line)";
    let drain = "s.bind(('127.0.0.1', 5001)); print('ready')\nwhile True: s.recv(1)";
    let _receiver = udp_script(&host, drain).spawn().ready();
    let sender = udp_script(&host, script).spawn().ready();
    let send = |count: u64| {
        sender.input(&format!("{count}\n"));
        sender.wait_for(&format!("sent {count}\n"));
    };
    let capture = start(keelgram(&host, "capture -w pcapng").arg(inner_pid(&sender)));
    send(10);
    wait_until("those are written", || tcpdump(&host, "").len() == 10);
    capture.signal(Signal::STOP);
    // The first overrun the ring, and the rest pass after the program has given up on it.
    send(20_000);
    thread::sleep(LEASE);
    send(300);
    assert!(!has_ring(&sender));
    capture.signal(Signal::CONT);
    sender.succeed();
    assert_eq!(totals(&capture.succeed()), (10, 20_300));
}

fn a_flood_outlives_its_captures(a: &Host, b: &Host, address: &str, link: &str) {
    let stream = |host: &Host| host.command(example("numbered_stream")).routed(5000);
    let receiver = stream(b).words(format!("receive --bind {address}")).spawn().ready();
    let sender = stream(a).words(format!("send --to {address} --max-size 9000 --seconds 120"));
    let sender = sender.spawn();
    receiver.wait_for("flowing");
    let capture = |host: &Host| start(keelgram(host, "capture -w /dev/null"));
    let (killed, stopped) = ([a, b].map(capture), [a, b].map(capture));
    wait_until("both ends copy", || has_ring(&sender) && has_ring(&receiver));
    killed.iter().for_each(|capture| capture.signal(Signal::KILL));
    stopped.iter().for_each(|capture| capture.signal(Signal::STOP));
    wait_until("both ends have let go", || !has_ring(&sender) && !has_ring(&receiver));
    stopped.iter().for_each(|capture| capture.signal(Signal::CONT));
    wait_until("both ends copy again", || has_ring(&sender) && has_ring(&receiver));
    for capture in stopped {
        assert_ne!(totals(&capture.stop(Signal::INT)).1, 0);
    }
    let (sent, received) = (sender.stop(Signal::INT), receiver.succeed());
    assert_eq!(received.field("received"), sent.field("sent"), "{sent}\n{received}");
    assert_eq!(sent.counter(link), sent.field("sent") + 1, "{sent}");
}

#[test]
fn killing_or_stopping_a_capture_loses_nothing_of_a_flood() {
    let (a, b) = require!(Host::pair(1));
    a_flood_outlives_its_captures(&a, &a, "127.0.0.1:5000", "tx_shm");
    a_flood_outlives_its_captures(&a, &b, "10.77.1.2:5000", "tx_tcp");
}
