//! The library is a good guest, opens no new door, and outlasts shortages and faults.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use harness::{
    Host, PATIENCE, Signal, cases, example, installed, knob, library, repository, require,
};

#[test]
fn manners() {
    cases::check(|host| host.python("abi-tests/cases/manners.py"));
}

#[test]
fn other_users() {
    cases::check(|host| host.python("abi-tests/cases/trust.py"));
}

#[test]
fn robustness() {
    let soak = knob("ABI_SOAK_SECONDS", 4);
    cases::check(|host| {
        let cases =
            host.python("abi-tests/cases/robustness.py").env("ABI_SOAK_SECONDS", soak.to_string());
        cases.deadline(PATIENCE + Duration::from_secs(soak))
    });
}

#[test]
fn a_socket_is_reached_only_at_the_address_it_bound() {
    for kind in ["", "--rds"] {
        let (a, b) = require!(Host::pair(2));
        let stream = |host: &Host| {
            host.command(example("numbered_stream")).routed(5000).env("KEELGRAM_LINGER", "1s")
        };
        let receive = |address| {
            stream(&b).words(format!("receive {kind} --bind {address}:5000")).spawn().ready()
        };
        let send = || {
            stream(&a)
                .words(format!("send {kind} --bind 10.77.1.1:0 --to 10.77.1.2:5000 --count 20"))
        };

        let bystanders = ["127.0.0.1", "10.77.2.2"].map(receive);
        send().run();
        let intended = receive("10.77.1.2");
        assert!(send().succeed().counter("tx_tcp") >= 20);
        assert_eq!(intended.succeed().field("received"), 20);
        for bystander in bystanders {
            assert_eq!(bystander.stop(Signal::KILL).stdout, "ready\n");
        }
    }
}

fn inspect(tool: &str, options: &str) -> String {
    Host::current().command(tool).words(options).arg(library()).succeed().stdout
}

#[test]
fn the_library_exports_its_listed_hooks_and_nothing_else() {
    require!(installed(&["nm"]));
    let listed = fs::read_to_string(repository("preload/exports.txt")).expect("the list of hooks");
    let listed: BTreeSet<_> = listed
        .lines()
        .filter(|line| !line.starts_with('#'))
        .flat_map(str::split_whitespace)
        .collect();
    let exported = inspect("nm", "--dynamic --defined-only --format=just-symbols");
    let differing: Vec<_> =
        listed.symmetric_difference(&exported.lines().collect()).copied().collect();
    assert!(differing.is_empty(), "exported or listed, but not both: {differing:?}");
}

#[test]
fn the_library_needs_only_the_c_runtime() {
    require!(installed(&["readelf"]));
    let dynamic = inspect("readelf", "--dynamic");
    let needed: Vec<_> = dynamic.lines().filter(|line| line.contains("(NEEDED)")).collect();
    let runtime = ["[libc.so", "[libm.so", "[libgcc_s.so", "[ld-linux"];
    assert!(!needed.is_empty(), "{dynamic}");
    assert!(
        needed.iter().all(|line| runtime.iter().any(|name| line.contains(name))),
        "{needed:#?}"
    );
}

#[test]
fn two_copies_of_the_library_are_harmless() {
    let elsewhere = Host::current();
    let both = format!("{} {}", library().display(), elsewhere.stage(&library()).display());
    cases::compare_loaded(
        |host| host.python("abi-tests/cases/descriptors.py"),
        |command| command.env("LD_PRELOAD", &both),
    );
    let host = require!(Host::new());
    let stream = || host.command(example("numbered_stream")).routed(5000).env("LD_PRELOAD", &both);
    let receiver = stream().words("receive --bind 127.0.0.1:5000").spawn().ready();
    let sent = stream().words("send --to 127.0.0.1:5000 --count 10000").succeed();
    assert_eq!((sent.counter("tx_shm"), sent.stderr.as_str()), (10_001, ""));
    receiver.succeed();
}
