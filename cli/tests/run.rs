//! `keelgram run`, and the variables as a program meets them.

mod common;

use std::fs;
use std::os::unix::process::ExitStatusExt;

use common::{KEELGRAM, keelgram};
use harness::{Host, NOBODY, Signal, build_c, example, other_users, require};
use serde_json::Value;

#[test]
fn a_pair_is_routed_and_leaves_its_counters() {
    let host = require!(Host::new());
    let stream = |flags| keelgram(&host, flags).arg("--").arg(example("numbered_stream"));
    let receiver =
        stream("run --udp-ports 5000").words("receive --bind 127.0.0.1:5000").spawn().ready();
    let sender = stream("run --udp-ports=5000 --stats-file sent.json");
    sender.words("send --to 127.0.0.1:5000 --count 100").succeed();
    assert_eq!(receiver.succeed().field("received"), 100);
    assert_eq!(host.kernel_udp().sent, 0);

    let counted = || fs::read(host.scratch().join("sent.json")).unwrap();
    let before = counted();
    assert_eq!(serde_json::from_slice::<Value>(&before).unwrap()["counters"]["tx_shm"], 101);
    keelgram(&host, "run --stats-file sent.json true").succeed();
    assert_eq!(counted(), before, "a process that counted nothing replaced the file");
}

#[test]
fn a_bad_setting_stops_the_program_from_starting() {
    let host = Host::current();
    let by_flag = keelgram(&host, "run --udp-ports 5000x -- touch started");
    let by_variable = keelgram(&host, "run touch started").env("KEELGRAM_UDP_PORTS", "5000x");
    for command in [by_flag, by_variable] {
        let output = command.run();
        assert_eq!((output.status.code(), output.stderr.lines().count()), (Some(2), 1), "{output}");
        output.assert_printed("KEELGRAM_UDP_PORTS=\"5000x\" is not valid: expected ports");
    }
    assert!(!host.scratch().join("started").exists());
}

#[test]
fn likely_slips_are_pointed_out() {
    let host = Host::current();
    keelgram(&host, "run --udp-ports 5000 6000 -- true").run().assert_printed("with commas");
    keelgram(&host, "run --rails lo,eht0 true").succeed().assert_printed("names eht0, which");
    assert_eq!(keelgram(&host, "run --rails ALL --peers all true").succeed().stderr, "");
    keelgram(&host, "help run").succeed().assert_printed("--inbox-size");
}

#[test]
fn flags_override_variables_and_other_preloads_stay() {
    let host = Host::current();
    let library = keelgram(&host, "lib").succeed().stdout;
    let output = keelgram(&host, "run --links tcp --log-file log --")
        .args([KEELGRAM, "run", "printenv", "LD_PRELOAD", "KEELGRAM_LINKS", "KEELGRAM_LOG_FILE"])
        .env("KEELGRAM_LINKS", "nonsense")
        .env("LD_PRELOAD", "libm.so.6")
        .succeed();
    let log = host.scratch().join("log");
    assert_eq!(output.stdout, format!("libm.so.6:{library}tcp\n{}\n", log.display()));
}

#[test]
fn status_and_signals_are_the_programs_own() {
    let host = Host::current();
    let shell = |script| keelgram(&host, "run sh -c").arg(script);
    assert_eq!(shell("exit 7").run().status.code(), Some(7));
    let sleeper = shell("echo ready; exec sleep 60").spawn().ready();
    assert_eq!(sleeper.stop(Signal::TERM).status.signal(), Some(Signal::TERM.as_raw()));
    assert_eq!(keelgram(&host, "run no-such-program").run().status.code(), Some(127));
    assert_eq!(keelgram(&host, "run /etc/passwd").run().status.code(), Some(126));

    for prelude in ["", "trap '' PIPE;"] {
        let ignored =
            |launcher| host.sh(&format!("{prelude} {launcher} grep SigIgn /proc/self/status"));
        assert_eq!(ignored(format!("'{KEELGRAM}' run")), ignored(String::new()));
    }
}

#[test]
fn a_static_program_draws_a_warning_even_behind_a_script() {
    let host = Host::current();
    let program = build_c("cli/tests/programs/nothing.c", "static-nothing", &["-static"]);
    host.stage(&program);
    host.sh("echo '#! ./static-nothing -x' >script; chmod +x script");
    for program in ["./static-nothing", "./script"] {
        keelgram(&host, "run").arg(program).succeed().assert_printed("is statically linked");
    }
    assert_eq!(keelgram(&host, "run true").succeed().stderr, "");
}

#[test]
fn a_musl_program_draws_a_warning_and_runs_even_if_the_library_was_preloaded() {
    require!(harness::installed(&["musl-gcc"]));
    let host = Host::current();
    let source = harness::repository("cli/tests/programs/nothing.c");
    host.command("musl-gcc").arg(source).words("-o nothing").succeed();
    for command in [keelgram(&host, "run ./nothing"), keelgram(&host, "run ./nothing").preload()] {
        command.succeed().assert_printed("uses musl");
    }
}

#[test]
fn a_setuid_program_draws_a_warning() {
    require!(other_users());
    let host = Host::current();
    host.sh(&format!("install -o {NOBODY} -m 4755 /bin/true privileged"));
    keelgram(&host, "run ./privileged").succeed().assert_printed("is setuid");
}

#[test]
fn the_library_reports_a_bad_value_in_one_line_and_routes_nothing() {
    let host = require!(Host::new());
    let stream = || host.command(example("numbered_stream")).routed("5000");
    let receiver = stream().words("receive --bind 127.0.0.1:5000").spawn().ready();
    let sender = stream().words("send --to 127.0.0.1:5000 --count 10").env("KEELGRAM_SPIN", "5\nx");
    let output = sender.env("KEELGRAM_LOG", "off").succeed();
    assert_eq!(output.stderr.lines().count(), 1, "{output}");
    output.assert_printed("KEELGRAM_SPIN=\"5\\nx\" is not valid: expected a time");
    assert_eq!(receiver.succeed().field("received"), 10);
    assert_eq!(host.kernel_udp().sent, 11);
}

#[test]
fn the_log_goes_to_its_file_and_never_raises_sigpipe() {
    let host = Host::current();
    let misspelt = || host.command("true").preload().env("KEELGRAM_UDP_PORT", "1");
    misspelt().succeed().assert_printed("did you mean KEELGRAM_UDP_PORTS?");
    assert_eq!(misspelt().env("KEELGRAM_LOG_FILE", "%p.log").succeed().stderr, "");
    assert!(host.sh("cat [0-9]*.log").contains("warning: KEELGRAM_UDP_PORT is not a setting"));

    let into_closed_pipe = "exec 2> >(:); wait $!; KEELGRAM_X=1 /bin/true";
    host.shell(into_closed_pipe).preload().succeed();
}

#[test]
fn the_log_keeps_out_of_a_file_that_replaced_standard_error() {
    let host = require!(Host::new());
    // Exiting warns that the statistics file cannot be written.
    let exit_after = |script| {
        let script = format!("import socket; socket.socket(type=2).bind(('', 5000)); {script}");
        let python = host.command(harness::PYTHON).args(["-Sc", &script]).routed(5000);
        python.env("KEELGRAM_STATS_FILE", "/nonexistent/stats").succeed()
    };
    exit_after("pass").assert_printed("cannot write KEELGRAM_STATS_FILE");
    exit_after("import os; os.dup2(os.open('data', os.O_WRONLY | os.O_CREAT), 2)");
    assert_eq!(host.sh("cat data"), "");
}
