//! Linux's behaviour beyond the probes. The cases are in `abi-tests/cases`.

use std::path::PathBuf;

use harness::{Host, build_c, cases, installed, library, require};

fn compare(file: &str) {
    cases::compare_with_kernel(|host| host.python(&format!("abi-tests/cases/{file}.py")));
}

fn hosting() -> PathBuf {
    build_c("abi-tests/cases/hosting.c", "hosting", &[])
}

#[test]
fn sharing_between_processes() {
    compare("sharing");
}

#[test]
fn descriptors() {
    compare("descriptors");
}

#[test]
fn changes_under_the_fast_lane() {
    compare("lanes");
}

#[test]
fn data_and_control_messages() {
    compare("data");
}

#[test]
fn waiting() {
    compare("waiting");
}

#[test]
fn signals_and_threads() {
    cases::compare_with_kernel(|host| host.command(hosting()));
}

#[test]
fn signals_and_threads_under_jemalloc() {
    const JEMALLOC: &str = "/usr/lib/x86_64-linux-gnu/libjemalloc.so.2";
    require!(installed(&[JEMALLOC]));
    let both = format!("{JEMALLOC} {}", library().display());
    cases::compare_loaded(
        |host| host.command(hosting()),
        |command| command.env("LD_PRELOAD", &both),
    );
}

#[test]
fn a_signal_ends_a_wait_under_valgrind() {
    require!(installed(&["valgrind"]));
    let host = require!(Host::new());
    let valgrind = host.command("valgrind").words("--quiet --tool=none").arg(hosting());
    let output = valgrind.arg("a_handler_jumps_out_of_every_wait").routed("47000-47999").succeed();
    assert!(output.stdout.ends_with("ok\n"), "{output}");
    host.assert_kernel_bypassed();
}

#[test]
fn stalls() {
    cases::check(|host| host.python("abi-tests/cases/stalls.py"));
}

#[test]
fn rds() {
    cases::check(|host| host.python("abi-tests/cases/rds.py"));
}
