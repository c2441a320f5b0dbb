//! Unmodified programs lose, repeat and reorder nothing through faults, and no send fails.
//!
//! Each test prints its longest pause, and fails if that is over the limit.

use std::thread::sleep;
use std::time::Duration;

use harness::{Process, Signal, knob};
use keelgram_net::link::LinkKind;
use keelgram_ops::stats::Counter;

use crate::lab::{Fault, Site, await_rail, await_switch};
use crate::stream::{Hosts, Streams, engine_of};
use crate::{Case, cases};

pub const PULL_CASES: &[Case<Hosts>] = cases![a_pulled_cable];
pub const CASES: &[Case<Hosts>] =
    cases![silent_loss_on_either_rail, a_stopped_receiver_causes_no_failover,];
pub const LONG_CASES: &[Case<Hosts>] = cases![alternating_pulls_leak_nothing];
pub const NAMESPACE_CASES: &[Case<Hosts>] =
    cases![every_rail_cut_for_ten_seconds, no_routed_port_number_is_taken_for_tcp];
pub const ADAPTER_CASES: &[Case<Hosts>] =
    cases![the_adapter_removed_and_added, both_adapters_removed_and_added];

fn rail(hosts: &Hosts, number: u8) -> Site {
    Site::rail(hosts.site.kind, number)
}

fn pull(hosts: &Hosts, rail: u8) -> Fault {
    let cable = if hosts.site.kind == LinkKind::Verbs { "-cable" } else { "" };
    Fault::link_down(&hosts.a, &format!("a{rail}{cable}"))
}

fn silence(hosts: &Hosts, rail: u8) -> [Fault; 2] {
    [(&hosts.a, 'a'), (&hosts.b, 'b')]
        .map(|(host, end)| Fault::silence(host, &format!("{end}{rail}")))
}

/// Ends the streams. The real clock also counts the time that a busy machine gives to others: a
/// failover needs several turns of each process.
pub fn report(streams: Streams) {
    let allowance = if crate::is_clock_counted() { 0 } else { 4 * streams.delay.longest_ms() };
    let limit = knob("ABI_PAUSE_LIMIT_MS", 500) + allowance;
    let logs: String = streams.senders.iter().map(Process::stderr).collect();
    let pause = streams.finish().as_millis() as u64;
    print!("(longest pause {pause} ms) ");
    assert!(pause < limit, "the stream paused for {pause} ms\n{logs}");
}

fn a_pulled_cable(hosts: Hosts) {
    let streams = Streams::start(&hosts);
    let fault = pull(&hosts, 1);
    streams.await_path(rail(&hosts, 2));
    drop(fault);
    streams.await_path(rail(&hosts, 1));
    report(streams);
}

fn silent_loss_on_either_rail(hosts: Hosts) {
    let streams = Streams::start(&hosts);
    for (broken, other) in [(1, 2), (2, 1)] {
        let _fault = silence(&hosts, broken);
        streams.await_path(rail(&hosts, other));
    }
    report(streams);
}

/// Pulls the cable in use, each time as soon as the other is back.
fn alternate(hosts: &Hosts, streams: &Streams, pulls: u64) {
    for (broken, other) in [(1, 2), (2, 1)].into_iter().cycle().take(pulls as usize) {
        let fault = pull(hosts, broken);
        streams.await_path(rail(hosts, other));
        drop(fault);
        await_rail(&hosts.a, &format!("a{broken}"));
        await_rail(&hosts.b, &format!("b{broken}"));
        if hosts.site.kind == LinkKind::Verbs {
            await_switch(broken);
        }
    }
}

fn alternating_pulls_leak_nothing(hosts: Hosts) {
    let streams = Streams::start(&hosts);
    let all: Vec<&Process> = streams.senders.iter().chain(&streams.receivers).collect();
    let usage = |process: &&Process| {
        let [descriptors, threads] = ["fd", "task"].map(|kind| process.proc_entries(kind) as u64);
        [descriptors, threads, process.proc_status("VmRSS"), process.proc_status("VmPin")]
    };
    alternate(&hosts, &streams, 4);
    let before: Vec<_> = all.iter().map(usage).collect();
    let pulls = if hosts.site.kind == LinkKind::Verbs { 6 } else { 20 };
    alternate(&hosts, &streams, knob("ABI_PULLS", pulls));
    // An inbox's pages are touched one by one, and ended channels linger for some seconds.
    let slack = [0, 0, 4096, 64];
    let is_flat =
        |after: [u64; 4], before: &[u64; 4]| (0..4).all(|at| after[at] <= before[at] + slack[at]);
    let settled = harness::eventually(harness::PATIENCE, || {
        all.iter().map(usage).zip(&before).all(|(after, before)| is_flat(after, before))
    });
    let after: Vec<_> = all.iter().map(usage).collect();
    print!("([descriptors, threads, resident KiB, pinned KiB] {before:?} to {after:?}) ");
    assert!(settled, "something grew");
    report(streams);
}

fn a_stopped_receiver_causes_no_failover(mut hosts: Hosts) {
    hosts.stall_timeout = "never";
    let streams = Streams::start(&hosts);
    let failovers = || {
        let engines = streams.senders.iter().filter_map(engine_of);
        engines.map(|engine| engine.counter(Counter::Failovers)).collect::<Vec<_>>()
    };
    let before = failovers();
    streams.receivers.iter().for_each(|receiver| receiver.signal(Signal::STOP));
    sleep(Duration::from_secs(2));
    assert_eq!(failovers(), before);
    streams.receivers.iter().for_each(|receiver| receiver.signal(Signal::CONT));
    streams.await_path(hosts.site);
    streams.finish();
}

fn every_rail_cut_for_ten_seconds(mut hosts: Hosts) {
    hosts.stall_timeout = "never";
    let streams = Streams::start(&hosts);
    let faults = (pull(&hosts, 1), silence(&hosts, 2));
    sleep(Duration::from_secs(10));
    drop(faults);
    streams.await_path(hosts.site);
    let pause = streams.finish();
    print!("(longest pause {} ms) ", pause.as_millis());
    assert!(pause >= Duration::from_secs(9), "the rails were not cut");
}

/// Programs such as iperf3 want their UDP port's number for TCP as well.
fn no_routed_port_number_is_taken_for_tcp(hosts: Hosts) {
    let both = [&hosts.a, &hosts.b];
    // Two thirds of what the kernel may pick is routed.
    for host in both {
        host.sh("echo 5000 5299 >/proc/sys/net/ipv4/ip_local_port_range");
    }
    let streams = Streams::start(&hosts);
    alternate(&hosts, &streams, 2);
    let ports = both.map(|host| host.sh("ss -Htan | awk '{ sub(/.*:/, \"\", $4); print $4 }'"));
    let ports: Vec<u16> = ports.concat().lines().map(|port| port.parse().unwrap()).collect();
    assert!(ports.len() >= 12 && ports.iter().all(|port| *port >= 5200), "{ports:?}");
    streams.finish();
}

fn the_adapter_removed_and_added(hosts: Hosts) {
    let streams = Streams::start(&hosts);
    for (host, interface) in [(&hosts.a, "a1"), (&hosts.b, "b1")] {
        let fault = Fault::adapter_removed(host, interface);
        streams.await_path(rail(&hosts, 2));
        drop(fault);
        streams.await_path(rail(&hosts, 1));
    }
    report(streams);
}

fn both_adapters_removed_and_added(hosts: Hosts) {
    let streams = Streams::start(&hosts);
    let faults = ["a1", "a2"].map(|interface| Fault::adapter_removed(&hosts.a, interface));
    streams.await_path(Site::rail(LinkKind::Tcp, 1));
    drop(faults);
    streams.await_path(rail(&hosts, 1));
    report(streams);
}
