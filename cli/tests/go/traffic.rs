//! Sockets, under whatever the runtime does meanwhile.

use harness::{Host, Output, knob, require};

use crate::builds::Linking::{Dynamic, External, PositionIndependent, Static};
use crate::builds::each_build;

#[test]
fn udp_and_rds_are_routed_however_the_program_was_linked() {
    each_build(&[Static, Dynamic, PositionIndependent, External], |host, build| {
        let subject = || build.routed(host, &build.program("subject"));
        let _server = subject().words("serve 5000").spawn().ready();
        for (mode, datagrams) in [("ask 5000 100", 100), ("rds", 200)] {
            let output = subject().words(mode).succeed();
            assert_eq!((output.field("echoed"), output.counter("tx_shm")), (100, datagrams));
            assert_eq!(output.stderr, "");
        }
        host.assert_kernel_bypassed();
    });
}

#[test]
fn a_plain_peer_gets_plain_udp() {
    each_build(&[Static, Dynamic], |host, build| {
        let subject = build.program("subject");
        let _routed = build.routed(host, &subject).words("serve 5000").spawn().ready();
        let _plain = host.command(&subject).words("serve 5001").spawn().ready();
        host.command(&subject).words("ask 5000 10").succeed();
        build.routed(host, &subject).words("ask 5001 10").succeed();
        assert_eq!(host.kernel_udp().received, 40);
    });
}

#[test]
fn two_hosts_talk_over_a_session() {
    each_build(&[Static, Dynamic], |_, build| {
        let (near, far) = require!(Host::pair(1));
        let subject = |host| build.routed(host, &build.program("subject"));
        let _server = subject(&far).words("serve 10.77.1.2:5000").spawn().ready();
        let client = subject(&near).words("ask 10.77.1.2:5000 100").succeed();
        assert_eq!((client.counter("tx_tcp"), client.counter("rx_tcp")), (100, 100), "{client}");
    });
}

#[test]
fn the_standard_librarys_tests_give_the_same_results() {
    fn verdicts(output: &Output) -> Vec<&str> {
        let lines = output.stdout.lines().filter_map(|line| line.trim().strip_prefix("--- "));
        let mut verdicts: Vec<_> = lines.filter_map(|line| line.split(" (").next()).collect();
        verdicts.sort_unstable();
        verdicts
    }
    const CHOICE: &str =
        "-test.v -test.run UDP|Packet|ReadFromTimeout|WriteToTimeout|ConnAnd|TestAllocs";
    each_build(&[Static, Dynamic], |host, build| {
        let tests = build.tests_of("net");
        let plain = require!(Host::new()).command(&tests).words(CHOICE).run();
        let routed =
            build.routed(host, &tests).env("KEELGRAM_UDP_PORTS", "all").words(CHOICE).run();
        assert_eq!(verdicts(&routed), verdicts(&plain), "{routed}");
        let passed = verdicts(&routed).iter().filter(|line| line.starts_with("PASS")).count();
        let (sent, kernel) = (routed.counter("tx_shm"), host.kernel_udp());
        println!("{passed} of {} passed; {sent} routed; {kernel:?}", verdicts(&routed).len());
        assert!(passed >= 20 && sent >= 1000, "{routed}");
        assert_eq!(routed.counter("rx_kernel"), 0, "{routed}");
    });
}

#[test]
fn collection_preemption_dying_threads_and_children_disturb_nothing() {
    each_build(&[Static, Dynamic], |host, build| {
        for _ in 0..knob("ABI_GO_STRESS_RUNS", 2) {
            let output =
                build.routed(host, &build.program("subject")).words("stress 300").succeed();
            assert!(output.counter("tx_shm") > 2 * output.field("echoed"), "{output}");
            assert_eq!((output.counter_sum("lost_"), &*output.stderr), (0, ""), "{output}");
        }
        host.assert_kernel_bypassed();
    });
}

#[test]
fn a_profile_shows_the_programs_own_code() {
    each_build(&[Static, Dynamic], |host, build| {
        build.routed(host, &build.program("subject")).words("profile cpu.gz").succeed();
        assert_ne!(host.sh("zcat cpu.gz | grep -ac main.spin"), "0\n");
        host.assert_kernel_bypassed();
    });
}
