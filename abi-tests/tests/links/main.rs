//! The links, alone and under real programs, in good health and through faults.
//!
//! Tests named `tcp::` run here. Those named `verbs::` run on this machine's RDMA device if it has
//! one. The rest, and all that break things, run in one boot of `scripts/rxe-vm`, which starts this
//! program again with the same arguments.

mod conformance;
mod lab;
mod link_faults;
mod side;
mod tcp_strangers;

use std::env;
use std::process::{Command, ExitCode};

use harness::{installed, repository};
use keelgram_engine::link::LinkKind;
use libtest_mimic::{Arguments, Trial};

use crate::lab::Site;

/// Set for the copy of this program that runs in the guest.
const IN_GUEST: &str = "KG_IN_GUEST";

type Case<T> = (&'static str, fn(T));

/// Lists functions with their names.
#[macro_export]
macro_rules! cases {
    ($($case:ident),* $(,)?) => { &[$((stringify!($case), $case)),*] };
}

fn trials<T: Copy + Send + 'static>(group: &str, cases: &[Case<T>], argument: T) -> Vec<Trial> {
    let trial = |&(name, case): &Case<T>| {
        Trial::test(format!("{group}::{name}"), move || {
            case(argument);
            Ok(())
        })
    };
    cases.iter().map(trial).collect()
}

fn tcp_trials() -> Vec<Trial> {
    let site = Site::loopback(LinkKind::Tcp);
    let groups = [conformance::CASES, tcp_strangers::CASES];
    groups.into_iter().flat_map(|cases| trials("tcp", cases, site)).collect()
}

fn device_trials(site: Site) -> Vec<Trial> {
    trials("verbs", conformance::CASES, site)
}

fn guest_trials() -> Vec<Trial> {
    let [verbs, tcp] = [LinkKind::Verbs, LinkKind::Tcp].map(|kind| Site::rail(kind, 1));
    let groups = [
        device_trials(verbs),
        trials("rxe", link_faults::CASES, verbs),
        trials("guest_kernel", link_faults::CASES, tcp),
        trials("rxe", link_faults::DEVICE_CASES, verbs),
    ];
    groups.into_iter().flatten().collect()
}

fn run_in_guest(own_device: bool) -> bool {
    if let Err(skip) = installed(&["qemu-system-x86_64", "busybox", "cpio", "rdma", "nft"]) {
        skip.report();
        return true;
    }
    let mut guest = Command::new(repository("scripts/rxe-vm"));
    guest.args(["--net", "rails", "--module", "nf_tables", "--timeout", "3000", "--env"]);
    guest.arg(format!("{IN_GUEST}=1"));
    for (name, _) in env::vars().filter(|(name, _)| name.starts_with("KG_")) {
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
        return libtest_mimic::run(&arguments, guest_trials()).exit_code();
    }
    let own_device = Site::own_device();
    let here = tcp_trials().into_iter().chain(own_device.into_iter().flat_map(device_trials));
    let mut is_well = !libtest_mimic::run(&arguments, here.collect()).has_failed();
    if arguments.list {
        libtest_mimic::run(&arguments, guest_trials()).exit();
    }
    if guest_trials().iter().any(|trial| !arguments.is_filtered_out(trial)) {
        is_well &= run_in_guest(own_device.is_some());
    }
    if is_well { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
