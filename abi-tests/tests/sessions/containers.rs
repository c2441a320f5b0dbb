//! Network namespaces that share a directory, and so memory.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use harness::{Command, Host, Output, Process, Signal, other_users, require};

use crate::{assert_carried, receive, send};

fn directory(host: &Host, mode: u32) -> PathBuf {
    let path = host.scratch().join("shared");
    fs::create_dir(&path).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
    path
}

fn sharing(command: Command, directory: &Path) -> Command {
    command.env("KEELGRAM_SHARED_DIR", directory)
}

fn files_in(directory: &Path) -> usize {
    fs::read_dir(directory).unwrap().count()
}

#[track_caller]
fn assert_shared_memory(sent: &Output, receiver: Process) -> Output {
    let received = receiver.succeed();
    assert_eq!(received.field("received"), sent.field("sent"));
    assert!(sent.counter("tx_shm") > sent.field("sent"), "{sent}");
    assert_eq!(received.counter("rx_shm"), sent.counter("tx_shm"), "{received}");
    let others = ["tx_tcp", "lost_", "fallback_", "rx_errors"].map(|name| sent.counter_sum(name));
    assert_eq!(others, [0; 4], "{sent}");
    received
}

#[test]
fn a_paused_reader_in_another_container_loses_nothing_and_no_file_is_left() {
    require!(other_users());
    for (kind, options) in [
        ("", "--count 20000 --max-size 65507"),
        ("--rds", "--count 500 --max-size 1048576 --bind 10.77.1.1:0"),
    ] {
        let (a, b) = require!(Host::pair(1));
        let shared = directory(&a, 0o1777);
        let receiver = sharing(receive(&b), &shared).words(kind).words("--pause-ms 500");
        let receiver = receiver.user(1001).spawn().ready();
        let sent = sharing(send(&a, options), &shared).words(kind).words("--min-size 0").succeed();
        assert_shared_memory(&sent, receiver);
        assert!(sent.counter("stalls_recvd") > 0, "{sent}");
        assert_eq!(files_in(&shared), 0);
    }
}

#[test]
fn shared_memory_can_be_the_only_link_and_a_killed_process_is_cleared_away() {
    let (a, b) = require!(Host::pair(1));
    let shared = directory(&a, 0o700);
    let only = |command| sharing(command, &shared).env("KEELGRAM_LINKS", "shm");
    let (receiver, sender) = (only(receive(&b)).spawn().ready(), only(send(&a, "")).spawn());
    receiver.wait_for("flowing");
    [sender, receiver].into_iter().for_each(|process| _ = process.stop(Signal::KILL));
    assert_eq!(files_in(&shared), 2);

    let receiver = only(receive(&b)).spawn().ready();
    assert_shared_memory(&only(send(&a, "--count 1000")).succeed(), receiver);
    assert_eq!(files_in(&shared), 0);
}

#[test]
fn memory_is_shared_under_a_limit_on_address_space() {
    let (a, b) = require!(Host::pair(1));
    let shared = directory(&a, 0o700);
    let receiver = sharing(receive(&b), &shared).spawn().ready();
    let limit = [format!("--pid={}", receiver.pid()), format!("--as={}", 1u64 << 40)];
    assert!(std::process::Command::new("prlimit").args(limit).status().unwrap().success());
    assert_shared_memory(&sharing(send(&a, "--count 1000"), &shared).succeed(), receiver);
}

#[test]
fn a_peer_outside_the_directory_is_reached_by_tcp() {
    let (a, b) = require!(Host::pair(1));
    let (shared, receiver) = (directory(&a, 0o700), receive(&b).spawn().ready());
    assert_carried(&sharing(send(&a, "--count 1000"), &shared).succeed(), receiver);
}

#[test]
fn a_directory_that_is_missing_or_unsafe_is_named_and_not_used() {
    for (mode, complaint) in [(Some(0o777), "chmod +t"), (None, "No such file")] {
        let (a, b) = require!(Host::pair(1));
        let shared = mode.map_or(a.scratch().join("missing"), |mode| directory(&a, mode));
        let receiver = sharing(receive(&b), &shared).spawn().ready();
        let sent = sharing(send(&a, "--count 1000"), &shared).succeed();
        sent.assert_printed("KEELGRAM_SHARED_DIR is not used").assert_printed(complaint);
        assert_carried(&sent, receiver);
    }
}
