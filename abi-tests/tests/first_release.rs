//! This build and the first release exchange routed datagrams, each as sender and as receiver.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use harness::{
    Command, Host, NOBODY, Output, Process, example, first_release, library, other_users, require,
    wait_until,
};

/// More than any socket holds, so that a reader's pause stalls it.
const SMALL: &str = "--count 6000 --min-size 0 --max-size 65507";
const LARGE: &str = "--count 1500 --min-size 0 --max-size 1048576";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Inbox,
    Door,
    Session,
}

fn stream(host: &Host, build: &Path, family: &str, words: String) -> Command {
    let stream = host.command(example("numbered_stream")).words(words).words(family);
    // The first release takes a busy peer for an absent one, and a slow reader for a stuck one.
    let stream =
        stream.env("KEELGRAM_DISCOVERY_TIMEOUT", "10s").env("KEELGRAM_STALL_TIMEOUT", "30s");
    stream.env("KEELGRAM_LINGER", "30s").preload_from(build).routed(5000)
}

/// How many inboxes a process has mapped.
fn inboxes(process: &Process) -> usize {
    let maps = fs::read_to_string(format!("/proc/{}/maps", process.pid())).unwrap_or_default();
    let lines = maps.lines().filter(|line| line.contains("keelgram-inbox"));
    lines.map(|line| line.split_whitespace().nth(4)).collect::<BTreeSet<_>>().len()
}

/// Streams through a stall, and returns what the sender and the receiver left.
fn exchange(way: Way, hosts: &(Host, Host), builds: [&Path; 2], family: &str) -> [Output; 2] {
    let [from, to] =
        if way == Way::Session { ["10.77.1.1", "10.77.1.2"] } else { ["127.0.0.1"; 2] };
    let receive = format!("receive --bind {to}:5000 --pause-after 1000 --pause-ms 700");
    let receiver = stream(&hosts.1, builds[1], family, receive).spawn().ready();
    // Only root can force a send buffer of 1 MiB.
    let sizes = if family.is_empty() || way == Way::Door { SMALL } else { LARGE };
    // The first release keeps to the door for as long as it is ahead of the receiver there.
    let send = format!("send --bind {from}:0 --to {to}:5000 --pause-ms 500 {sizes}");
    let sender = stream(&hosts.0, builds[0], family, send);
    let sender = if way == Way::Door { sender.user(NOBODY) } else { sender }.spawn();
    let mut most_inboxes = 0;
    wait_until("the sender ends", || {
        most_inboxes = most_inboxes.max(inboxes(&sender));
        sender.has_ended()
    });
    let outputs = [sender.succeed(), receiver.succeed()];
    let expected = if way == Way::Inbox { 2 } else { 1 };
    assert_eq!(most_inboxes, expected, "inboxes, with its own, of {}", outputs[0]);
    outputs
}

fn both_ways(way: Way) {
    require!(other_users());
    let (old, new) = (require!(first_release()), library());
    for builds in [[&*old, &*new], [&*new, &*old]] {
        for family in ["", "--rds"] {
            let hosts = match way {
                Way::Session => require!(Host::pair(1)),
                Way::Inbox | Way::Door => require!(Host::new().map(|host| (host.clone(), host))),
            };
            let [sent, received] = exchange(way, &hosts, builds, family);
            let story = format!("from {builds:?}:\n{sent}\n{received}");
            let (tx, rx) =
                if way == Way::Session { ("tx_tcp", "rx_tcp") } else { ("tx_shm", "rx_shm") };
            // One more datagram ends the stream.
            let count = sent.field("sent") + 1;
            assert_eq!([sent.counter(tx), received.counter(rx)], [count; 2], "{story}");
            let strays = sent.counter_sum("fallback_") + sent.counter_sum("lost_");
            assert_eq!(strays + received.counter_sum("lost_"), 0, "{story}");
            let stalls = sent.counter("stalls_triggered") + received.counter("stalls_triggered");
            assert!(stalls > 0, "nothing stalled {story}");
        }
    }
}

#[test]
fn through_an_inbox() {
    both_ways(Way::Inbox);
}

#[test]
fn through_a_door() {
    both_ways(Way::Door);
}

#[test]
fn through_a_session() {
    both_ways(Way::Session);
}
