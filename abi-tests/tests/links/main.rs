//! The links, alone and under real programs, in good health and through faults.
//!
//! Tests in `tcp::` run here. Those in `verbs::` run on this machine's RDMA device if it has
//! one. Otherwise they join those in `guest::` in one boot of `scripts/rxe-vm`, which starts this
//! program again with the same arguments.

mod capture;
mod conformance;
mod crowds;
mod fabric;
mod failover;
mod hosting;
mod lab;
mod link_faults;
mod mixed_releases;
mod multicast;
mod over_verbs;
mod profiles;
mod shards;
mod side;
mod stream;
mod tcp_strangers;

use std::env;
use std::process::{Command, ExitCode};

use harness::{Skip, example, installed, knob, other_users, repository};
use keelgram_net::link::LinkKind;
use libtest_mimic::{Arguments, Trial};

use crate::lab::Site;
use crate::stream::Hosts;

/// Set for the copy of this program that runs in the guest.
const IN_GUEST: &str = "ABI_IN_GUEST";

type Case<T> = (&'static str, fn(T));

/// Lists functions with their names.
#[macro_export]
macro_rules! cases {
    ($($case:ident),* $(,)?) => { &[$((stringify!($case), $case)),*] };
}

/// A trial for each case, which gets a fresh result of `prepare`.
fn trials<T: 'static>(
    group: &str,
    cases: &[Case<T>],
    prepare: impl Fn() -> Result<T, Skip> + Copy + Send + 'static,
) -> Vec<Trial> {
    let trial = |&(name, case): &Case<T>| {
        Trial::test(format!("links::{group}::{name}"), move || {
            prepare().map_or_else(|skip| skip.report(), case);
            Ok(())
        })
    };
    cases.iter().map(trial).collect()
}

fn tcp_trials() -> Vec<Trial> {
    let loopback = || Ok(Site::loopback(LinkKind::Tcp));
    let groups = [
        trials("tcp", conformance::CASES, loopback),
        trials("tcp", tcp_strangers::CASES, loopback),
        trials("tcp::shards", shards::CASES, Hosts::namespaces),
        trials("tcp::shards", shards::NAMESPACE_CASES, Hosts::namespaces),
        trials("tcp::failover", failover::PULL_CASES, Hosts::namespaces),
        trials("tcp::failover", failover::CASES, Hosts::namespaces),
        trials("tcp::failover", failover::LONG_CASES, Hosts::namespaces),
        trials("tcp::failover", failover::NAMESPACE_CASES, Hosts::namespaces),
    ];
    groups.into_iter().flatten().collect()
}

fn verbs_trials(site: Site) -> Vec<Trial> {
    let groups = [
        trials("verbs", conformance::CASES, move || Ok(site)),
        trials("verbs::one_device", over_verbs::BASIC_CASES, move || {
            Ok(Site { b: site.a, ..site })
        }),
        trials("verbs", over_verbs::CASES, move || Ok(site)),
        trials("verbs::capture", capture::CASES, move || Ok(site)),
        trials("verbs", over_verbs::LIMIT_CASES, move || other_users().map(|()| site)),
    ];
    groups.into_iter().flatten().collect()
}

fn wants_real_time() -> bool {
    knob("ABI_GUEST_REAL_TIME", 0) != 0
}

/// Whether the clock counts instructions, so that a pause is the same on a busy machine.
fn is_clock_counted() -> bool {
    env::var_os(IN_GUEST).is_some() && !wants_real_time()
}

fn profile_trials(profile: &'static str) -> Vec<Trial> {
    let hosts = move || Ok(Hosts::guest().with_profile(profile));
    let mut groups = vec![profiles::CASES, failover::PULL_CASES];
    if profile == "connectx" {
        groups.push(profiles::RESET_CASES);
    }
    if knob("ABI_GUEST_PROFILES", 0) != 0 {
        groups.extend([failover::CASES, failover::LONG_CASES, failover::ADAPTER_CASES]);
    }
    groups
        .into_iter()
        .flat_map(|cases| trials(&format!("guest::profile::{profile}"), cases, hosts))
        .collect()
}

fn guest_trials() -> Vec<Trial> {
    let [verbs, tcp] = [LinkKind::Verbs, LinkKind::Tcp].map(|kind| move || Ok(Site::rail(kind, 1)));
    let groups = [
        // First: once this process has opened a link, librdmacm keeps its devices from being removed.
        trials("guest::failover", failover::PULL_CASES, || Ok(Hosts::guest())),
        trials("guest::failover", failover::CASES, || Ok(Hosts::guest())),
        trials("guest::failover", failover::LONG_CASES, || Ok(Hosts::guest())),
        trials("guest::failover", failover::ADAPTER_CASES, || Ok(Hosts::guest())),
        trials("guest::multicast", multicast::CASES, || Ok(Hosts::guest())),
        profiles::NAMES.into_iter().flat_map(profile_trials).collect(),
        trials("guest::fabric", fabric::CASES, verbs),
        trials("guest::hosting", hosting::CASES, verbs),
        trials("guest::crowds", crowds::CASES, verbs),
        trials("guest::shards", shards::CASES, || {
            Ok(Hosts::verbs_only(Site::rail(LinkKind::Verbs, 1)))
        }),
        trials("guest::first_release", mixed_releases::CASES, harness::first_release),
        verbs_trials(Site::rail(LinkKind::Verbs, 1)),
        trials("guest::rail", over_verbs::BASIC_CASES, verbs),
        trials("guest::suite", over_verbs::SUITE_CASES, verbs),
        trials("guest::setup", over_verbs::SETUP_CASES, verbs),
        trials("guest::tcp_link", link_faults::CASES, tcp),
        trials("guest::verbs_link", link_faults::CASES, verbs),
        trials("guest::verbs_link", link_faults::DEVICE_CASES, verbs),
    ];
    groups.into_iter().flatten().collect()
}

fn run_in_guest(selected: &[Trial], own_device: bool) -> bool {
    if let Err(skip) = installed(&["busybox", "cpio", "rdma", "nft"]) {
        skip.report();
        return true;
    }
    // The compiler is slow under emulation.
    for name in ["numbered_stream", "rds_echo"] {
        example(name);
    }
    for name in ["forking_client", "busy_threads"] {
        harness::test_program(name);
    }
    profiles::build();
    if selected.iter().any(|trial| trial.name().contains("first_release")) {
        // If it is not to be had, its tests say so.
        let _ = harness::first_release();
    }
    let mut guest = Command::new(repository("scripts/rxe-vm"));
    guest.args(["--net", "rails", "--module", "nf_tables", "--timeout", "3000", "--env"]);
    guest.arg(format!("{IN_GUEST}=1"));
    guest.args(["--clock", if wants_real_time() { "real" } else { "counted" }]);
    guest.args(["--kernel", &env::var("ABI_GUEST_KERNEL").unwrap_or("linux-image-amd64".into())]);
    for (name, _) in env::vars().filter(|(name, _)| name.starts_with("ABI_")) {
        guest.args(["--env", &name]);
    }
    guest.args(["--env", "CI", "--"]).arg(env::current_exe().expect("the test's own path"));
    guest.args(env::args().skip(1)).args(own_device.then_some("--skip=verbs::"));
    guest.status().expect("scripts/rxe-vm").success()
}

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    // Faults are host-wide, and timeouts assume that a test has the machine's attention.
    arguments.test_threads = Some(1);
    if env::var_os(IN_GUEST).is_some() {
        // The guest has no udev to let plain users at its devices.
        harness::Host::current().sh("chmod 666 /dev/infiniband/*");
        return libtest_mimic::run(&arguments, guest_trials()).exit_code();
    }
    let own_device = Site::own_device();
    let here = tcp_trials().into_iter().chain(own_device.into_iter().flat_map(verbs_trials));
    let mut is_well = !libtest_mimic::run(&arguments, here.collect()).has_failed();
    if arguments.list {
        libtest_mimic::run(&arguments, guest_trials()).exit();
    }
    let mut selected = guest_trials();
    selected.retain(|trial| !arguments.is_filtered_out(trial));
    if !selected.is_empty() {
        is_well &= run_in_guest(&selected, own_device.is_some());
    }
    if is_well { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
