//! Situations staged one at a time.

use std::rc::Rc;

use super::ledger::Outcome::Linked;
use super::machine::{SEND_LIMIT, Socket};
use super::network::{VIRTUAL, address};
use super::scenario::is_drained;
use super::stage::*;
use super::world::World;
use crate::datagram::{Kind, MAX_MESSAGE_BYTES};
use crate::link::LinkKind;
use crate::{Fallback, Loss, Metric, Refusal, SendError};

#[test]
fn an_icmp_refusal_ends_the_wait_at_once() {
    let (mut world, _) = pair(Kind::Udp, |_, _| {});
    world.kill(RECEIVER, false);
    assert_falls_back(&mut world, STREAM, MILLISECOND, Fallback::NoEngine);
}

#[test]
fn a_silent_host_is_waited_for_once_and_asked_again_later() {
    let (mut world, socket) = pair(Kind::Udp, |_, _| {});
    world.kill(RECEIVER, true);
    world.sends_icmp = false;
    assert_falls_back(&mut world, STREAM, 251 * MILLISECOND, Fallback::NoEngine);
    let second = another_stream(&mut world, SENDER, &socket);
    assert_eq!(world.send(second, 0), Err(SendError::Kernel(Fallback::NoEngine)));

    socket.process.set(world.start(1));
    let is_routed = (0..20).any(|_| {
        world.run_for(50 * MILLISECOND);
        world.send(STREAM, 0).is_ok()
    });
    assert!(is_routed);
}

#[test]
fn a_known_peer_stands_in_for_a_stopped_relay() {
    let (mut world, socket) = connected(Kind::Udp);
    let relay = world.start(1);
    world.nodes[relay].is_stopped = true;
    let second = another_stream(&mut world, SENDER, &socket);
    carry(&mut world, second, 15 * MILLISECOND);
}

#[test]
fn a_socket_that_no_hook_reads_is_left_to_the_kernel() {
    let (mut world, socket) = pair(Kind::Udp, |_, _| {});
    socket.is_reader_unseen.set(true);
    assert_falls_back(&mut world, STREAM, MILLISECOND, Fallback::ReaderUnseen);
}

#[test]
fn engines_without_a_common_link_use_the_kernel() {
    let (mut world, _) = pair(Kind::Udp, |process, config| _ = config.links.remove(process));
    assert_falls_back(&mut world, STREAM, 2 * MILLISECOND, Fallback::NoLink);
}

#[test]
fn two_sides_that_call_at_once_share_one_connection() {
    for seed in 0..200 {
        let (mut world, socket) = pair(Kind::Udp, |_, _| {});
        world.network.random.seed(seed);
        let back = world.stream(&socket, world.streams[STREAM].addrs.source);
        world.send(back, 0).unwrap();
        carry(&mut world, STREAM, 10 * MILLISECOND);
        world.run_for(2 * SECOND);
        assert_eq!((world.outcomes(back, Linked), world.network.ends.len()), (1, 4));
        assert_eq!(
            world.counted_where(SENDER, |it| matches!(it, Metric::Failovers | Metric::Failbacks))
                + world.counted_where(RECEIVER, |it| matches!(
                    it,
                    Metric::Failovers | Metric::Failbacks
                )),
            0,
            "seed {seed}"
        );
    }
}

#[test]
fn ping_pong_needs_no_acknowledgement_of_its_own() {
    let (mut world, socket) = connected(Kind::Udp);
    let back = world.stream(&socket, world.streams[STREAM].addrs.source);
    for _ in 0..1000 {
        carry(&mut world, back, 10 * MILLISECOND);
        carry(&mut world, STREAM, MILLISECOND);
    }
    let posts = [Metric::Segments, Metric::Acks, Metric::Heartbeats]
        .map(|name| world.counted(SENDER, name));
    assert!(posts.iter().sum::<u64>() <= 1010, "{posts:?}");
}

#[test]
fn a_small_datagram_overtakes_a_large_one_of_another_flow() {
    let (mut world, socket) = connected(Kind::Rds);
    let other = another_stream(&mut world, SENDER, &socket);
    carry(&mut world, other, 10 * MILLISECOND);
    world.send(STREAM, MAX_MESSAGE_BYTES).unwrap();
    carry(&mut world, other, 10 * MILLISECOND);
    assert_eq!(world.outcomes(STREAM, Linked), 1);
    assert!(world.run_until(SECOND, |world| world.outcomes(STREAM, Linked) == 2));
}

#[test]
fn all_ports_stall_while_reassembly_memory_is_short() {
    let (mut world, socket) =
        pair(Kind::Rds, |_, config| config.limits.reassembly_bytes = 2 * MAX_MESSAGE_BYTES);
    let streams: Vec<usize> = (0..6).map(|_| another_stream(&mut world, SENDER, &socket)).collect();
    streams.iter().for_each(|stream| world.send(*stream, MAX_MESSAGE_BYTES).unwrap());
    assert!(world.run_until(5 * SECOND, is_drained));
    assert!(streams.iter().all(|stream| world.outcomes(*stream, Linked) == 1));
    assert!(world.counted(RECEIVER, Metric::MemoryShortages) > 0);
    assert!(refusals(&world, RECEIVER, Refusal::Reassembly) > 0);
}

#[test]
fn too_much_unread_holds_back_only_the_sockets_that_have_it() {
    let (mut world, socket) = pair(Kind::Udp, |_, config| config.limits.unread_bytes = 4000);
    let other = world.bind(RECEIVER, Kind::Udp, VIRTUAL, 5001);
    let bystander = another_stream(&mut world, SENDER, &other);
    socket.is_read.set(false);
    world.send(STREAM, 3500).unwrap();
    world.run_for(10 * MILLISECOND);
    world.send(STREAM, 0).unwrap();
    for (read_bytes, delivered) in [(1000, 1), (1000, 2)] {
        carry(&mut world, bystander, 10 * MILLISECOND);
        socket.read(read_bytes);
        world.run_for(SECOND);
        assert_eq!(world.outcomes(STREAM, Linked), delivered);
    }
}

#[test]
fn a_stuck_reader_delays_a_udp_sender_once() {
    let (mut world, socket) = pair(Kind::Udp, |_, config| config.stall_timeout = Some(SECOND));
    socket.is_read.set(false);
    carry(&mut world, STREAM, 10 * MILLISECOND);
    world.send(STREAM, 10_000).unwrap();
    world.run_for(SECOND - MILLISECOND);
    assert_eq!(world.send(STREAM, 0), Err(SendError::Stalled));
    world.run_for(3 * MILLISECOND);
    assert_eq!(
        (world.send(STREAM, 0), world.counted(SENDER, Metric::Lost(Loss::StallTimeout))),
        (Ok(()), 1)
    );
    socket.read(usize::MAX);
    world.run_for(25 * MILLISECOND);
    carry(&mut world, STREAM, MILLISECOND);
}

#[test]
fn failover_takes_the_next_rail_then_tcp_and_comes_back() {
    let (mut world, _) = connected(Kind::Udp);
    assert_eq!(rail_in_use(&world), Some((LinkKind::Verbs, 0)));
    world.cut(RECEIVER, 0, [true; 2], true);
    assert!(
        world
            .run_until(255 * MILLISECOND, |world| rail_in_use(world) == Some((LinkKind::Verbs, 1)))
    );
    world.removed_adapters.extend([(SENDER, 0), (SENDER, 1)]);
    world.follow_rails(SENDER);
    carry(&mut world, STREAM, 150 * MILLISECOND);
    assert_eq!(rail_in_use(&world), Some((LinkKind::Tcp, 1)));

    world.cut(RECEIVER, 0, [true; 2], false);
    world.removed_adapters.clear();
    world.follow_rails(SENDER);
    assert!(world.run_until(4 * SECOND, |world| rail_in_use(world) == Some((LinkKind::Verbs, 0))));
    assert_eq!(world.counted(SENDER, Metric::Failovers), 2);
}

#[test]
fn any_sequence_of_rail_events_ends_on_the_best_path_that_is_left() {
    for seed in 0..100 {
        let (mut world, _) = connected(Kind::Udp);
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..20 {
            world.unplug(random.usize(..2), random.usize(..2), random.bool(), random.u8(..3) == 0);
            world.run_for(MILLISECOND * (1 << random.u32(..10)));
        }
        let is_whole = |&(link, rail): &(LinkKind, usize)| {
            [(SENDER, rail), (RECEIVER, rail)].iter().all(|end| {
                !world.pulled_cables.contains(end)
                    && (link == LinkKind::Tcp || !world.removed_adapters.contains(end))
            })
        };
        let paths = [LinkKind::Verbs, LinkKind::Tcp].map(|link| [(link, 0), (link, 1)]);
        let best = paths.into_iter().flatten().find(is_whole);
        world.run_for(10 * SECOND);
        assert_eq!(rail_in_use(&world), best, "seed {seed}");
    }
}

#[test]
fn the_smaller_segment_size_is_used() {
    for side in [SENDER, RECEIVER] {
        let (mut world, _) = pair(Kind::Udp, |process, config| {
            config.segment_bytes = if process == side { 1000 } else { 9000 };
        });
        world.send(STREAM, 8000).unwrap();
        assert!(world.run_until(10 * MILLISECOND, is_drained));
        // One packet opens the flow.
        assert_eq!(world.counted(SENDER, Metric::Segments), 1 + 8);
    }
}

#[test]
fn a_flapping_path_is_not_returned_to() {
    let (mut world, _) = connected(Kind::Udp);
    for is_cut in [true, false].repeat(40) {
        world.cut(RECEIVER, 0, [true; 2], is_cut);
        world.run_for(300 * MILLISECOND);
    }
    assert_eq!(
        world.counted(SENDER, Metric::Failovers) + world.counted(SENDER, Metric::Failbacks),
        1
    );
}

#[test]
fn nothing_is_lost_to_a_long_outage_or_a_stopped_peer() {
    for is_outage in [true, false] {
        let (mut world, _) = connected(Kind::Udp);
        let disturb = |world: &mut World, begins| match is_outage {
            true => (0..2).for_each(|rail| world.cut(SENDER, rail, [true; 2], begins)),
            false => world.nodes[RECEIVER].is_stopped = begins,
        };
        disturb(&mut world, true);
        for _ in 0..100 {
            world.send(STREAM, 100).unwrap();
            world.run_for(SECOND);
        }
        disturb(&mut world, false);
        assert!(world.run_until(3 * SECOND, is_drained));
        assert_eq!(world.outcomes(STREAM, Linked), 101);
        assert_eq!(world.counted(SENDER, Metric::Failovers), u64::from(is_outage));
    }
}

#[test]
fn a_restarted_peer_is_reached_at_once_and_its_losses_are_counted() {
    let (mut world, _) = connected(Kind::Udp);
    world.run_for(SECOND);
    world.nodes[RECEIVER].is_stopped = true;
    (0..5).for_each(|_| world.send(STREAM, 0).unwrap());
    world.kill(RECEIVER, false);
    let successor = world.start(1);
    world.bind(successor, Kind::Udp, VIRTUAL, 5000);
    world.run_for(MILLISECOND);
    carry(&mut world, STREAM, 5 * MILLISECOND);
    assert_eq!(
        (world.outcomes(STREAM, Linked), world.counted(SENDER, Metric::Lost(Loss::PeerDied))),
        (2, 5)
    );
}

#[test]
fn a_rebooted_peer_whose_socket_has_the_same_cookie_gets_nothing_twice() {
    let (mut world, old) = connected(Kind::Udp);
    world.run_for(SECOND);
    carry(&mut world, STREAM, MILLISECOND);
    world.kill(RECEIVER, false);
    let new = Socket::new(old.cookie, old.kind, old.address, world.start(1));
    world.kernels.borrow_mut().sockets.insert((1, Kind::Udp, 5000), Rc::new(new));
    assert!(world.run_until(SECOND, is_drained));
    assert_eq!(
        (world.outcomes(STREAM, Linked), world.counted(SENDER, Metric::Lost(Loss::PeerDied))),
        (2, 1)
    );
}

#[test]
fn what_a_closed_socket_sent_reaches_the_next_holder_and_no_other_socket() {
    for is_same_socket in [true, false] {
        let (mut world, socket) = connected(Kind::Udp);
        world.run_for(SECOND);
        world.nodes[RECEIVER].is_stopped = true;
        world.send(STREAM, 0).unwrap();
        world.close(&world.streams[STREAM].origin.clone());
        world.kill(RECEIVER, is_same_socket);
        match (world.start(1), is_same_socket) {
            (successor, true) => socket.process.set(successor),
            (successor, false) => _ = world.bind(successor, Kind::Udp, VIRTUAL, 5000),
        }
        assert!(world.run_until(100 * MILLISECOND, is_drained));
        let fates = (world.outcomes(STREAM, Linked), world.lost(SENDER));
        assert_eq!(fates, if is_same_socket { (2, 0) } else { (1, 1) });
    }
}

#[test]
fn a_peer_that_is_slow_to_restart_is_found_soon_after() {
    for kind in [Kind::Udp, Kind::Rds] {
        let (mut world, _) = connected(kind);
        world.run_for(SECOND);
        world.kill(RECEIVER, false);
        world.run_for(MILLISECOND);
        world.send(STREAM, 0).unwrap();
        world.run_for(160 * MILLISECOND);
        let successor = world.start(1);
        world.bind(successor, kind, VIRTUAL, 5000);
        assert!(world.run_until(60 * MILLISECOND, |world| world.outcomes(STREAM, Linked) == 2));
    }
}

#[test]
fn an_idle_session_closes_and_reopens() {
    let (mut world, _) = connected(Kind::Udp);
    world.run_for(59 * SECOND);
    assert!(world.nodes.iter().all(|node| node.endpoint.has_sessions()));
    world.run_for(2 * SECOND);
    assert!(world.nodes.iter().all(|node| !node.endpoint.has_sessions()));
    carry(&mut world, STREAM, 10 * MILLISECOND);
}

#[test]
fn heartbeats_of_many_idle_peers_are_few() {
    let (mut world, socket) = connected(Kind::Udp);
    for _ in 1..64 {
        let process = world.start(0);
        let stream = another_stream(&mut world, process, &socket);
        carry(&mut world, stream, 10 * MILLISECOND);
    }
    let total = |world: &World| {
        (0..world.nodes.len()).map(|id| world.counted(id, Metric::Heartbeats)).sum::<u64>()
    };
    world.run_for(2 * SECOND);
    let before = total(&world);
    world.run_for(10 * SECOND);
    assert!((250..=350).contains(&(total(&world) - before)), "{}", total(&world) - before);
}

#[test]
fn rds_messages_wait_for_their_host_up_to_the_send_limit_or_until_cancelled() {
    let (mut world, socket) = pair(Kind::Rds, |_, _| {});
    world.kill(RECEIVER, true);
    let (cancelled, origin) =
        (another_stream(&mut world, SENDER, &socket), world.streams[1].origin.clone());
    for stream in [STREAM, cancelled] {
        assert_eq!(
            [SEND_LIMIT - 1, 100, 100].map(|length| world.send(stream, length)),
            [Ok(()), Ok(()), Err(SendError::QueueFull)]
        );
    }
    world.run_for(100 * SECOND);
    world.act(SENDER, |endpoint| endpoint.sending().cancel(origin.cookie, socket.address));
    assert_eq!(world.nodes[SENDER].endpoint.standing(origin.cookie).unacknowledged_bytes(), 0);
    socket.process.set(world.start(1));
    assert!(world.run_until(SECOND / 2, is_drained));
    assert_eq!([STREAM, cancelled].map(|stream| world.outcomes(stream, Linked)), [2, 0]);
}

#[test]
fn rds_messages_to_a_free_port_vanish_and_pings_are_answered() {
    let (mut world, socket) = pair(Kind::Rds, |_, _| {});
    world.close(&socket);
    let origin = world.streams[STREAM].origin.clone();
    let ping = world.stream(&origin, (address(1, VIRTUAL), 0).into());
    [STREAM, ping, ping].into_iter().for_each(|stream| world.send(stream, 0).unwrap());
    world.run_for(10 * MILLISECOND);
    assert_eq!(
        (world.counted(SENDER, Metric::Lost(Loss::NoSocket)), origin.empty_messages.get()),
        (1, 2)
    );
}
