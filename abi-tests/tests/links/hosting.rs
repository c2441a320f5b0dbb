//! The verbs link in programs and on hosts that do not make it easy.

use std::io::ErrorKind;
use std::os::unix::net::UnixListener;

use harness::{Host, NOBODY, Process};

use crate::lab::{Fault, Site};
use crate::over_verbs::burst;
use crate::profiles::doctor;
use crate::stream::Hosts;
use crate::{Case, cases};

pub const CASES: &[Case<Site>] = cases![
    a_daemon_that_drops_root_is_reached_and_then_idle,
    a_daemon_that_also_changes_its_root_goes_on_over_tcp,
    a_silent_ibacm_is_never_asked,
    a_child_keeps_the_programs_own_queues,
    an_old_kernel_is_prepared_for_forks,
    doctor_says_why_a_device_is_not_used,
];

fn server(hosts: &Hosts) -> Process {
    hosts.python(Hosts::on_b).words(format!("echo {}", hosts.site.b)).spawn().ready()
}

fn client(hosts: &Hosts) -> Process {
    let client =
        hosts.python(Hosts::on_a).words(format!("call {} {}", hosts.site.b, hosts.site.a)).spawn();
    client.wait_for("round 1 done");
    client
}

fn order(server: &Process, order: &str) {
    server.input(&format!("{order}\n"));
    server.wait_for(&format!("did {order}"));
}

/// One change comes before the first peer, and one in the middle of its session.
fn a_daemon_that_drops_root_is_reached_and_then_idle(site: Site) {
    let hosts = Hosts::verbs_only(site);
    for [first, second] in [["setuid", "nothing"], ["setgroups", "setuid"]] {
        let server = server(&hosts);
        order(&server, first);
        let client = client(&hosts);
        order(&server, second);
        client.input("again\n");
        let called = client.succeed();
        assert_eq!(
            ["tx_verbs", "rx_verbs", "failovers"].map(|it| called.counter(it)),
            [4, 4, 0],
            "{called}"
        );
        order(&server, "rest");
        let served = server.succeed();
        assert!(served.field("busy_percent") <= 5 && served.stderr.is_empty(), "{served}");
    }
}

fn a_daemon_that_also_changes_its_root_goes_on_over_tcp(site: Site) {
    let hosts = Hosts::verbs_only(site).with_tcp();
    let (server, client) = (server(&hosts), client(&hosts));
    ["chroot", "setuid"].iter().for_each(|it| order(&server, it));
    server.wait_for("not using verbs: cannot use /dev/infiniband/rdma_cm");
    client.input("again\n");
    let called = client.succeed();
    assert_eq!([called.counter("rx_verbs"), called.counter("rx_tcp")], [2, 2], "{called}");
    order(&server, "rest");
    assert!(server.finish().field("busy_percent") <= 5);
}

fn a_silent_ibacm_is_never_asked(site: Site) {
    const PATH: &str = "/run/ibacm.sock";
    let ibacm = UnixListener::bind(PATH).expect("the guest has no ibacm");
    burst(&Hosts::verbs_only(site), |command| command);
    std::fs::remove_file(PATH).unwrap();
    ibacm.set_nonblocking(true).unwrap();
    assert_eq!(ibacm.accept().map(drop).map_err(|error| error.kind()), Err(ErrorKind::WouldBlock));
}

fn forker(hosts: &Hosts) -> harness::Command {
    hosts.python(Hosts::on_a).words(format!("fork {} {}", hosts.site.b, hosts.site.a))
}

/// It has libibverbs, and no librdmacm.
fn a_child_keeps_the_programs_own_queues(site: Site) {
    let hosts = Hosts::verbs_only(site);
    let _server = server(&hosts);
    assert_eq!(forker(&hosts).succeed().counter("rx_verbs"), 2);
}

fn an_old_kernel_is_prepared_for_forks(site: Site) {
    let hosts = Hosts::verbs_only(site).with_tcp().with_profile("e810");
    let sent = burst(&hosts, |command| command.env("ADAPTER_FORK_UNSAFE", "1"));
    assert_eq!(sent.assert_printed("ibv_fork_init").counter("tx_tcp"), 0, "{sent}");
    // That call is not the library's to make in a program that has verbs objects.
    let _server = server(&hosts);
    let called = forker(&hosts).env("ADAPTER_FORK_UNSAFE", "1").succeed();
    assert_eq!(called.assert_printed("set RDMAV_FORK_SAFE=1").counter("rx_tcp"), 2, "{called}");
}

fn doctor_says_why_a_device_is_not_used(_: Site) {
    let host = Host::current();
    let devices = keelgram_net::link::devices();
    let file =
        devices.iter().find(|it| it.name == "rxe_a2").and_then(|it| it.file.as_ref()).unwrap();
    let kind = host.write("node_type", "4: RNIC\n");
    let faults = [
        Fault::link_down(&host, "b2-cable"),
        Fault::private(&host, file),
        Fault::replaced(&host, "/sys/class/infiniband/rxe_b1/node_type", &kind),
    ];
    let output = doctor("a1,a2,b2").user(NOBODY).locked_memory(8 << 20).succeed();
    drop(faults);
    for finding in [
        "(Ethernet on a1) is active and connects at 10.77.1.1",
        "(Ethernet on a2) cannot be opened: /dev/infiniband/uverbs",
        "(Ethernet on b1) is not used: it speaks iWARP",
        "(Ethernet on b2) is down",
        "room for about 102 sessions",
    ] {
        output.assert_printed(finding);
    }
    crate::lab::await_rail(&host, "b2");

    // The root of a user namespace is still bound by the limit.
    let inside =
        host.command("unshare").arg("--map-root-user").arg(harness::profile_dir().join("keelgram"));
    let output = inside.words("doctor --udp-ports 5000 --rails a1").locked_memory(64 << 10).run();
    output
        .assert_printed("the limit is 64 KiB, and verbs need")
        .assert_printed("on a1) is not used");
}
