//! Feeds arbitrary bytes to live endpoints, which must survive them and go on serving others.
//!
//! An input is a series of records: a byte that picks a genuine message, a length, and that many
//! bytes to XOR into the message. So every mutation starts from something that reaches deep.

use std::time::Duration;

use super::machine::Datagram;
use super::network::Item;
use super::world::World;
use crate::datagram::Kind;
use crate::link::ChannelId;
use crate::{LinkKind, Metric};

const SETTLING: Duration = Duration::from_millis(5);
const MAX_RECORDS: usize = 32;

/// Two hosts in mid-conversation, a third that looks on, and all that was said.
struct Stage {
    world: World,
    bystander: usize,
    items: Vec<(ChannelId, Item)>,
    datagrams: Vec<Datagram>,
}

impl Stage {
    fn new() -> Self {
        let mut world = World::new(0);
        world.network.capture = Some(Vec::new());
        world.datagram_capture = Some(Vec::new());
        let [sender, receiver, third] = [0, 1, 2].map(|host| world.start(host));
        for kind in [Kind::Udp, Kind::Rds] {
            let (origin, socket) =
                (world.bind(sender, kind, 0, 6000), world.bind(receiver, kind, 0, 5000));
            socket.is_read.set(kind == Kind::Udp);
            let stream = world.stream(&origin, socket.address);
            for length in [10, 5000, 40_000, 10] {
                let _ = world.send(stream, length);
            }
        }
        world.run_for(SETTLING);
        let items = world.network.capture.take().unwrap_or_default();
        let datagrams = world.datagram_capture.take().unwrap_or_default();
        let (origin, socket) =
            (world.bind(third, Kind::Udp, 0, 6000), world.bind(receiver, Kind::Udp, 0, 5001));
        let bystander = world.stream(&origin, socket.address);
        let _ = world.send(bystander, 0);
        world.run_for(SETTLING);
        world.kernels.borrow_mut().is_judged = false;
        Self { world, bystander, items, datagrams }
    }

    fn play(mut self, mut input: &[u8], act: impl Fn(&mut Self, usize, &[u8])) {
        for _ in 0..MAX_RECORDS {
            let [choice, length, rest @ ..] = input else { break };
            let (noise, later) = rest.split_at(rest.len().min((*length).into()));
            act(&mut self, (*choice).into(), noise);
            self.world.run_for(SETTLING / 10);
            input = later;
        }
        let process = self.world.streams[self.bystander].process;
        assert_eq!(self.world.send(self.bystander, 0), Ok(()));
        let has_arrived =
            |world: &World| world.counted(process, Metric::Sent(LinkKind::Verbs)) == 2;
        assert!(self.world.run_until(SETTLING * 4, has_arrived), "another session suffered");
        self.world.run_for(SETTLING * 40);
    }

    fn mutated_item(
        &self,
        choice: usize,
        noise: &[u8],
        wanted: fn(&Item) -> bool,
    ) -> (ChannelId, Item) {
        let items: Vec<_> = self.items.iter().filter(|(_, item)| wanted(item)).collect();
        let (channel, mut item) = items[choice % 128 % items.len()].clone();
        match &mut item {
            Item::Request(bytes) | Item::Packet(bytes) => mutate(bytes, choice, noise),
            Item::Acknowledgement(value) => {
                *value ^= noise.iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte))
            }
            _ => {}
        }
        (channel, item)
    }
}

/// With the choice's top bit set, the message is also cut to the length of the noise.
fn mutate(bytes: &mut Vec<u8>, choice: usize, noise: &[u8]) {
    bytes.resize(if choice < 128 { bytes.len().max(noise.len()) } else { noise.len() }, 0);
    bytes.iter_mut().zip(noise).for_each(|(byte, noise)| *byte ^= noise);
}

/// Packets and acknowledgements on the channels of an open session.
pub fn wire(input: &[u8]) {
    Stage::new().play(input, |stage, choice, noise| {
        let is_traffic = |item: &Item| matches!(item, Item::Packet(_) | Item::Acknowledgement(_));
        let (channel, item) = stage.mutated_item(choice, noise, is_traffic);
        stage.world.network.forge(channel, item);
    });
}

/// Requests for channels, and then packets on those that are accepted.
pub fn handshake(input: &[u8]) {
    Stage::new().play(input, |stage, choice, noise| {
        let is_opening = |item: &Item| match item {
            Item::Packet(bytes) => bytes.len() < 128,
            other => matches!(other, Item::Request(_)),
        };
        let (channel, item) = stage.mutated_item(choice, noise, is_opening);
        stage.world.network.replay(channel, item);
    });
}

/// Datagrams to the discovery and private ports, and queries at a socket's door.
pub fn discovery(input: &[u8]) {
    Stage::new().play(input, |stage, choice, noise| {
        let mut datagram = stage.datagrams[choice % 128 % stage.datagrams.len()].clone();
        mutate(&mut datagram.bytes, choice, noise);
        let mut kernels = stage.world.kernels.borrow_mut();
        let doors: Vec<_> = kernels
            .sockets
            .values()
            .map(|socket| (socket.clone(), datagram.bytes.clone()))
            .collect();
        kernels.doors.extend(doors);
        drop(kernels);
        stage.world.inject(datagram);
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Mostly zeros, so that most of a message stays genuine.
    fn inputs() -> impl Iterator<Item = Vec<u8>> {
        (0..super::super::variable("SIMULATOR_SEEDS", 300)).map(|seed| {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut input = Vec::new();
            for _ in 0..random.usize(1..12) {
                let length = random.u8(..64);
                input.extend([
                    if random.u8(..8) == 0 { random.u8(..) } else { random.u8(..128) },
                    length,
                ]);
                input.extend(
                    (0..length).map(|_| if random.u8(..40) == 0 { 1 << random.u8(..8) } else { 0 }),
                );
            }
            input
        })
    }

    #[test]
    fn damaged_packets_harm_no_other_session() {
        inputs().for_each(|input| wire(&input));
    }

    #[test]
    fn damaged_handshakes_harm_no_session() {
        inputs().for_each(|input| handshake(&input));
    }

    #[test]
    fn damaged_discovery_harms_no_session() {
        inputs().for_each(|input| discovery(&input));
    }
}
