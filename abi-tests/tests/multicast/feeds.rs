//! Numbered feeds between two hosts.

use std::time::Duration;

use harness::{
    Command, Host, Output, Process, Signal, example, first_release, installed, profile_dir,
    require, wait_until,
};

const V4: &str = "239.1.2.3:5000";

fn plain(host: &Host, interface: &str, words: String) -> Command {
    host.command(example("numbered_stream")).words(words).args(["--interface", interface])
}

fn routed(command: Command) -> Command {
    command.routed(5000).env("KEELGRAM_GROUPS", "239.1.2.3,ff05::/16")
}

fn member(host: &Host, interface: &str, group: &str) -> Command {
    plain(host, interface, format!("receive --bind {group}"))
}

fn sender(host: &Host, group: &str) -> Command {
    plain(host, "a1", format!("send --to {group}"))
}

fn start(command: Command) -> Process {
    command.spawn().ready()
}

fn stat(host: &Host, options: &str) -> String {
    host.command(profile_dir().join("keelgram")).arg("stat").words(options).succeed().stdout
}

#[track_caller]
fn assert_whole(member: Process, sent: &Output, link: &str) {
    let received = member.succeed();
    assert_eq!(received.field("received"), sent.field("sent"), "{sent}\n{received}");
    assert_eq!(received.counter(link), sent.field("sent") + 1, "{sent}\n{received}");
}

fn filter(host: &Host, rule: &str) {
    let chain = format!("type filter hook prerouting priority -500; {rule};");
    host.sh(&format!("nft 'table inet t {{ chain c {{ {chain} }}; }}'"));
}

#[test]
fn four_members_get_a_whole_feed_through_pauses_and_loss_and_a_plain_one_hears_it_unchanged() {
    require!(installed(&["nft"]));
    let (a, b) = require!(Host::pair(1));
    filter(&b, "numgen random mod 50 0 drop");
    let members = [(&a, "a1", 0), (&a, "a1", 1000), (&b, "b1", 0), (&b, "b1", 1000)].map(
        |(host, interface, pause)| {
            start(routed(member(host, interface, V4)).words(format!("--pause-ms {pause}")))
        },
    );
    let bystander = start(member(&a, "a1", V4).words("--buffer 100000000"));
    let sent = routed(sender(&a, V4)).words("--count 20000 --min-size 0 --max-size 4000").succeed();
    for (member, link) in members.into_iter().zip(["rx_shm", "rx_shm", "rx_tcp", "rx_tcp"]) {
        assert_whole(member, &sent, link);
    }
    assert_eq!(bystander.succeed().field("received"), 20_000);
    assert_eq!(sent.counter("group_copies"), 2 * 20_001, "{sent}");
}

#[test]
fn the_largest_datagrams_cross_over_ipv6() {
    let ((a, b), group) = (require!(Host::pair(1)), "[ff05::7]:5000");
    let members = [(&a, "a1"), (&b, "b1")]
        .map(|(host, it)| start(routed(member(host, it, group)).words("--pause-ms 300")));
    let sent =
        routed(sender(&a, group)).words("--count 1000 --min-size 0 --max-size 65527").succeed();
    for (member, link) in members.into_iter().zip(["rx_shm", "rx_tcp"]) {
        assert_whole(member, &sent, link);
    }
}

#[test]
fn without_plain_members_no_kernel_copy_leaves() {
    let (a, b) = require!(Host::pair(1));
    let member = start(routed(member(&b, "b1", V4)));
    let sent = routed(sender(&a, V4))
        .env("KEELGRAM_PLAIN_MEMBERS", "off")
        .words("--count 20000")
        .succeed();
    assert_whole(member, &sent, "rx_tcp");
    assert_eq!(sent.counter("group_kernel_copies"), 0, "{sent}");
    assert!(a.kernel_udp().sent < 1000, "{:?}", a.kernel_udp());
}

#[test]
fn a_member_that_no_session_may_reach_hears_the_kernel() {
    require!(installed(&["nft"]));
    for (peers, rule) in
        [("10.9.9.9", "accept"), ("", "meta l4proto tcp drop"), ("", "udp dport 6557 drop")]
    {
        let (a, b) = require!(Host::pair(1));
        filter(&b, rule);
        let member = start(routed(member(&b, "b1", V4)).env("KEELGRAM_PEERS", peers));
        let sent = routed(sender(&a, V4)).words("--count 200 --rate 500").succeed();
        assert_whole(member, &sent, "rx_kernel");
    }
}

#[test]
fn a_feed_loses_nothing_when_its_rail_goes_silent() {
    require!(installed(&["nft"]));
    let (a, b) = require!(Host::pair(2));
    let member = start(routed(member(&b, "b1", V4)));
    let sender = routed(sender(&a, V4)).words("--count 2000 --rate 1000").spawn();
    member.wait_for("flowing");
    filter(&b, "iifname b1 drop");
    assert_whole(member, &sender.succeed(), "rx_tcp");
}

#[test]
fn a_stopped_member_is_left_behind_once_and_counts_its_losses() {
    let (a, b) = require!(Host::pair(1));
    let [stuck, healthy] =
        ["--allow-loss", ""].map(|it| start(routed(member(&b, "b1", V4)).words(it)));
    let sender = routed(sender(&a, V4)).words("--rate 2000 --min-size 9000").spawn();
    stuck.wait_for("flowing");
    stuck.signal(Signal::STOP);
    wait_until("it is left behind", || stat(&a, "").contains("left behind"));
    std::thread::sleep(Duration::from_secs(1));
    stuck.signal(Signal::CONT);
    wait_until("it is back", || !stat(&a, "").contains("left behind"));
    let sent = sender.stop(Signal::TERM);
    assert_whole(healthy, &sent, "rx_tcp");
    let received = stuck.succeed();
    assert!(received.field("lost") > 0, "{received}");
    assert_eq!(received.counter("lost_stall_timeout"), received.field("lost"), "{received}");
    assert_eq!(sent.counter("group_left_behind"), 1, "{sent}");
}

#[test]
fn stat_shows_feeds_and_members() {
    let (a, b) = require!(Host::pair(1));
    let _members = [(&a, "a1"), (&b, "b1")].map(|(host, it)| start(routed(member(host, it, V4))));
    let _sender = routed(sender(&a, V4)).words("--bind 10.77.1.1:4000 --rate 100").spawn();
    let shows = |host: &Host, options: &str, text: &str| {
        wait_until(text, || {
            Vec::from_iter(stat(host, options).split_whitespace()).join(" ").contains(text)
        });
    };
    shows(&a, "", "239.1.2.3:5000 10.77.1.1:4000 10.77.1.2 session");
    shows(&a, "", "239.1.2.3:5000 10.77.1.1:4000 10.77.1.1 shm");
    shows(&b, "", "239.1.2.3:5000 10.77.1.1:4000 this process session");
    shows(&a, "--json", "\"repairs\"");
    shows(&a, "--prometheus", "keelgram_group_lag{");
}

#[test]
fn plain_and_first_release_ends_work_as_before() {
    let old = require!(first_release());
    let (a, b) = require!(Host::pair(1));
    let as_old = |command: Command| command.preload_from(&old).routed(5000);
    let ends: [&dyn Fn(Command) -> Command; 3] = [&routed, &as_old, &|command| command];
    for (index, send_as) in ends.iter().enumerate() {
        let places = [(&a, "a1"), (&b, "b1")].into_iter();
        let members =
            places.flat_map(|(host, it)| ends.map(|end| start(end(member(host, it, V4)))));
        let members: Vec<_> = members.collect();
        let sent = send_as(sender(&a, V4)).words("--count 100 --rate 1000").succeed();
        assert_eq!(sent.counters.get("group_joins").copied(), (index == 0).then_some(2), "{sent}");
        for received in members.into_iter().map(Process::succeed) {
            assert_eq!((received.field("received"), &*received.stderr), (100, ""), "{received}");
            assert_eq!(received.counters.get("rx_errors").copied().unwrap_or(0), 0, "{received}");
        }
    }
}
