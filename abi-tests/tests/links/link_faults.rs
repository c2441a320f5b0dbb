//! How each fault looks through a link. These break the guest's first rail.

use std::thread;
use std::time::{Duration, Instant};

use harness::Host;
use keelgram_engine::link::Ending;

use crate::conformance::fill;
use crate::lab::{Fault, Site};
use crate::side::Pair;
use crate::{Case, cases};

pub const CASES: &[Case<Site>] = cases![
    heartbeats_find_silent_loss,
    a_packet_finds_silent_loss_without_heartbeats,
    silent_loss_is_found_behind_a_stopped_peer,
    a_pulled_cable_ends_the_channel_and_a_new_one_works,
];

pub const DEVICE_CASES: &[Case<Site>] =
    cases![a_port_that_is_down_is_not_listed, a_removed_device_is_released_and_a_new_one_is_used,];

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
    let route = || Host::current().sh("ip route show table 111; ip link show a1");
    harness::wait_until("the rail is up", || {
        route().contains("10.77.1.2 dev a1") && route().contains("state UP")
    });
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
