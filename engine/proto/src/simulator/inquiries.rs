//! Kernels that are slow to say which socket a flow is for.

use std::rc::Rc;

use super::ledger::Outcome::Linked;
use super::machine::Socket;
use super::network::VIRTUAL;
use super::stage::*;
use super::world::World;
use crate::Metric;
use crate::datagram::Kind;

/// Sends ten datagrams, which find their way stale and must wait a second for the kernel.
fn park(world: &mut World, socket: &Rc<Socket>) {
    socket.changes.update(|changes| changes + 1);
    world.kernel_delay = SECOND;
    (0..10).for_each(|_| assert_eq!(world.send(STREAM, 100), Ok(())));
    world.run_for(10 * MILLISECOND);
    world.kernel_delay = Default::default();
    assert_eq!(world.outcomes(STREAM, Linked), 1);
}

#[test]
fn only_the_session_that_needs_the_answer_waits_for_it() {
    let (mut world, socket) = connected(Kind::Udp);
    let (third, other_socket) = (world.start(2), world.bind(RECEIVER, Kind::Udp, VIRTUAL, 5001));
    let other = another_stream(&mut world, third, &other_socket);
    park(&mut world, &socket);
    carry(&mut world, other, 10 * MILLISECOND);
    assert_eq!(world.outcomes(STREAM, Linked), 1);
    assert!(world.run_until(SECOND, |world| world.outcomes(STREAM, Linked) == 11));
    assert_eq!(world.counted(SENDER, Metric::Failovers), 0);
}

#[test]
fn what_a_killed_peer_sent_is_delivered_before_its_connection_ends() {
    let (mut world, socket) = connected(Kind::Udp);
    park(&mut world, &socket);
    world.kill(SENDER, false);
    assert!(world.run_until(2 * SECOND, |world| world.outcomes(STREAM, Linked) == 11));
}

#[test]
fn a_repeated_inquiry_frees_the_session_and_the_late_answer_changes_nothing() {
    let (mut world, socket) = connected(Kind::Rds);
    park(&mut world, &socket);
    world.act(RECEIVER, |endpoint| endpoint.repeat_inquiries());
    assert_eq!(world.outcomes(STREAM, Linked), 11);
    world.run_for(2 * SECOND);
    assert_eq!(world.counted(RECEIVER, Metric::Duplicates), 0);
}
