//! Programs that must run untouched, and unrouted.

use std::fs;
use std::path::{Path, PathBuf};

use harness::{Command, Host, NOBODY, PYTHON, installed, library, other_users, require};

use crate::builds::Linking::{Dynamic, Static, StaticWithCgo};
use crate::builds::{Build, each_build};
use crate::common::KEELGRAM;
use crate::launched;

/// Returns what the client printed on standard error.
#[track_caller]
fn run_unrouted(host: &Host, build: &Build, client: Command) -> String {
    let _server = host.command(build.program("subject")).words("serve 5000").spawn().ready();
    let output = client.words("ask 5000 5").succeed();
    assert_eq!(output.field("echoed"), 5);
    assert_eq!(output.counters.get("fallback_no_engine").unwrap_or(&0), &0, "{output}");
    output.stderr
}

/// A copy of the program with `new` in place of every `old`.
fn altered(host: &Host, program: &Path, old: &[u8], new: &[u8]) -> PathBuf {
    let mut bytes = fs::read(program).unwrap();
    for place in 0..bytes.len() {
        if bytes[place..].starts_with(old) {
            bytes[place..place + new.len()].copy_from_slice(new);
        }
    }
    host.write("bytes", bytes);
    host.sh("install bytes altered");
    host.scratch().join("altered")
}

#[test]
fn an_unknown_version_or_an_unknown_site_is_named() {
    each_build(&[Static, Dynamic], |host, build| {
        let changes: [(&[u8], &[u8], _); 2] = [
            (b"go1.", b"go9.", "unrouted, because it was built with go9."),
            (b"runtime.exitThread", b"runtime.quit", "its runtime.exitThread is missing"),
        ];
        for (old, new, warning) in changes {
            let program = altered(host, &build.program("subject"), old, new);
            let printed = run_unrouted(host, build, build.routed(host, &program));
            assert!(printed.contains(warning) && printed.lines().count() == 1, "{printed}");
        }
    });
}

#[test]
fn the_setting_turns_it_off() {
    each_build(&[Static, Dynamic], |host, build| {
        let client = build.routed(host, &build.program("subject")).env("KEELGRAM_GO", "off");
        assert!(!run_unrouted(host, build, client).contains("Go program"));
    });
}

#[test]
fn a_policy_against_writable_code_is_obeyed() {
    /// `PR_SET_MDWE`, as systemd's `MemoryDenyWriteExecute` sets it.
    const DENY: &str = "import ctypes, os, sys
assert ctypes.CDLL(None).prctl(65, 1, 0, 0, 0) == 0, 'PR_SET_MDWE needs Linux 6.3'
os.execv(sys.argv[1], sys.argv[1:])";
    each_build(&[Static, Dynamic], |host, build| {
        let probe = host.command(PYTHON).args(["-Sc", DENY, "/bin/true"]).run();
        require!(probe.status.success().then_some(()).ok_or(harness::Skip(probe.stderr)));
        let client = launched(host, PYTHON.as_ref()).args(["-Sc", DENY]);
        let printed = run_unrouted(host, build, client.arg(build.program("subject")));
        assert!(printed.contains("because its code may not be changed here"), "{printed}");
    });
}

#[test]
fn a_static_program_with_cgo_draws_a_warning() {
    each_build(&[StaticWithCgo], |host, build| {
        let printed = run_unrouted(host, build, launched(host, &build.program("subject")));
        assert!(printed.contains("is statically linked"), "{printed}");
    });
}

#[test]
fn a_privileged_file_keeps_its_privileges() {
    require!(other_users());
    require!(installed(&["setcap"]));
    each_build(&[Static], |host, build| {
        host.stage(&build.program("subject"));
        host.stage(&library());
        host.sh("install -m 4755 subject setuid
            install subject capable; setcap cap_net_bind_service=ep capable
            echo 1024 >/proc/sys/net/ipv4/ip_unprivileged_port_start");
        for start in ["./setuid", "./capable", "env ./setuid", "env ./capable"] {
            let command = host.command(KEELGRAM).user(NOBODY).words("run --udp-ports 53 --");
            let server = command.words(start).words("serve 53").spawn().ready();
            server.wait_for("is setuid, setgid or has capabilities");
            host.command("./subject").words("ask 53 5").succeed();
        }
    });
}
