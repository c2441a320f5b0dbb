//! Who is let in, and what happens at each limit.

use super::ledger::Outcome::Linked;
use super::machine::Datagram;
use super::network::Item;
use super::scenario::is_drained;
use super::stage::*;
use super::world::DISCOVERY_PORT;
use crate::envelope::Kind;
use crate::link::{ChannelId, LinkKind};
use crate::session::wire::discovery::{Asker, Body, Discovery, Holder, QUERY_BYTES};
use crate::session::wire::{Ends, Listener, MAX_LISTENERS, Ticket};
use crate::session::{Config, Hindrance};
use crate::stats::Counter;

fn excluding_others(side: usize) -> impl Fn(usize, &mut Config) {
    move |process, config| {
        config.peers = (process == side).then(|| vec!["192.0.2.0/24".parse().unwrap()]);
    }
}

#[test]
fn the_list_of_peers_holds_in_both_directions() {
    let (mut world, _) = pair(Kind::Udp, excluding_others(SENDER));
    assert_eq!(world.send(STREAM, 0), Err(Hindrance::Kernel(Counter::FallbackNotAPeer)));
    assert_eq!(world.counted(SENDER, "discovery_sent"), 0);

    let (mut world, _) = pair(Kind::Udp, excluding_others(RECEIVER));
    assert_falls_back(&mut world, STREAM, MILLISECOND, Counter::FallbackRefused);
    assert_eq!(world.counted(RECEIVER, "refused_not_a_peer"), 1);
}

#[test]
fn a_wrong_or_missing_key_is_named_on_both_sides() {
    for keys in [["one", "two"], ["", "two"], ["one", ""]] {
        let (mut world, _) = pair(Kind::Udp, |process, config| config.key = keys[process].into());
        assert_falls_back(&mut world, STREAM, 3 * MILLISECOND, Counter::FallbackRefused);
        assert_eq!(world.counted(RECEIVER, "refused_key"), 1);
        let notices = format!("{:?}", world.nodes[SENDER].engine.host.notices);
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
    assert_eq!(world.counted(RECEIVER, "refused_key"), 1);
    carry(&mut world, STREAM, MILLISECOND);
    assert_eq!(world.counted(RECEIVER, "failovers"), 0);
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

    assert_eq!(world.counted(RECEIVER, "refused_version"), 2);
    let reply = world.datagram_capture.unwrap().pop().unwrap();
    assert_eq!(
        Discovery::decode(&reply.bytes).unwrap().unwrap().body,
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
    let nonce = Discovery::decode(&query.bytes).unwrap().unwrap().nonce;
    let reply = Discovery { nonce, body: Body::OtherVersion { version: 2 } }.encode();
    world.act(SENDER, |engine| engine.handle_discovery(query.to, query.from.ip(), &reply));
    assert_eq!(world.counted(SENDER, "fallback_refused"), 1);
    let notices = format!("{:?}", world.nodes[SENDER].engine.host.notices);
    assert!(notices.contains("Version { theirs: 2 }"), "{notices}");
}

#[test]
fn only_the_socket_itself_can_answer_or_prove() {
    let (mut world, socket) = pair(Kind::Udp, |_, _| {});
    world.nodes[RECEIVER].is_stopped = true;
    world.datagram_capture = Some(Vec::new());
    world.send(STREAM, 0).unwrap();
    let query = world.datagram_capture.as_mut().unwrap().remove(0);
    let Some(Ok(Discovery { nonce, body: Body::Query { asker, .. } })) =
        Discovery::decode(&query.bytes)
    else {
        panic!("discovery begins with a query");
    };
    let holder = Holder {
        engine: 1,
        port: 2,
        inbox: 3,
        ticket: Ticket { name: 4, seal: 5 },
        listeners: Vec::new(),
    };
    let bytes = Discovery { nonce, body: Body::Answer { holder } }.encode();
    world.act(SENDER, |engine| engine.handle_discovery(query.to, query.from.ip(), &bytes));

    let proof =
        |asker| Discovery { nonce, body: Body::Proof { asker, flow: 1, voucher: 0 } }.encode();
    let loopback = Ends { destination: "127.0.0.1:5000".parse().unwrap(), ..asker.ends };
    world.act(RECEIVER, |engine| {
        engine.handle_discovery(query.from, socket.address.ip(), &proof(asker));
        engine.handle_discovery(
            asker.ends.source,
            socket.address.ip(),
            &proof(Asker { ends: loopback, ..asker }),
        );
    });
    assert_eq!(world.datagram_capture.unwrap().len(), 0);
}

#[test]
fn no_reply_outgrows_its_query() {
    let listener = Listener { link: LinkKind::Tcp, address: "[fd00::1]:1".parse().unwrap() };
    let holder = Holder {
        engine: 0,
        port: 0,
        inbox: 0,
        ticket: Ticket { name: 0, seal: 0 },
        listeners: vec![listener; MAX_LISTENERS],
    };
    let bytes = |body| Discovery { nonce: 0, body }.encode().len();
    assert!(bytes(Body::Answer { holder }) + bytes(Body::Relayed) <= QUERY_BYTES);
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
    assert_eq!(refusals(&world, RECEIVER, Counter::RefusedDiscoveryRate), 902);
}

#[test]
fn sessions_past_their_limit_are_refused() {
    let (mut world, socket) = pair(Kind::Udp, |_, config| config.limits.sessions = 1);
    carry(&mut world, STREAM, 10 * MILLISECOND);
    let latecomer = world.start(2);
    let stream = another_stream(&mut world, latecomer, &socket);
    assert_falls_back(&mut world, stream, 3 * MILLISECOND, Counter::FallbackRefused);
    assert_eq!(world.counted(RECEIVER, "refused_session_limit"), 1);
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
    assert_falls_back(&mut world, early, 5 * MILLISECOND, Counter::FallbackNoLink);
    assert!(world.counted(RECEIVER, "refused_handshake_limit") > 0);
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
            assert_falls_back(&mut world, second, 3 * MILLISECOND, Counter::FallbackResources);
        } else {
            assert_eq!(world.send(second, 0), Err(Hindrance::Kernel(Counter::FallbackResources)));
        }
        assert!(refusals(&world, side, Counter::RefusedFlowLimit) > 0);
        carry(&mut world, STREAM, MILLISECOND);
    }
}

#[test]
fn all_flows_wait_while_too_much_is_unacknowledged() {
    let (mut world, socket) = pair(Kind::Udp, |_, config| config.limits.send_bytes = 1000);
    let second = another_stream(&mut world, SENDER, &socket);
    world.send(STREAM, 1000).unwrap();
    assert_eq!(world.send(second, 0), Err(Hindrance::QueueFull));
    assert!(world.run_until(10 * MILLISECOND, is_drained));
    carry(&mut world, second, 10 * MILLISECOND);
}

#[test]
fn rds_messages_between_strangers_wait_and_the_refusal_is_counted() {
    for side in [SENDER, RECEIVER] {
        let (mut world, _) = pair(Kind::Rds, excluding_others(side));
        world.send(STREAM, 100).unwrap();
        world.run_for(10 * SECOND);
        assert!(world.counted(side, "refused_not_a_peer") > 0);
        assert_eq!((world.outcomes(STREAM, Linked), world.counted(SENDER, "lost")), (0, 0));
        assert_eq!(world.counted(SENDER, "discovery_sent") == 0, side == SENDER);
    }
}
