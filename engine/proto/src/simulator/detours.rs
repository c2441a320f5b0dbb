//! New flows between two addresses whose own rail is dead.

use std::net::SocketAddr;
use std::rc::Rc;

use super::ledger::Outcome::{Kernel, Linked};
use super::machine::Socket;
use super::network::address;
use super::scenario::is_drained;
use super::stage::*;
use super::world::World;
use crate::Metric;
use crate::datagram::Kind;
use crate::endpoint::Internals;
use crate::session::Peer;
use crate::wire::FlowAddrs;
use crate::wire::control::Control;
use crate::wire::discovery::{Asker, Body, Message, Offer};

fn stream_from(world: &mut World, port: u16, to: &Socket) -> usize {
    let origin = world.bind(SENDER, to.kind, 0, port);
    world.stream(&origin, to.address)
}

fn connected_on_a_rail(kind: Kind) -> (World, Rc<Socket>) {
    let mut world = World::new(1);
    [SENDER, RECEIVER].into_iter().for_each(|host| _ = world.start(host));
    let socket = world.bind(RECEIVER, kind, 0, 5000);
    stream_from(&mut world, 6000, &socket);
    carry(&mut world, STREAM, 10 * MILLISECOND);
    (world, socket)
}

/// One stream between addresses on rail 0, which has just gone silent.
fn cut_off(kind: Kind) -> (World, Rc<Socket>) {
    let (mut world, socket) = connected_on_a_rail(kind);
    world.cut(RECEIVER, 0, [true; 2], true);
    (world, socket)
}

#[test]
fn a_new_flow_follows_the_session_during_and_after_its_failover() {
    for kind in [Kind::Udp, Kind::Rds] {
        let (mut world, socket) = cut_off(kind);
        for (port, limit) in [(6001, SECOND), (6002, 2 * MILLISECOND)] {
            let stream = stream_from(&mut world, port, &socket);
            carry(&mut world, stream, limit);
        }
        let other = world.bind(RECEIVER, kind, 0, 5001);
        let stream = stream_from(&mut world, 6003, &other);
        carry(&mut world, stream, 2 * MILLISECOND);
    }
}

#[test]
fn a_session_without_flows_fails_over_for_the_sake_of_the_next() {
    let (mut world, socket) = connected_on_a_rail(Kind::Udp);
    world.close(&world.streams[STREAM].origin.clone());
    world.run_for(10 * SECOND);
    world.cut(RECEIVER, 0, [true; 2], true);
    world.run_for(10 * SECOND);
    let stream = stream_from(&mut world, 6001, &socket);
    carry(&mut world, stream, 2 * MILLISECOND);
}

#[test]
fn a_first_reply_follows_the_session() {
    for kind in [Kind::Udp, Kind::Rds] {
        let (mut world, socket) = cut_off(kind);
        world.filters_paths = kind == Kind::Rds;
        let back = world.stream(&socket, world.streams[STREAM].addrs.source);
        carry(&mut world, back, SECOND);
    }
}

#[test]
fn udp_that_cannot_be_proved_waits_for_the_rail() {
    for is_filtered in [true, false] {
        let (mut world, mut socket) = cut_off(Kind::Udp);
        world.filters_paths = is_filtered;
        if !is_filtered {
            let stranger = world.start(1);
            socket = world.bind(stranger, Kind::Udp, 0, 5001);
        }
        let stream = stream_from(&mut world, 6001, &socket);
        world.send(stream, 0).unwrap();
        world.run_for(20 * SECOND);
        assert_eq!([Linked, Kernel].map(|outcome| world.outcomes(stream, outcome)), [0, 0]);
        world.cut(RECEIVER, 0, [true; 2], false);
        assert!(world.run_until(2 * SECOND, is_drained));
        assert_eq!(world.outcomes(stream, Linked), 1);
    }
}

#[test]
fn a_session_gains_its_peer_no_port_and_no_address() {
    let (mut world, _) = cut_off(Kind::Udp);
    world.run_for(SECOND);
    let addrs = world.streams[STREAM].addrs;
    let Internals { cx, sessions, .. } = world.nodes[SENDER].endpoint.internals();
    let (session, port) = (sessions.ids()[0], cx.config.private_port);
    let asker = Asker { addrs, endpoint: cx.endpoint_id, port, is_detoured: true };
    let at = |host, rail, port| SocketAddr::new(address(host, rail), port);
    let rds = FlowAddrs { kind: Kind::Rds, ..addrs };
    let loopback = "127.0.0.1:5000".parse().unwrap();
    // A proof on the control channel, or else a datagram to the other rail from this address.
    for (addrs, from, is_granted) in [
        (rds, None, true),
        (addrs, Some(addrs.source), true),
        (FlowAddrs { source: at(SENDER, 0, 53), ..addrs }, None, false),
        (FlowAddrs { source: at(SENDER, 1, 6000), ..rds }, None, false),
        (FlowAddrs { destination: loopback, ..rds }, None, false),
        (FlowAddrs { destination: loopback, ..addrs }, Some(addrs.source), false),
        (addrs, Some(at(SENDER, 1, 6000)), false),
        (addrs, Some(at(SENDER, 0, port)), false),
    ] {
        let body = Body::Proof { asker: Asker { addrs, ..asker }, flow: 1, resume_token: 0 };
        let before = world.counted(RECEIVER, Metric::DiscoveryMessages);
        match from {
            None => world.act(SENDER, |it| {
                let Internals { cx, sessions, .. } = it.internals();
                sessions[session].queue_control(Control::Detour { nonce: 1, body }, cx);
            }),
            Some(from) => world.act(RECEIVER, |it| {
                let bytes = Message { nonce: 1, body }.encode();
                it.handle_discovery(from, address(RECEIVER, 1), &bytes);
            }),
        }
        world.run_for(MILLISECOND);
        let grants = world.counted(RECEIVER, Metric::DiscoveryMessages) - before;
        assert_eq!(grants, u64::from(is_granted), "{addrs:?} from {from:?}");
    }
}

#[test]
fn a_session_cannot_answer_for_a_udp_port() {
    let (mut world, socket) = cut_off(Kind::Udp);
    world.run_for(SECOND);
    world.filters_paths = true;
    let stream = stream_from(&mut world, 6001, &socket);
    world.send(stream, 0).unwrap();
    world.act(SENDER, |endpoint| {
        let Internals { cx, flows, sessions, discovery, .. } = endpoint.internals();
        let (&nonce, &flow) = discovery.askers().first_key_value().unwrap();
        let session = sessions.ids()[0];
        // As if the port had been the peer's private one before this socket took it.
        sessions[session].set_peer_port(socket.address.port());
        let Peer { endpoint, port, ticket, .. } = sessions[session].identity().peer;
        let offer = Offer { endpoint, port, inbox: 1, ticket, listeners: Vec::new() };
        let answer = Message { nonce, body: Body::Answer { offer } };
        discovery.on_detour(session, answer, flows, sessions, cx);
        assert_eq!(flows[flow].state().lookup().unwrap().offer(), None);
    });
}
