//! Links that do not work while UDP does, and peers that do not read.

use std::time::Duration;

use super::ledger::Outcome::{Kernel, Linked, Pending};
use super::network::Filter;
use super::scenario::is_drained;
use super::stage::*;
use super::world::World;
use crate::datagram::Kind;
use crate::link::LinkKind;
use crate::{Fallback, Loss, Metric, SendError, SendPolicy};

const FILTERS: [Filter; 3] = [Filter::DropsBothWays, Filter::DropsIncoming, Filter::Rejects];

/// Sends a datagram each millisecond until one has gone through the kernel, and returns the wait.
fn time_to_step_aside(world: &mut World) -> Duration {
    world.kernels.borrow_mut().ledger.has_one_order = true;
    let start = world.network.now;
    while world.outcomes(STREAM, Kernel) == 0 && world.network.now - start < 2 * SECOND {
        _ = world.send(STREAM, 40);
        world.run_for(MILLISECOND);
    }
    world.network.now - start
}

#[track_caller]
fn assert_nothing_lost(world: &mut World) {
    assert!(world.run_until(SECOND, is_drained));
    assert_eq!((world.outcomes(STREAM, Pending), world.lost(SENDER)), (0, 0));
    assert_eq!(
        world.counted(SENDER, Metric::FellBack(Fallback::NoLink)),
        world.outcomes(STREAM, Kernel)
    );
}

#[test]
fn a_blocked_link_is_left_within_half_a_second_and_taken_again_when_it_works() {
    for (filter, host) in FILTERS.into_iter().flat_map(|it| [(it, SENDER), (it, RECEIVER)]) {
        for (links, was_working) in [1, 2].into_iter().flat_map(|it| [(it, false), (it, true)]) {
            let (mut world, _) = pair(Kind::Udp, |_, config| {
                config.links = [LinkKind::Verbs, LinkKind::Tcp][2 - links..].to_vec();
            });
            if was_working {
                carry(&mut world, STREAM, 10 * MILLISECOND);
            }
            world.network.filters.push((host, filter));
            let wait = time_to_step_aside(&mut world);
            assert!(
                wait < SECOND / 2,
                "{wait:?}: {filter:?} at {host}, {links} links, {was_working}"
            );
            assert_nothing_lost(&mut world);

            world.network.filters.clear();
            let is_routed = (0..50).any(|_| {
                world.run_for(100 * MILLISECOND);
                world.send(STREAM, 0).is_ok()
            });
            assert!(is_routed);
        }
    }
}

#[test]
fn a_blocked_link_is_left_as_soon_when_a_stopped_process_holds_the_discovery_port() {
    for filter in FILTERS {
        let (mut world, _) = connected(Kind::Udp);
        let holder = world.start(RECEIVER);
        world.nodes[holder].is_stopped = true;
        world.network.filters.push((RECEIVER, filter));
        let wait = time_to_step_aside(&mut world);
        assert!(wait < SECOND / 2, "{wait:?}: {filter:?}");
        assert_nothing_lost(&mut world);
    }
}

#[test]
fn slow_answers_delay_the_verdict_only_by_their_own_round_trips() {
    for (delay_ms, was_working) in (10..80).step_by(5).flat_map(|it| [(it, false), (it, true)]) {
        let (mut world, _) = pair(Kind::Udp, |_, config| config.links = vec![LinkKind::Tcp]);
        if was_working {
            carry(&mut world, STREAM, 10 * MILLISECOND);
        }
        world.datagram_delay = delay_ms * MILLISECOND;
        world.network.filters.push((RECEIVER, Filter::DropsBothWays));
        let wait = time_to_step_aside(&mut world);
        // Two to find the peer, up to six to ask after it, and one for the recall.
        let round_trips = 9 * 2 * world.datagram_delay;
        assert!(wait < SECOND / 2 + round_trips, "{wait:?} with {delay_ms} ms, {was_working}");
    }
}

#[test]
fn what_arrived_unacknowledged_is_not_sent_again_through_the_kernel() {
    let (mut world, _) = connected(Kind::Udp);
    world.network.filters.push((SENDER, Filter::DropsIncoming));
    time_to_step_aside(&mut world);
    assert_nothing_lost(&mut world);
    assert!(world.outcomes(STREAM, Linked) > 100);
    assert_eq!(
        world.counted(SENDER, Metric::Sent(LinkKind::Verbs)),
        world.outcomes(STREAM, Linked)
    );
}

#[test]
fn a_blocked_host_is_remembered_at_both_ends() {
    let (mut world, socket) = pair(Kind::Udp, |_, _| {});
    world.network.filters.push((RECEIVER, Filter::DropsBothWays));
    time_to_step_aside(&mut world);
    let back = world.stream(&socket, world.streams[STREAM].addrs.source);
    for stream in [another_stream(&mut world, SENDER, &socket), back] {
        assert_eq!(world.send(stream, 0), Err(SendError::Kernel(Fallback::NoLink)));
    }
}

#[test]
fn a_path_that_carries_only_small_packets_is_left() {
    let (mut world, _) = pair(Kind::Udp, |_, _| {});
    world.network.filters.push((RECEIVER, Filter::Narrows(300)));
    world.send(STREAM, 1000).unwrap();
    assert!(time_to_step_aside(&mut world) < SECOND / 2);
    assert_nothing_lost(&mut world);
}

#[test]
fn a_queue_goes_to_the_kernel_at_the_pace_it_was_sent_and_catches_up() {
    let (mut world, _) = pair(Kind::Udp, |_, _| {});
    world.nodes[RECEIVER].is_stopped = true;
    time_to_step_aside(&mut world);
    let has_caught_up = (0..1100).any(|_| {
        let before = world.outcomes(STREAM, Kernel);
        world.run_for(MILLISECOND);
        assert!(world.outcomes(STREAM, Kernel) - before <= 2);
        world.send(STREAM, 40).is_err()
    });
    assert!(has_caught_up);
    assert_eq!(world.outcomes(STREAM, Pending), 0);
}

#[test]
fn a_receiver_that_is_known_to_be_busy_is_waited_for() {
    let (mut world, _) = pair(Kind::Udp, |_, _| {});
    world.start(1);
    world.nodes[RECEIVER].is_stopped = true;
    world.send(STREAM, 0).unwrap();
    world.run_for(SECOND);
    world.nodes[RECEIVER].is_stopped = false;
    assert!(world.run_until(SECOND, is_drained));
    assert_eq!(world.outcomes(STREAM, Linked), 1);
}

#[test]
fn a_sender_that_was_not_running_takes_no_host_for_absent() {
    let (mut world, _) = pair(Kind::Udp, |_, _| {});
    world.datagram_loss_percent = 100;
    world.send(STREAM, 0).unwrap();
    (world.datagram_loss_percent, world.nodes[SENDER].is_stopped) = (0, true);
    world.run_for(SECOND);
    world.nodes[SENDER].is_stopped = false;
    assert!(world.run_until(SECOND, is_drained));
    assert_eq!(world.outcomes(STREAM, Linked), 1);
}

#[test]
fn a_reader_that_makes_any_progress_is_never_stuck() {
    let (mut world, socket) = pair(Kind::Udp, |_, config| config.stall_timeout = Some(SECOND));
    socket.is_read.set(false);
    world.send(STREAM, 20_000).unwrap();
    for _ in 0..10 {
        world.run_for(900 * MILLISECOND);
        assert_eq!(world.send(STREAM, 0), Err(SendError::Stalled));
        socket.read(1);
    }
}

#[test]
fn an_overdraft_goes_on_past_a_stall_and_is_all_delivered() {
    let (mut world, socket) = connected(Kind::Udp);
    world.streams[STREAM].origin.terms.set(SendPolicy { may_overdraw: true, never_waits: false });
    socket.is_read.set(false);
    for _ in 0..1000 {
        assert_eq!(world.send(STREAM, 1000), Ok(()));
        world.run_for(MILLISECOND);
    }
    socket.is_read.set(true);
    socket.read(usize::MAX);
    assert!(world.run_until(SECOND, is_drained));
    assert_eq!(world.outcomes(STREAM, Linked), 1001);
}

#[test]
fn a_no_wait_sender_drops_at_once_and_the_receiver_learns_how_many() {
    let (mut world, socket) = connected(Kind::Udp);
    world.streams[STREAM].origin.terms.set(SendPolicy { may_overdraw: false, never_waits: true });
    socket.is_read.set(false);
    for _ in 0..100 {
        assert_eq!(world.send(STREAM, 1000), Ok(()));
        world.run_for(MILLISECOND);
    }
    socket.read(usize::MAX);
    world.run_for(25 * MILLISECOND);
    carry(&mut world, STREAM, MILLISECOND);
    assert!(socket.drops.get() > 80);
    assert_eq!(socket.drops.get(), world.counted(SENDER, Metric::Lost(Loss::NoWait)));
}

#[test]
fn a_flow_keeps_to_the_kernel_until_what_it_sent_there_is_being_read() {
    let (mut world, socket) = pair(Kind::Udp, |_, _| {});
    world.datagram_loss_percent = 100;
    assert_falls_back(&mut world, STREAM, SECOND, Fallback::NoEngine);
    world.datagram_loss_percent = 0;
    for has_backlog in [true, false] {
        socket.has_kernel_backlog.set(has_backlog);
        let is_linked = (0..50).any(|_| {
            world.run_for(100 * MILLISECOND);
            world.send(STREAM, 100).is_ok()
        });
        assert_eq!(is_linked, !has_backlog);
    }
}
