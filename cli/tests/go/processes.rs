//! A Go program's identity, its children and its rights.

use harness::{PYTHON, other_users, require};

use crate::builds::Linking::{Dynamic, PositionIndependent, Static};
use crate::builds::each_build;
use crate::launched;

#[test]
fn a_launched_program_sees_itself() {
    each_build(&[Static], |host, build| {
        let subject = host.stage(&build.program("subject"));
        let script = "trap '' PIPE HUP; ./subject describe 'a b' ''; PATH=. exec subject describe";
        let plain = host.command("sh").args(["-c", script]).succeed();
        let routed =
            launched(host, "sh".as_ref()).args(["-c", script]).env("KEELGRAM_LOG", "debug");
        let routed = routed.succeed();
        assert_eq!(routed.stdout, plain.stdout);
        assert_eq!(routed.stderr.matches("system call sites of Go").count(), 2, "{routed}");
        let directly = launched(host, &subject).arg("describe").succeed();
        assert_eq!(directly.stdout, host.command(&subject).arg("describe").succeed().stdout);
    });
}

#[test]
fn a_static_child_is_reached_however_it_is_started() {
    each_build(&[Static], |host, build| {
        let subject = host.stage(&build.program("subject"));
        let _server = launched(host, &subject).words("serve 5000").spawn().ready();
        let python = |call| format!("{PYTHON} -Sc 'import os, sys; {call}' subject ask 5000 5");
        let scripts = [
            "./subject ask 5000 5; true".into(),
            "env subject ask 5000 5".into(),
            "env $(seq -f V%g=1 1000) subject ask 5000 5".into(),
            "subject run plain subject ask 5000 5".into(),
            "subject run namespaces subject ask 5000 5".into(),
            "subject run plain sh -c 'subject ask 5000 5'".into(),
            "subject again kept ask 5000 5".into(),
            python("os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ); os.wait()"),
            python("os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ); os.wait()"),
        ];
        for script in scripts {
            let script = format!("PATH=/nowhere:$PWD:$PATH; {script}");
            let output = launched(host, "sh".as_ref()).args(["-c", &script]).succeed();
            assert_eq!((output.field("echoed"), output.counter("tx_shm")), (5, 5), "{output}");
        }
        host.assert_kernel_bypassed();
    });
}

#[test]
fn a_program_can_execute_itself_once_its_file_is_gone() {
    each_build(&[Static], |host, build| {
        let subject = host.stage(&build.program("subject"));
        let _server = host.command(build.program("subject")).words("serve 5000").spawn().ready();
        let output = launched(host, &subject).words("again removed ask 5000 5").succeed();
        assert_eq!(output.field("echoed"), 5);
    });
}

#[test]
fn a_child_takes_over_a_socket_with_its_queue() {
    each_build(&[Static, Dynamic], |host, build| {
        build.routed(host, &build.program("subject")).arg("hand-over").succeed();
        host.assert_kernel_bypassed();
    });
}

#[test]
fn the_librarys_thread_follows_changes_of_user_groups_and_root() {
    require!(other_users());
    each_build(&[Static, Dynamic, PositionIndependent], |host, build| {
        let output = build.routed(host, &build.program("subject")).arg("drop-rights").succeed();
        let threads: Vec<_> = output.stdout.lines().filter_map(|it| it.split_once(' ')).collect();
        assert!(threads.iter().any(|(name, _)| *name == "keelgram"), "{output}");
        let ids = "65534,65534,65534,65534";
        let dropped = format!("{ids} {ids} 7,8 0000000000000000 /");
        assert!(threads.iter().all(|(_, rights)| *rights == dropped), "{output}");
        host.assert_kernel_bypassed();
    });
}
