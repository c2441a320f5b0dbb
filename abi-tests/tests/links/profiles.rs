//! Real programs under the limits of each family of adapters: see `programs/adapter_profile.c`.

use std::fs;
use std::path::PathBuf;

use harness::{Command, Host, NOBODY, build_c, profile_dir};
use keelgram_net::link::LinkKind;

use crate::lab::{Fault, Site};
use crate::over_verbs::{assert_device_carries, burst};
use crate::stream::{Hosts, Streams};
use crate::{Case, cases};

pub const NAMES: [&str; 4] = ["connectx", "broadcom", "e810", "omnipath"];

pub const CASES: &[Case<Hosts>] = cases![
    doctor_connects_and_reports_what_was_granted,
    streams_arrive_and_the_device_counts_them,
    silent_loss_under_load_pauses_briefly,
];

/// For the ConnectX profile.
pub const RESET_CASES: &[Case<Hosts>] =
    cases![a_device_that_disowns_its_queues_leaks_no_descriptor];

/// The stand-in for librdmacm. It names the real one by its path, since their names are the same.
pub fn build() -> PathBuf {
    let (source, real) =
        ("abi-tests/programs/adapter_profile.c", "/usr/lib/x86_64-linux-gnu/librdmacm.so.1");
    let alias = build_c(
        source,
        "real-librdmacm.so",
        &["-shared", "-fPIC", "-Wl,-soname", "-Xlinker", real],
    );
    let flags =
        ["-shared", "-fPIC", "-Wl,--no-as-needed", alias.to_str().expect("a name"), "-libverbs"];
    build_c(source, "librdmacm.so.1", &flags)
}

pub fn impose(host: &Host, command: Command, profile: &str) -> Command {
    let staged = host.stage(&build());
    command.env("LD_LIBRARY_PATH", staged.with_file_name("")).env("ADAPTER_PROFILE", profile)
}

pub fn doctor(rails: &str) -> Command {
    let command = Host::current().command(profile_dir().join("keelgram"));
    command.words(format!("doctor --udp-ports 5000 --rails {rails}"))
}

fn doctor_connects_and_reports_what_was_granted(hosts: Hosts) {
    let profile = hosts.profile.expect("a profile");
    let inline_bytes =
        [256, 96, 101, 0][NAMES.iter().position(|it| *it == profile).expect("a name")];
    let output =
        impose(&hosts.a, doctor("a1"), profile).user(NOBODY).locked_memory(8 << 20).succeed();
    output.assert_printed(&format!("connects at 10.77.1.1: MTU 4096, {inline_bytes} bytes inline"));
}

/// The first is of datagrams about as long as what goes inline.
fn streams_arrive_and_the_device_counts_them(hosts: Hosts) {
    let hosts = Hosts::verbs_only(hosts.site).with_profile(hosts.profile.expect("a profile"));
    let short = |command: Command| command.words("--count 1000 --min-size 16 --max-size 300");
    let receiver = hosts.receiver("").spawn().ready();
    crate::stream::assert_intact(&short(hosts.sender("")).succeed(), &receiver.succeed());
    assert_device_carries(200, || burst(&hosts, |command| command));
}

/// The ConnectX profile's adapter would take over 4 s to give up.
fn silent_loss_under_load_pauses_briefly(hosts: Hosts) {
    let sender = hosts.sender("").words("--max-size 20000");
    let streams = Streams::of(sender, hosts.receiver(""), hosts.site);
    let _fault = Fault::silence(&hosts.a, "a1, b1");
    streams.await_path(Site::rail(LinkKind::Verbs, 2));
    crate::failover::report(streams);
}

fn a_device_that_disowns_its_queues_leaks_no_descriptor(hosts: Hosts) {
    let streams = Streams::start(&hosts);
    // One for each context's own events, and one for each pool.
    let channels = || {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", streams.senders[0].pid())).unwrap();
        let targets = descriptors.flatten().flat_map(|entry| fs::read_link(entry.path()));
        targets.filter(|target| target.ends_with("anon_inode:[infinibandevent]")).count()
    };
    let before = channels();
    assert!(before >= 3, "{before}");
    let fault = Fault::adapter_removed(&hosts.a, "a1");
    streams.await_path(Site::rail(LinkKind::Verbs, 2));
    drop(fault);
    streams.await_path(hosts.site);
    // The other rail's pool lingers.
    assert_eq!(channels(), before + 1);
    // A context that nothing follows would keep its device from going.
    drop(Fault::adapter_removed(&hosts.a, "a2"));
    streams.finish();
}
