//! Verbs over networks that are not the guest's plain rails: bonds, MTUs and traffic classes.

use std::net::Ipv4Addr;
use std::thread::sleep;
use std::time::Duration;

use harness::Host;
use keelgram_ops::stats::Counter;

use crate::lab::{Fault, Site};
use crate::over_verbs::burst;
use crate::stream::{Hosts, Streams, engine_of};
use crate::{Case, cases};

pub const CASES: &[Case<Site>] = cases![
    a_bond_keeps_verbs_when_its_slave_changes,
    unequal_ports_agree_on_an_mtu_at_once,
    a_narrow_switch_settles_on_a_smaller_mtu,
    the_traffic_class_marks_both_directions,
];

/// Soft-RoCE on a slave receives nothing through its bond, so both ends are on the bond itself.
fn a_bond_keeps_verbs_when_its_slave_changes(site: Site) {
    let (host, address) = (Host::current(), Ipv4Addr::new(10, 77, 3, 1).into());
    let _bond = Fault::bond(&host, address, ["slave1", "slave2"]);
    let hosts = Hosts::verbs_only(Site { a: address, b: address, ..site }).with_tcp();
    let streams = Streams::start(&hosts);
    for slave in ["slave2", "slave1"] {
        let messages = || {
            let counter =
                format!("/sys/class/infiniband/rxe_{slave}/ports/1/hw_counters/rdma_recvs");
            std::fs::read_to_string(counter).unwrap().trim().parse::<u64>().unwrap()
        };
        let before = messages();
        host.sh(&format!("ip link set bond0 type bond active_slave {slave}"));
        harness::wait_until("the new slave's device carries the streams", || {
            messages() > before + 100
        });
        streams.await_path(hosts.site);
    }
    print!("(longest pause {} ms) ", streams.finish().as_millis());
}

/// Checks that the streams come to verbs, and that no session ever has to leave them.
fn assert_settles(site: Site) {
    let streams = Streams::start(&Hosts::verbs_only(site).with_tcp());
    // Longer than a path takes to fail and be returned to.
    sleep(Duration::from_secs(2));
    streams.await_path(site);
    for engine in streams.senders.iter().map(|sender| engine_of(sender).expect("an engine")) {
        assert!(engine.counter(Counter::Failovers) == 0 && engine.counter(Counter::Failbacks) <= 1);
    }
    streams.finish();
}

fn unequal_ports_agree_on_an_mtu_at_once(site: Site) {
    for narrow in ["a1", "b1"] {
        let _fault = Fault::standard_mtu(&Host::current(), narrow);
        let sent = burst(&Hosts::verbs_only(site), |command| command);
        assert_eq!(sent.counter("tx_errors"), 0, "{sent}");
    }
}

fn a_narrow_switch_settles_on_a_smaller_mtu(site: Site) {
    let _fault = Fault::rule(&Host::current(), "udp dport 4791 meta length > 1500 drop");
    assert_settles(site);
}

/// Only the sender has the setting. Queue pair 1 is the connection manager's own.
fn the_traffic_class_marks_both_directions(site: Site) {
    let _fault = Fault::rule(&Host::current(), "udp dport 4791 @th,104,24 != 1 ip dscp != 26 drop");
    let hosts = Hosts::verbs_only(site);
    let receiver = hosts.receiver("").spawn().ready();
    let sender =
        hosts.sender("").env("KEELGRAM_TRAFFIC_CLASS", "106").words("--count 50 --max-size 9000");
    crate::stream::assert_intact(&sender.succeed(), &receiver.succeed());
}
