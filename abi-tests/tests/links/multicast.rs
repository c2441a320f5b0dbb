//! A feed over RDMA multicast, from the guest's first host to three members on its second.

use std::thread::sleep;
use std::time::Duration;

use harness::{Output, Process, Signal, example, wait_until};
use keelgram_ops::stats::Counter;
use keelgram_ops::stats::groups::Carriage;

use crate::lab::{Fault, await_rail};
use crate::stream::{Hosts, engine_of};
use crate::{Case, cases};

pub const CASES: &[Case<Hosts>] = cases![
    a_feed_crosses_the_wire_once,
    losses_are_repaired,
    a_fabric_that_drops_all_multicast_loses_nothing,
    a_pulled_cable_loses_nothing,
    a_removed_adapter_loses_nothing,
];

const GROUP: &str = "239.1.2.3";
const ROCE_MULTICAST: &str = "ip daddr 239.1.2.3 udp dport 4791";
/// Reading another process's rows is slow under emulation.
const LOOK_PAUSE: Duration = Duration::from_millis(40);

struct Feed {
    sender: Process,
    members: [Process; 3],
}

impl Feed {
    fn start(hosts: &Hosts) -> Self {
        let stream = example("numbered_stream");
        let receive = format!("receive --bind {GROUP}:5000 --interface b1 --idle-ms 60000");
        let member = hosts.on_b(&stream).env("KEELGRAM_GROUPS", GROUP).words(receive);
        let members = [(); 3].map(|()| member.clone().spawn()).map(Process::ready);
        let send = format!("send --bind 10.77.1.1:0 --to {GROUP}:5000 --interface a1");
        let sender = hosts.on_a(&stream).words(send).words("--rate 200 --min-size 6000");
        let sender = sender.env("KEELGRAM_GROUPS", GROUP).env("KEELGRAM_PLAIN_MEMBERS", "off");
        Self { sender: sender.spawn(), members }
    }

    #[track_caller]
    fn await_carriage(&self, wanted: Carriage) {
        wait_until(&format!("all are served by {wanted:?}"), || {
            sleep(LOOK_PAUSE);
            let rows = engine_of(&self.sender).map(|it| it.groups).unwrap_or_default();
            rows.iter().filter(|row| row.carriage == wanted).count() == self.members.len()
        });
    }

    /// Lets this many more reach the last member.
    #[track_caller]
    fn carry(&self, datagrams: u64) {
        let received = || {
            sleep(LOOK_PAUSE);
            engine_of(&self.members[2]).map_or(0, |it| it.counter(Counter::RxPkts))
        };
        let goal = received() + datagrams;
        wait_until("the feed goes on", || received() >= goal);
    }

    fn finish(self) -> Output {
        let sent = self.sender.stop(Signal::TERM);
        for received in self.members.map(Process::succeed) {
            assert_eq!(received.field("received"), sent.field("sent"), "{sent}\n{received}");
        }
        let names = ["group_multicasts", "group_copies", "group_repairs", "group_kernel_copies"];
        println!("{} sent: {:?}", sent.field("sent"), names.map(|name| (name, sent.counter(name))));
        sent
    }
}

fn a_feed_crosses_the_wire_once(hosts: Hosts) {
    let wire = || {
        hosts
            .a
            .sh("cat /sys/class/net/a1/statistics/tx_bytes")
            .trim()
            .parse::<u64>()
            .expect("bytes")
    };
    let before = wire();
    let feed = Feed::start(&hosts);
    feed.await_carriage(Carriage::Fabric);
    feed.carry(600);
    let sent = feed.finish();
    let crossings = (wire() - before) as f64 / sent.field("bytes") as f64;
    println!("it crossed the wire {crossings:.2} times");
    assert!((1.0..1.3).contains(&crossings), "{crossings}: {sent}");
}

fn losses_are_repaired(hosts: Hosts) {
    let rule = format!("iifname b1 {ROCE_MULTICAST} numgen random mod 50 0 drop");
    let _loss = Fault::rule(&hosts.b, &rule);
    let feed = Feed::start(&hosts);
    feed.await_carriage(Carriage::Fabric);
    feed.carry(600);
    let sent = feed.finish();
    let [copies, repairs] = ["group_copies", "group_repairs"].map(|name| sent.counter(name));
    assert!(repairs > 0 && copies + repairs < sent.field("sent") / 2, "{sent}");
}

fn a_fabric_that_drops_all_multicast_loses_nothing(hosts: Hosts) {
    through(&hosts, || Fault::rule(&hosts.b, &format!("{ROCE_MULTICAST} drop")));
}

fn through(hosts: &Hosts, fault: impl FnOnce() -> Fault) {
    let feed = Feed::start(hosts);
    feed.await_carriage(Carriage::Fabric);
    let fault = fault();
    feed.await_carriage(Carriage::Session);
    feed.carry(100);
    drop(fault);
    await_rail(&hosts.a, "a1");
    feed.await_carriage(Carriage::Fabric);
    feed.carry(100);
    feed.finish();
}

fn a_pulled_cable_loses_nothing(hosts: Hosts) {
    through(&hosts, || Fault::link_down(&hosts.a, "a1-cable"));
}

fn a_removed_adapter_loses_nothing(hosts: Hosts) {
    through(&hosts, || Fault::adapter_removed(&hosts.a, "a1"));
    through(&hosts, || Fault::adapter_removed(&hosts.b, "b1"));
}
