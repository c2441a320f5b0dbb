//! Linux's answers, io_uring, and the program's limits. The cases are in `abi-tests/cases`.

use std::process::Command;

use harness::{PYTHON, Skip, build_c, cases, installed, library, profile_dir, repository, require};

#[test]
fn routes_groups_and_options() {
    require!(installed(&["nft"]));
    cases::compare_with_kernel(|host| host.python("abi-tests/cases/answers.py"));
}

#[test]
fn io_uring() {
    let switch = std::fs::read_to_string("/proc/sys/kernel/io_uring_disabled");
    let is_disabled = switch.is_ok_and(|it| it.trim() != "0");
    require!(if is_disabled { Err(Skip("io_uring is disabled".into())) } else { Ok(()) });
    cases::compare_with_kernel(|host| host.python("abi-tests/cases/rings.py"));
}

#[test]
fn budgets() {
    cases::check(|host| host.python("abi-tests/cases/budgets.py"));
}

#[test]
fn locking_all_memory() {
    cases::compare_with_kernel(|host| {
        host.command(build_c("abi-tests/cases/locking.c", "locking", &[]))
    });
}

#[test]
fn shortages_of_a_whole_machine_in_the_guest() {
    require!(installed(&["busybox", "cpio"]));
    let status = Command::new(repository("scripts/rxe-vm"))
        .args("--net none --cpus 1 --clock counted --memory 512 --timeout 900 --env".split(' '))
        .arg(format!("KEELGRAM={}", profile_dir().join("keelgram").display()))
        .args(["--", "env", "KEELGRAM_UDP_PORTS=47000-47999"])
        .arg(format!("LD_PRELOAD={}", library().display()))
        .args([PYTHON, "-BS"])
        .arg(repository("abi-tests/cases/scarcity.py"))
        .arg("all_in_turn")
        .status();
    assert!(status.expect("scripts/rxe-vm").success());
}
