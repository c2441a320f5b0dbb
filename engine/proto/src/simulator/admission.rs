//! Who is let in, and what happens at each limit.

use super::ledger::Outcome::Linked;
use super::machine::Datagram;
use super::network::Item;
use super::scenario::is_drained;
use super::stage::*;
use super::world::DISCOVERY_PORT;
use crate::datagram::Kind;
use crate::link::{ChannelId, LinkKind};
use crate::wire::discovery::{Asker, Body, Message, Offer, QUERY_BYTES};
use crate::wire::{FlowAddrs, Listener, MAX_LISTENERS, Ticket};
use crate::{Config, Fallback, Metric, Refusal, SendError};

fn excluding_others(side: usize) -> impl Fn(usize, &mut Config) {
    move |process, config| {
        config.peers = (process == side).then(|| vec!["192.0.2.0/24".parse().unwrap()]);
    }
}

#[test]
fn the_list_of_peers_holds_in_both_directions() {
    let (mut world, _) = pair(Kind::Udp, excluding_others(SENDER));
    assert_eq!(world.send(STREAM, 0), Err(SendError::Kernel(Fallback::NotAPeer)));
    assert_eq!(world.counted(SENDER, Metric::DiscoveryMessages), 0);

    let (mut world, _) = pair(Kind::Udp, excluding_others(RECEIVER));
    assert_falls_back(&mut world, STREAM, MILLISECOND, Fallback::Refused);
    assert_eq!(world.counted(RECEIVER, Metric::Refused(Refusal::NotAPeer)), 1);
}

#[test]
fn a_wrong_or_missing_key_is_named_on_both_sides() {
    for keys in [["one", "two"], ["", "two"], ["one", ""]] {
        let (mut world, _) = pair(Kind::Udp, |process, config| config.key = keys[process].into());
        assert_falls_back(&mut world, STREAM, 3 * MILLISECOND, Fallback::Refused);
        assert_eq!(world.counted(RECEIVER, Metric::Refused(Refusal::Key)), 1);
        let notices = format!("{:?}", world.nodes[SENDER].endpoint.host().notices);
        assert!(notices.contains("cause: Key"), "{notices}");
    }
}

#[test]
fn a_replayed_handshake_fails_and_disturbs_nothing() {
    let (mut world, _) = pair(Kind::Udp, |_, config| config.key = b"shared".into());
    world.network.capture = Some(Vec::new());
    carry(&mut world, STREAM, 10 * MILLISECOND);
    let said = world.network.capture.take().unwrap();
    let is_callers = |channel: ChannelId| world.network.ends[&channel].process == SENDER;
    for (channel, item) in
        said.into_iter().filter(|(channel, _)| is_callers(*channel)).take(3).collect::<Vec<_>>()
    {
        world.network.replay(channel, item);
        world.run_for(MILLISECOND);
    }
    assert_eq!(world.counted(RECEIVER, Metric::Refused(Refusal::Key)), 1);
    carry(&mut world, STREAM, MILLISECOND);
    assert_eq!(world.counted(RECEIVER, Metric::Failovers), 0);
}

#[test]
fn another_version_is_refused_in_discovery_and_in_the_handshake() {
    const VERSION_AT: usize = 4;
    let (mut world, _) = pair(Kind::Udp, |_, _| {});
    (world.network.capture, world.datagram_capture) = (Some(Vec::new()), Some(Vec::new()));
    carry(&mut world, STREAM, 10 * MILLISECOND);

    let mut query = world.datagram_capture.replace(Vec::new()).unwrap().remove(0);
    query.bytes[VERSION_AT] = 2;
    world.inject(query);
    let (channel, Item::Request(mut greeting)) = world.network.capture.take().unwrap().remove(0)
    else {
        panic!("a connection begins with a request");
    };
    greeting[VERSION_AT] = 2;
    world.network.replay(channel, Item::Request(greeting));
    world.run_for(MILLISECOND);

    assert_eq!(world.counted(RECEIVER, Metric::Refused(Refusal::Version)), 2);
    let reply = world.datagram_capture.unwrap().pop().unwrap();
    assert_eq!(
        Message::decode(&reply.bytes).unwrap().unwrap().body,
        Body::OtherVersion { version: 1 }
    );
}

#[test]
fn an_asker_that_meets_another_version_names_it_and_uses_the_kernel() {
    let (mut world, _) = pair(Kind::Udp, |_, _| {});
    world.nodes[RECEIVER].is_stopped = true;
    world.datagram_capture = Some(Vec::new());
    world.send(STREAM, 0).unwrap();
    let query = world.datagram_capture.take().unwrap().remove(0);
    let nonce = Message::decode(&query.bytes).unwrap().unwrap().nonce;
    let reply = Message { nonce, body: Body::OtherVersion { version: 2 } }.encode();
    world.act(SENDER, |endpoint| endpoint.handle_discovery(query.to, query.from.ip(), &reply));
    assert_eq!(world.counted(SENDER, Metric::FellBack(Fallback::Refused)), 1);
    let notices = format!("{:?}", world.nodes[SENDER].endpoint.host().notices);
    assert!(notices.contains("Version { theirs: 2 }"), "{notices}");
}

#[test]
fn only_the_socket_itself_can_answer_or_prove() {
    let (mut world, socket) = pair(Kind::Udp, |_, _| {});
    world.nodes[RECEIVER].is_stopped = true;
    world.datagram_capture = Some(Vec::new());
    world.send(STREAM, 0).unwrap();
    let query = world.datagram_capture.as_mut().unwrap().remove(0);
    let Some(Ok(Message { nonce, body: Body::Query { asker, .. } })) =
        Message::decode(&query.bytes)
    else {
        panic!("discovery begins with a query");
    };
    let holder = Offer {
        endpoint: 1,
        port: 2,
        inbox: 3,
        ticket: Ticket { name: 4, tag: 5 },
        listeners: Vec::new(),
    };
    let bytes = Message { nonce, body: Body::Answer { offer: holder } }.encode();
    world.act(SENDER, |endpoint| endpoint.handle_discovery(query.to, query.from.ip(), &bytes));

    let proof =
        |asker| Message { nonce, body: Body::Proof { asker, flow: 1, resume_token: 0 } }.encode();
    let loopback = FlowAddrs { destination: "127.0.0.1:5000".parse().unwrap(), ..asker.addrs };
    world.act(RECEIVER, |endpoint| {
        endpoint.handle_discovery(query.from, socket.address.ip(), &proof(asker));
        endpoint.handle_discovery(
            asker.addrs.source,
            socket.address.ip(),
            &proof(Asker { addrs: loopback, ..asker }),
        );
    });
    assert_eq!(world.datagram_capture.unwrap().len(), 0);
}

#[test]
fn no_reply_outgrows_its_query() {
    let listener = Listener { link: LinkKind::Tcp, address: "[fd00::1]:1".parse().unwrap() };
    let holder = Offer {
        endpoint: 0,
        port: 0,
        inbox: 0,
        ticket: Ticket { name: 0, tag: 0 },
        listeners: vec![listener; MAX_LISTENERS],
    };
    let bytes = |body| Message { nonce: 0, body }.encode().len();
    assert!(bytes(Body::Answer { offer: holder }) + bytes(Body::Relayed) <= QUERY_BYTES);
}

#[test]
fn a_flood_of_queries_is_cut_off_and_sessions_carry_on() {
    let (mut world, socket) = pair(Kind::Udp, |_, config| config.limits.discovery_rate = 100);
    world.datagram_capture = Some(Vec::new());
    carry(&mut world, STREAM, 10 * MILLISECOND);
    let Datagram { from, bytes, .. } = world.datagram_capture.take().unwrap().remove(0);
    let to = (socket.address.ip(), DISCOVERY_PORT).into();
    (0..1000).for_each(|_| world.inject(Datagram { from, to, bytes: bytes.clone() }));
    carry(&mut world, STREAM, MILLISECOND);
    world.run_for(MILLISECOND);
    assert_eq!(refusals(&world, RECEIVER, Refusal::DiscoveryRate), 902);
}

#[test]
fn sessions_past_their_limit_are_refused() {
    let (mut world, socket) = pair(Kind::Udp, |_, config| config.limits.sessions = 1);
    carry(&mut world, STREAM, 10 * MILLISECOND);
    let latecomer = world.start(2);
    let stream = another_stream(&mut world, latecomer, &socket);
    assert_falls_back(&mut world, stream, 3 * MILLISECOND, Fallback::Refused);
    assert_eq!(world.counted(RECEIVER, Metric::Refused(Refusal::SessionLimit)), 1);
    carry(&mut world, STREAM, MILLISECOND);
}

#[test]
fn a_half_open_handshake_holds_its_place_for_six_seconds() {
    let (mut world, socket) = pair(Kind::Udp, |_, config| config.limits.handshakes = 1);
    world.network.capture = Some(Vec::new());
    carry(&mut world, STREAM, 10 * MILLISECOND);
    let (channel, request) = world.network.capture.take().unwrap().remove(0);
    world.network.replay(channel, request);
    world.run_for(5 * SECOND);

    let [early, late] = [(); 2].map(|()| {
        let process = world.start(2);
        another_stream(&mut world, process, &socket)
    });
    assert_falls_back(&mut world, early, 5 * MILLISECOND, Fallback::NoLink);
    assert!(world.counted(RECEIVER, Metric::Refused(Refusal::HandshakeLimit)) > 0);
    carry(&mut world, STREAM, MILLISECOND);
    world.run_for(SECOND);
    carry(&mut world, late, 10 * MILLISECOND);
}

#[test]
fn flows_past_either_sides_limit_use_the_kernel() {
    for side in [SENDER, RECEIVER] {
        let (mut world, socket) = pair(Kind::Udp, |process, config| {
            config.limits.flows = if process == side { 1 } else { 9 };
        });
        carry(&mut world, STREAM, 10 * MILLISECOND);
        let second = another_stream(&mut world, SENDER, &socket);
        if side == RECEIVER {
            assert_falls_back(&mut world, second, 3 * MILLISECOND, Fallback::Resources);
        } else {
            assert_eq!(world.send(second, 0), Err(SendError::Kernel(Fallback::Resources)));
        }
        assert!(refusals(&world, side, Refusal::FlowLimit) > 0);
        carry(&mut world, STREAM, MILLISECOND);
    }
}

#[test]
fn all_flows_wait_while_too_much_is_unacknowledged() {
    let (mut world, socket) = pair(Kind::Udp, |_, config| config.limits.send_bytes = 1000);
    let second = another_stream(&mut world, SENDER, &socket);
    world.send(STREAM, 1000).unwrap();
    assert_eq!(world.send(second, 0), Err(SendError::QueueFull));
    assert!(world.run_until(10 * MILLISECOND, is_drained));
    carry(&mut world, second, 10 * MILLISECOND);
}

#[test]
fn rds_messages_between_strangers_wait_and_the_refusal_is_counted() {
    for side in [SENDER, RECEIVER] {
        let (mut world, _) = pair(Kind::Rds, excluding_others(side));
        world.send(STREAM, 100).unwrap();
        world.run_for(10 * SECOND);
        assert!(world.counted(side, Metric::Refused(Refusal::NotAPeer)) > 0);
        assert_eq!((world.outcomes(STREAM, Linked), world.lost(SENDER)), (0, 0));
        assert_eq!(world.counted(SENDER, Metric::DiscoveryMessages) == 0, side == SENDER);
    }
}
