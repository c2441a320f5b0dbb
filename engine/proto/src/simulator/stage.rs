//! What the staged situations share.

use std::rc::Rc;
use std::time::Duration;

use super::ledger::Outcome::{Kernel, Linked};
use super::machine::Socket;
use super::network::{VIRTUAL, place};
use super::world::World;
use crate::datagram::Kind;
use crate::link::LinkKind;
use crate::{Config, Fallback, Metric, Notice, Refusal, SendError};

pub const MILLISECOND: Duration = Duration::from_millis(1);
pub const SECOND: Duration = Duration::from_secs(1);
pub const SENDER: usize = 0;
pub const RECEIVER: usize = 1;
pub const STREAM: usize = 0;

/// A sender, a receiver and one stream, with nothing sent yet.
pub fn pair(kind: Kind, adjust: impl Fn(usize, &mut Config)) -> (World, Rc<Socket>) {
    let mut world = World::new(1);
    let usual = world.config.clone();
    for process in [SENDER, RECEIVER] {
        adjust(process, &mut world.config);
        world.start(process);
        world.config = usual.clone();
    }
    let (origin, socket) =
        (world.bind(SENDER, kind, VIRTUAL, 6000), world.bind(RECEIVER, kind, VIRTUAL, 5000));
    world.stream(&origin, socket.address);
    (world, socket)
}

pub fn connected(kind: Kind) -> (World, Rc<Socket>) {
    let (mut world, socket) = pair(kind, |_, _| {});
    carry(&mut world, STREAM, 10 * MILLISECOND);
    (world, socket)
}

/// Sends one datagram, which a link must deliver within `limit`.
#[track_caller]
pub fn carry(world: &mut World, stream: usize, limit: Duration) {
    let before = world.outcomes(stream, Linked);
    assert_eq!(world.send(stream, 100), Ok(()));
    assert!(world.run_until(limit, |world| world.outcomes(stream, Linked) > before));
}

/// Sends three datagrams, which must go through the kernel within `limit`, as must the next.
#[track_caller]
pub fn assert_falls_back(world: &mut World, stream: usize, limit: Duration, reason: Fallback) {
    (0..3).for_each(|_| assert_eq!(world.send(stream, 100), Ok(())));
    assert!(world.run_until(limit, |world| world.outcomes(stream, Kernel) == 3));
    assert_eq!(world.counted(world.streams[stream].process, Metric::FellBack(reason)), 3);
    assert_eq!(world.send(stream, 100), Err(SendError::Kernel(reason)));
}

pub fn another_stream(world: &mut World, process: usize, to: &Socket) -> usize {
    let origin = world.bind(process, to.kind, VIRTUAL, 6000 + world.streams.len() as u16);
    world.stream(&origin, to.address)
}

pub fn rail_in_use(world: &World) -> Option<(LinkKind, usize)> {
    let path = world.nodes[SENDER].endpoint.summaries().next()?.path?;
    Some((path.link, place(path.local).1))
}

/// The refusals at a limit that a process has counted, each of which it has also told its log of.
#[track_caller]
pub fn refusals(world: &World, process: usize, limit: Refusal) -> u64 {
    let notices = world.nodes[process].endpoint.host().notices.iter();
    let told = notices
        .filter(|notice| matches!(notice, Notice::Limited { limit: it, .. } if *it == limit));
    assert_eq!(told.count() as u64, world.counted(process, Metric::Refused(limit)));
    world.counted(process, Metric::Refused(limit))
}
