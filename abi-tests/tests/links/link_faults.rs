//! How each fault looks through a link. These break the guest's first rail.

use std::thread;
use std::time::{Duration, Instant};

use harness::{Host, knob};
use keelgram_net::link::{ChannelId, Ending};

use crate::conformance::fill;
use crate::lab::{Fault, Site, await_rail, await_switch};
use crate::side::Pair;
use crate::{Case, cases};

pub const CASES: &[Case<Site>] = cases![
    heartbeats_find_silent_loss,
    a_packet_finds_silent_loss_without_heartbeats,
    silent_loss_is_found_behind_a_stopped_peer,
    a_pulled_cable_ends_the_channel_and_a_new_one_works,
];

pub const DEVICE_CASES: &[Case<Site>] = cases![
    a_port_that_is_down_is_not_listed,
    a_removed_device_is_released_and_a_new_one_is_used,
    messages_cut_short_cost_no_buffer
];

const LONG_ENOUGH: Duration = Duration::from_secs(20);

fn silence() -> Fault {
    Fault::silence(&Host::current(), "a1, b1")
}

fn heartbeats_find_silent_loss(site: Site) {
    let (mut pair, near, far) = Pair::joined(site);
    pair.exchange(near, far);
    let (_fault, start) = (silence(), Instant::now());
    assert_eq!(pair.a.beat_for(near, LONG_ENOUGH), Some(Ending::PathFailed));
    print!("(found in {} ms) ", start.elapsed().as_millis());
}

fn a_packet_finds_silent_loss_without_heartbeats(site: Site) {
    let (mut pair, near, far) = Pair::joined(site);
    pair.exchange(near, far);
    let _fault = silence();
    pair.a.send(near, b"anyone?");
    pair.a.until("the channel ends", |a| a.log(near).ending.is_some());
    assert_eq!(pair.a.log(near).ending, Some(Ending::PathFailed));
}

/// A full channel may learn nothing, so a session's second one does the finding.
fn silent_loss_is_found_behind_a_stopped_peer(site: Site) {
    let (mut pair, data, _) = Pair::joined(site);
    let (control, _) = pair.join();
    fill(&mut pair.a, data);
    let _fault = silence();
    assert_eq!(pair.a.beat_for(control, LONG_ENOUGH), Some(Ending::PathFailed));
}

fn a_pulled_cable_ends_the_channel_and_a_new_one_works(site: Site) {
    let (mut pair, _, far) = Pair::joined(site);
    let fault = Fault::link_down(&Host::current(), "a1-cable");
    assert_eq!(pair.b.beat_for(far, LONG_ENOUGH), Some(Ending::PathFailed));
    drop(fault);
    wait_for_rail();
    pair.spin_until("the rail is listed", |pair| !pair.a.link.listeners().is_empty());
    let (near, far) = pair.join();
    pair.exchange(near, far);
}

fn wait_for_rail() {
    await_rail(&Host::current(), "a1");
    await_switch(1);
}

fn a_port_that_is_down_is_not_listed(site: Site) {
    let (mut pair, near, _) = Pair::joined(site);
    let listener = pair.a.listener();
    let fault = Fault::link_down(&Host::current(), "a1-cable");
    pair.until("the channel ends", |pair| pair.a.log(near).ending.is_some());
    assert_eq!(pair.a.link.listeners(), []);
    drop(fault);
    pair.until("the rail is listed", |pair| pair.a.link.listeners() == [listener]);
    wait_for_rail();
}

fn a_removed_device_is_released_and_a_new_one_is_used(site: Site) {
    let (mut pair, mut near, mut far) = Pair::joined(site);
    for _ in 0..2 {
        let removal = thread::spawn(|| Fault::adapter_removed(&Host::current(), "a1"));
        pair.spin_until("the removal returns", |_| removal.is_finished());
        pair.until("the peer hears", |pair| pair.b.log(far).ending.is_some());
        assert_eq!(pair.a.log(near).ending, Some(Ending::PathFailed));
        assert_eq!(pair.a.link.listeners(), []);
        drop(removal.join().unwrap());
        pair.until("the new device is listed", |pair| !pair.a.link.listeners().is_empty());
        (near, far) = pair.join();
        pair.exchange(near, far);
    }
}

/// Streams the longest packets, and says how many the channel then takes for a peer that stops.
fn window(pair: &mut Pair, near: ChannelId, far: ChannelId) -> usize {
    let (bytes, mut sent) = (vec![7; pair.a.link.max_packet_bytes()], 0);
    pair.until("a stream has arrived", |pair| {
        while sent < 200 && pair.a.offer(near, &bytes) {
            sent += 1;
        }
        pair.a.link.flush();
        pair.b.log(far).packets.len() == 200
    });
    let window = fill(&mut pair.a, near);
    pair.until("the rest has", |pair| pair.b.log(far).packets.len() == 200 + window);
    pair.b.log(far).packets.clear();
    window
}

fn pinned_kibibytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

/// Some drivers never report the buffer of a message whose last packet was lost. A buffer that did
/// not come back would keep its region locked.
fn messages_cut_short_cost_no_buffer(site: Site) {
    // This channel keeps the pools alive.
    let (mut pair, near, far) = Pair::joined(site);
    let at_rest = pinned_kibibytes();
    let (bytes, mut cuts) = (vec![7; pair.a.link.max_packet_bytes()], 0);
    // The two opcodes that end a message of several packets.
    let fault = Fault::rule(&Host::current(), "udp dport 4791 @th,64,8 { 2, 3 } drop");
    let end = Instant::now() + Duration::from_secs(knob("ABI_CUT_SECONDS", 4));
    while Instant::now() < end {
        for doomed in [(); 4].map(|()| pair.join().0).map(|doomed| {
            pair.a.send(doomed, &bytes);
            doomed
        }) {
            pair.until("the channel ends", |pair| pair.a.log(doomed).ending.is_some());
            cuts += 1;
        }
    }
    drop(fault);
    let window = window(&mut pair, near, far);
    print!("({cuts} cuts, then a window of {window}) ");
    assert!(window >= 50, "the channel has not all of its buffers");
    // Small buffers may have grown by a region or two on each side.
    pair.spin_until("the memory is returned", |_| pinned_kibibytes() < at_rest + 128);
}
