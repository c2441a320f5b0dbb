//! A busy host is not taken for absent, and where no link works the kernel carries everything.

use crate::comparison::assert_no_worse;
use crate::findings::{Finding, suspect};
use crate::run::Outcome;
use crate::setup::{Fault, Firewall, Link, Nuisance, Reader, Setup, Side};

fn collector() -> Setup {
    Setup { is_answered: false, rate: 1500, size: 1000, ..Setup::calm(Link::Tcp) }
}

fn all_arrived(run: &Outcome) -> Result<(), Finding> {
    let missing = run.crowd.field("sent") - run.server.field("crowd_received");
    suspect(missing == 0, format!("{missing} did not arrive"))
}

fn a_link_carried_all(run: &Outcome) -> Result<(), Finding> {
    all_arrived(run)?;
    suspect(run.counted("fallback_") == 0, "the kernel carried some")
}

#[test]
fn a_crowd_of_new_senders_loses_nothing() {
    let crowd = Setup { crowd: 400, rate: 20_000, size: 500, ..collector() };
    assert_no_worse([crowd], all_arrived);
}

#[test]
fn a_busy_receiver_is_waited_for() {
    let neighbour = Some(Fault::Neighbour { is_stopped: false });
    let setups =
        [Link::Inbox, Link::Door].map(|link| Setup { reader: Reader::Late, ..Setup::calm(link) });
    let remote = Setup { reader: Reader::Late, fault: neighbour, ..collector() };
    assert_no_worse(setups.into_iter().chain([remote]), a_link_carried_all);
}

#[test]
fn a_host_whose_only_engine_is_stopped_gets_what_udp_would_bring() {
    let slowly = Setup { rate: 100, size: 64, reader: Reader::Late, ..collector() };
    assert_no_worse([slowly, Setup { is_answered: true, ..slowly }], all_arrived);
}

#[test]
fn a_stopped_holder_of_the_discovery_port_costs_no_datagram() {
    let setup = Setup { fault: Some(Fault::Neighbour { is_stopped: true }), ..collector() };
    assert_no_worse([setup, Setup { is_answered: true, crowd: 10, ..setup }], all_arrived);
}

fn behind_firewalls(is_late: bool) {
    let setups = Firewall::ACTIONS.into_iter().flat_map(|action| {
        [Side::Server, Side::Clients, Side::Both].map(|side| Setup {
            fault: Some(Fault::Firewall(Firewall { action, side, is_late })),
            is_answered: side != Side::Server,
            ..collector()
        })
    });
    assert_no_worse(setups, |run| {
        all_arrived(run)?;
        suspect(run.crowd.counter("fallback_no_link") > 0, "the reason is not counted")?;
        suspect(run.crowd.stderr.contains("fallback_no_link"), "the reason is not logged")?;
        let delay = run.server.field("crowd_worst_ms");
        suspect(delay <= 500 + 4 * run.machine_delay_ms, format!("nothing flowed for {delay} ms"))
    });
}

#[test]
fn a_firewall_that_admits_only_udp_costs_no_datagram() {
    behind_firewalls(false);
}

#[test]
fn a_firewall_that_goes_up_later_costs_no_datagram() {
    behind_firewalls(true);
}

#[test]
fn a_reader_that_is_behind_sees_no_change_of_path() {
    let firewall = Firewall { action: "drop", side: Side::Clients, is_late: true };
    let setup = Setup {
        fault: Some(Fault::Firewall(firewall)),
        reader: Reader::Stuck,
        crowd: 3,
        rate: 90,
        ..Setup::calm(Link::Tcp)
    };
    assert_no_worse([setup], all_arrived);
}

#[test]
fn a_first_read_after_senders_have_left_keeps_their_order() {
    let unread =
        |link| Setup { reader: Reader::Stuck, rate: 100, milliseconds: 2800, ..Setup::calm(link) };
    assert_no_worse([Link::Inbox, Link::Door, Link::Tcp].map(unread), |run| {
        all_arrived(run)?;
        suspect(run.crowd.counter("fallback_unheard") > 0, "the sender did not leave")
    });
}

#[test]
fn what_waits_at_the_door_is_read_before_what_followed_it_through_the_kernel() {
    let (reader, nuisance) = (Reader::Stuck, Some(Nuisance::Greedy));
    let setup =
        Setup { reader, nuisance, size: 500, milliseconds: 2800, ..Setup::calm(Link::Door) };
    assert_no_worse([setup], |_| Ok(()));
}

#[test]
fn a_black_hole_costs_no_datagram() {
    let behind = |mtu| Setup {
        fault: Some(Fault::BlackHole { mtu }),
        rate: 3000,
        size: 1200,
        ..Setup::calm(Link::Tcp)
    };
    assert_no_worse([1500, 9000].map(behind), a_link_carried_all);
}
