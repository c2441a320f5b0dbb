//! The library as a guest: the program's processes, privileges, sandbox and tools are its own.

use std::path::PathBuf;
use std::{env, fs};

use harness::{Host, build_c, cases, installed, library, repository, require, test_program};

const PORTS: &str = "47000-47999";

fn case_file(name: &str) -> PathBuf {
    // Lazy binding would need more stack than some cases have.
    build_c(&format!("abi-tests/cases/{name}.c"), name, &["-Wl,-z,now"])
}

fn compare(name: &str) {
    let program = case_file(name);
    cases::compare_with_kernel(|host| host.command(&program));
}

#[test]
fn processes() {
    compare("processes");
}

#[test]
fn forks_race_the_first_bind_under_jemalloc() {
    const JEMALLOC: &str = "/usr/lib/x86_64-linux-gnu/libjemalloc.so.2";
    require!(installed(&[JEMALLOC]));
    let (program, library) = (test_program("fork_race"), library().display().to_string());
    let host = require!(Host::new());
    for _ in 0..env::var("ABI_FORK_RUNS").map_or(10, |runs| runs.parse().expect("a number")) {
        for preload in [[JEMALLOC, &library], [&library, JEMALLOC]] {
            host.command(&program).routed(PORTS).env("LD_PRELOAD", preload.join(":")).succeed();
        }
    }
    host.assert_kernel_bypassed();
}

#[test]
fn privileges() {
    compare("privileges");
}

#[test]
fn privileges_where_glibc_hides_its_count_of_threads() {
    // As before 2.34, `dlsym` then finds no such variable.
    let flags = ["-Wl,-z,now,--defsym=__nptl_nthreads=0,--export-dynamic"];
    let program = build_c("abi-tests/cases/privileges.c", "privileges-uncounted", &flags);
    cases::compare_with_kernel(|host| host.command(&program));
}

#[test]
fn sandboxes() {
    compare("sandboxes");
}

#[test]
fn surroundings() {
    compare("surroundings");
}

#[test]
fn the_calls_that_the_manual_lists_are_enough_to_be_routed() {
    /// Those of the loader, of `env` and of the program itself.
    const OWN: &str = "execve access arch_prctl set_tid_address exit_group wait4 setitimer \
        rt_sigreturn";
    let manual = fs::read_to_string(repository("docs/sandboxes.md")).expect("the manual");
    let listed = manual.lines().filter_map(|line| line.strip_prefix("SystemCallFilter="));
    let names = listed.chain([OWN]).flat_map(str::split_whitespace);
    let symbols = names.map(|name| format!("SYS_{name} ")).collect::<String>();
    for (links, counter) in [("shm,verbs,tcp", "tx_shm"), ("tcp", "tx_tcp")] {
        let host = require!(Host::new());
        let numbers = host.sh(&format!("echo {symbols} | cc -E -P -include sys/syscall.h -"));
        let confined = host.command(case_file("sandboxes")).arg("under").words(numbers).arg("--");
        let preload = format!("LD_PRELOAD={}", library().display());
        let command = confined.args(["env", &preload]).arg(test_program("handoff"));
        let command = command.routed(PORTS).env("LD_PRELOAD", "").env("KEELGRAM_LINKS", links);
        let output = command.env("KEELGRAM_LOG", "debug").succeed();
        assert_eq!(output.counter(counter), 101, "{output}");
    }
}

#[test]
fn sanitizers_find_what_they_would_without_the_library() {
    for sanitizer in ["address", "thread"] {
        let (name, flag) = (format!("handoff-{sanitizer}"), format!("-fsanitize={sanitizer}"));
        let program = build_c("abi-tests/programs/handoff.c", &name, &[&flag]);
        let host = require!(Host::new());
        // Older runtimes cannot cope with the randomness of newer kernels.
        let command = host.command("setarch").arg("-R").arg(program).routed(PORTS);
        assert_eq!(command.clone().succeed().stderr, "");
        if sanitizer == "thread" {
            command.arg("race").run().assert_printed("Location is global 'raced'");
        }
        host.assert_kernel_bypassed();
    }
}

#[test]
fn waits_time_out_while_the_clock_is_frozen() {
    const FAKETIME: &str = "/usr/lib/x86_64-linux-gnu/faketime/libfaketime.so.1";
    require!(installed(&[FAKETIME]));
    let library = library().display().to_string();
    for preload in [[FAKETIME, &library], [&library, FAKETIME]] {
        let host = require!(Host::new());
        let command = host.command(test_program("handoff")).routed(PORTS);
        command
            .env("LD_PRELOAD", preload.join(":"))
            .env("FAKETIME", "2030-01-01 00:00:00")
            .succeed();
        host.assert_kernel_bypassed();
    }
}

#[test]
fn a_deeply_bound_plug_in_shares_its_hosts_sockets() {
    let source = "abi-tests/programs/plugin.c";
    build_c(source, "libplugin.so", &["-shared", "-fPIC"]);
    // Only the caller's own search path leads to the plug-in.
    let program = build_c(source, "plugin-host", &["-Wl,--enable-new-dtags,-rpath,$ORIGIN"]);
    let host = require!(Host::new());
    let output = host.command(program).arg("libplugin.so").routed(PORTS).succeed();
    assert_eq!(output.counter("rx_shm"), 6, "{output}");
}
