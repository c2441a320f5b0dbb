//! Reads the carrier and the group port, and hands each message to the engine that it concerns.
//! What the kernel must be asked about it is asked first, with no lock held.

use keelgram_ops::settings;
use keelgram_ops::stats::{self, Counter};
use keelgram_proto::group::{
    Announcement, Channel, GroupMetric, MemberId, Peer, Way, addressed_feed,
};
use keelgram_proto::{Envelope, LinkKind, MAX_UDP_BYTES};
use keelgram_sys::{route, sockaddr};

use super::carrier::Carrier;
use super::engine::Engine;
use super::stripe::Stripe;
use super::{Member, Multicast};

/// Datagrams read from a kernel socket before other tasks get a turn.
const BATCH: usize = 64;

fn addressee(multicast: Multicast, bytes: &[u8]) -> Stripe {
    let sender = addressed_feed(bytes).map(|name| Stripe::for_feed(multicast, name));
    sender.unwrap_or(Stripe::for_receiving(multicast))
}

/// Call under the shard's lock.
pub(super) fn take_from_session(
    multicast: Multicast,
    envelope: &Envelope,
    link: LinkKind,
    bytes: &[u8],
) {
    let from = Peer { local: envelope.destination.ip(), remote: envelope.source };
    addressee(multicast, bytes).with_engine(|engine| {
        engine.handle_message(from, Way::Session, Some(link), bytes);
        engine.hand_output_to_background();
    });
}

pub(super) fn read_carrier(multicast: Multicast, carrier: &Carrier, room: &mut Vec<u8>) {
    room.resize(MAX_UDP_BYTES, 0);
    (0..BATCH).map_while(|_| carrier.kernel().receive_error()).for_each(drop);
    for _ in 0..BATCH {
        let Some((remote, local, length)) = carrier.kernel().receive(room) else { break };
        let is_here = route::local_interface(remote.ip(), sockaddr::scope(remote)).is_some();
        let (way, bytes) = (if is_here { Way::Loopback } else { Way::Kernel }, &room[..length]);
        addressee(multicast, bytes)
            .drive(|engine| engine.handle_message(Peer { local, remote }, way, None, bytes));
    }
}

pub(super) fn read_group_port(multicast: Multicast, carrier: &Carrier) {
    let (receiving, mut room) = (Stripe::for_receiving(multicast), [0; 64]);
    for _ in 0..BATCH {
        let Some((interface, source, group, length)) = carrier.group_port().receive_on(&mut room)
        else {
            break;
        };
        // One that was sent to this host alone may stand for no broadcast.
        if !group.is_multicast() && route::local_interface(group, 0).is_some() {
            continue;
        }
        let channel = Channel { source, group: sockaddr::scoped(group, 0, interface), interface };
        match Announcement::read(channel, &room[..length]) {
            Some(Announcement::Solicitation { port }) => {
                for stripe in Stripe::all(multicast) {
                    stripe.with_engine(|engine| engine.groups().handle_solicitation(port));
                }
            }
            Some(Announcement::Feed(feed)) => {
                let members = members(multicast, &feed.channel);
                receiving.drive(|engine| engine.handle_announcement(feed, members));
            }
            None => stats::add(Counter::from(GroupMetric::Malformed), 1),
        }
    }
    receiving.with_engine(Engine::sweep_soon);
}

/// This process's sockets that have joined, and that Linux would give the channel's datagrams.
fn members(multicast: Multicast, channel: &Channel) -> Vec<MemberId> {
    if !settings::get().groups.contains(channel.group.ip()) {
        return Vec::new();
    }
    let sockets = multicast.runtime.registry().all();
    sockets.iter().map(Member::new).filter(|it| it.hears(channel)).map(Member::id).collect()
}
