//! The library is a good guest, opens no new door, and outlasts shortages and faults.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use harness::{
    Command, Host, NOBODY, Output, PATIENCE, PYTHON, Signal, Skip, cases, example, installed, knob,
    library, other_users, repository, require, wait_until,
};

#[test]
fn manners() {
    cases::check(|host| host.python("abi-tests/cases/manners.py"));
}

#[test]
fn strangers() {
    cases::check(|host| host.python("abi-tests/cases/trust.py"));
}

#[test]
fn rings_between_users() {
    cases::check(|host| host.python("abi-tests/cases/other_users.py"));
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

/// Sends 20 datagrams from root on one host to `NOBODY` on the other, while a third user runs
/// `meanwhile` there.
fn send_past_a_third_user(
    patience: &str,
    meanwhile: impl Fn(&Host) -> Command,
) -> Result<Output, Skip> {
    other_users()?;
    let (a, b) = Host::pair(1)?;
    let stream = |host: &Host| host.command(example("numbered_stream")).routed(5000);
    let receiver = stream(&b).user(NOBODY).words("receive --bind 10.77.1.2:5000").spawn().ready();
    wait_until("the receiver's engine is up", || b.listens("udp", 6556));
    let third = meanwhile(&b).user(NOBODY - 1).spawn().ready();
    let sender = stream(&a).env("KEELGRAM_DISCOVERY_TIMEOUT", patience);
    let sent = sender.words("send --to 10.77.1.2:5000 --count 20").succeed();
    assert_eq!(receiver.succeed().field("received"), 20);
    assert!(!third.has_ended(), "{}", third.finish());
    Ok(sent)
}

#[test]
fn another_users_engine_relays_discovery() {
    let engine = |host: &Host| {
        host.command(example("numbered_stream")).routed(5001).words("receive --bind 0.0.0.0:5001")
    };
    assert_eq!(require!(send_past_a_third_user("30s", engine)).counter("tx_tcp"), 21);
}

#[test]
fn another_user_on_the_discovery_port_only_forces_kernel_udp() {
    const MIRROR: &str = "import socket
s = socket.socket(type=socket.SOCK_DGRAM)
s.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
s.bind(('10.77.1.2', 6556))
print('ready', flush=True)
while True: s.sendto(*s.recvfrom(999))";
    let squatter = |host: &Host| host.command(PYTHON).args(["-Sc", MIRROR]);
    assert_eq!(require!(send_past_a_third_user("250ms", squatter)).counter_sum("fallback_"), 21);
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
    let runtime =
        ["[libc.so", "[libm.so", "[libdl.so", "[libpthread.so", "[libgcc_s.so", "[ld-linux"];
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
