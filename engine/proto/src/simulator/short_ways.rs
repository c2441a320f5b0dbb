//! Datagrams that need no turn, new sockets of peers that know each other, and endpoints that share memory.

use std::rc::Rc;
use std::time::Duration;

use super::ledger::Outcome::Linked;
use super::machine::Socket;
use super::network::{Item, VIRTUAL};
use super::stage::*;
use super::world::World;
use crate::context::ANSWER_LIFE;
use crate::datagram::Kind;
use crate::link::LinkKind;
use crate::wire::data::Data;
use crate::wire::discovery::{Body, Message};
use crate::wire::{Field, FlowAddrs};
use crate::{Fallback, Metric};

/// Sends one datagram on `stream`, and returns the discovery messages that it took.
fn discovery_for(world: &mut World, stream: usize) -> Vec<Body> {
    world.datagram_capture = Some(Vec::new());
    carry(world, stream, SECOND);
    world.run_for(5 * MILLISECOND);
    let sent = world.datagram_capture.take().unwrap();
    sent.iter().map(|it| Message::decode(&it.bytes).unwrap().unwrap().body).collect()
}

fn reply_stream(world: &mut World, server: &Rc<Socket>, request: usize) -> usize {
    world.stream(server, world.streams[request].addrs.source)
}

#[test]
fn only_a_datagram_that_is_cut_or_gathered_waits_for_a_turn() {
    for kind in [Kind::Udp, Kind::Rds] {
        let (mut world, _server) = connected(kind);
        let waits = [100, 100, 20_000, 100, 103, 100].map(|length| {
            let before = world.sends_left_in_line;
            assert_eq!(world.send(STREAM, length), Ok(()));
            world.sends_left_in_line > before
        });
        assert_eq!(waits, [false, false, true, false, true, false]);
        assert!(world.run_until(SECOND, |world| world.outcomes(STREAM, Linked) == 7));
    }
}

#[test]
fn a_new_socket_and_the_reply_to_it_ask_nothing() {
    let (mut world, server) = connected(Kind::Udp);
    for _ in 0..50 {
        let request = another_stream(&mut world, SENDER, &server);
        let said = discovery_for(&mut world, request);
        assert!(matches!(said[..], [Body::EarlyProof { .. }, Body::Grant { .. }]), "{said:?}");
        let reply = reply_stream(&mut world, &server, request);
        assert_eq!(discovery_for(&mut world, reply), []);
    }
}

#[test]
fn a_first_datagram_takes_one_crossing_if_its_proof_is_no_slower() {
    let (mut world, server) = connected(Kind::Udp);
    world.network.longest_delay = Duration::from_micros(10);
    let request = another_stream(&mut world, SENDER, &server);
    carry(&mut world, request, Duration::from_micros(25));
    assert_eq!(world.counted(RECEIVER, Metric::Bounces), 0);
}

#[test]
fn a_datagram_that_outruns_its_proof_is_sent_again() {
    let (mut world, server) = connected(Kind::Udp);
    world.datagram_delay = 4 * MILLISECOND;
    let request = another_stream(&mut world, SENDER, &server);
    carry(&mut world, request, 10 * MILLISECOND);
    assert_eq!(world.counted(RECEIVER, Metric::Bounces), 1);
}

#[test]
fn an_early_flow_without_a_proof_delivers_nothing() {
    let (mut world, server) = connected(Kind::Udp);
    world.datagram_loss_percent = 100;
    let request = another_stream(&mut world, SENDER, &server);
    world.send(request, 100).unwrap();
    world.run_for(SECOND);
    assert_eq!(world.outcomes(request, Linked), 0);
    world.datagram_loss_percent = 0;
    assert!(world.run_until(SECOND, |world| world.outcomes(request, Linked) == 1));
}

#[test]
fn a_proof_opens_no_other_source_port() {
    let (mut world, server) = connected(Kind::Udp);
    let request = another_stream(&mut world, SENDER, &server);
    (world.network.capture, world.network.longest_delay) = (Some(Vec::new()), MILLISECOND / 100);
    carry(&mut world, request, SECOND);
    let (channel, open) = (world.network.capture.take().unwrap().into_iter())
        .find_map(|(channel, item)| match item {
            Item::Packet(bytes) => Some((channel, Data::decode(&bytes)?)),
            _ => None,
        })
        .unwrap();
    let Data::EarlyOpen { flow, addrs, inbox } = open else { panic!("{open:?}") };
    let forged = FlowAddrs { source: (addrs.source.ip(), 53).into(), ..addrs };
    let open = Data::EarlyOpen { flow: flow + 1, addrs: forged, inbox };
    world.network.forge(channel, Item::Packet(open.encode().to_vec()));
    world.run_for(MILLISECOND);
    assert_eq!(world.counted(RECEIVER, Metric::Bounces), 1);
}

#[test]
fn an_early_flow_finds_a_new_socket_or_the_kernel_with_no_loss() {
    for is_rebound in [true, false] {
        let (mut world, server) = connected(Kind::Udp);
        world.close(&server);
        let request = another_stream(&mut world, SENDER, &server);
        if is_rebound {
            world.bind(RECEIVER, Kind::Udp, VIRTUAL, server.address.port());
            carry(&mut world, request, 50 * MILLISECOND);
        } else {
            assert_falls_back(&mut world, request, 50 * MILLISECOND, Fallback::NoSocket);
        }
        assert_eq!(world.outcomes(request, Linked), u64::from(is_rebound));
    }
}

#[test]
fn an_old_answer_vouches_for_no_new_flow() {
    let (mut world, server) = connected(Kind::Udp);
    world.run_for(ANSWER_LIFE);
    let request = another_stream(&mut world, SENDER, &server);
    assert!(matches!(discovery_for(&mut world, request)[0], Body::Query { .. }));
}

#[test]
fn shared_memory_is_used_where_both_have_it_and_is_never_announced() {
    for (has_it, link) in [([true, true], LinkKind::Shm), ([true, false], LinkKind::Verbs)] {
        let (mut world, _) = pair(Kind::Udp, |process, config| {
            config.links.splice(..0, has_it[process].then_some(LinkKind::Shm));
        });
        carry(&mut world, STREAM, 10 * MILLISECOND);
        assert_eq!(rail_in_use(&world).map(|(link, _)| link), Some(link));
        assert_eq!(world.counted(RECEIVER, Metric::Malformed), 0);
    }
}

#[test]
fn a_damaged_ring_costs_a_connection_and_no_datagram() {
    let (mut world, _) = pair(Kind::Udp, |_, config| config.links.insert(0, LinkKind::Shm));
    carry(&mut world, STREAM, 10 * MILLISECOND);
    world.send(STREAM, 100).unwrap();
    for channel in world.network.channels(|end| end.link == LinkKind::Shm) {
        world.network.fail(channel);
    }
    assert!(world.run_until(SECOND, |world| world.outcomes(STREAM, Linked) == 2));
    assert_eq!(world.lost(SENDER), 0);
}
