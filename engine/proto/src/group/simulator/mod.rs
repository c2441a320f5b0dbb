//! Runs real engines on a virtual clock, through joins, leaves, deaths, loss and reordering.
//!
//! A seed decides everything, so a failure replays:
//!
//! ```sh
//! SIMULATOR_FIRST_SEED=1234 SIMULATOR_SEEDS=1 SIMULATOR_TRACE=1 cargo test -p keelgram-proto group_seeds
//! ```

mod network;
mod scenario;
#[cfg(test)]
mod tests;
mod world;

use std::time::Duration;

use self::network::channel;
use self::world::{FEED, World};

/// Feeds arbitrary bytes to engines in mid-feed, which must survive them.
///
/// An input is a series of records: a byte that picks a genuine packet, a length, and that many
/// bytes to XOR into the packet. So every mutation starts from something that reaches deep.
pub fn fuzz(mut input: &[u8]) {
    const STEP: Duration = Duration::from_micros(20);
    let mut world = World::new(0, &[0, 1]);
    (1..=2).for_each(|engine| world.add_socket(vec![engine], true));
    (world.network().fabric_loss, world.network().is_fuzzed) = (Some(0.3), true);
    world.sender().open(FEED, channel(), false);
    let mut genuine = std::collections::BTreeMap::new();
    for step in 0..200 {
        let _ = world.try_send(if step % 8 == 0 { 1500 } else { 8 });
        genuine.extend(world.network().in_flight.clone());
        world.run_for(if step % 16 == 15 { Duration::from_millis(5) } else { STEP });
    }
    let genuine: Vec<_> = genuine.into_values().collect();
    while let [pick, length, rest @ ..] = input {
        let (noise, later) = rest.split_at(rest.len().min(usize::from(*length)));
        let (engine, mut packet) = genuine[usize::from(*pick) * genuine.len() / 256].clone();
        let bytes = packet.bytes();
        bytes.resize(bytes.len().max(noise.len()), 0);
        bytes.iter_mut().zip(noise).for_each(|(byte, noise)| *byte ^= noise);
        world.hand(engine, packet);
        world.run_for(STEP);
        input = later;
    }
    world.run_for(Duration::from_millis(20));
}
