//! Tools that join a socket to a pipe.

use harness::wait_until;

use crate::{Stage, every_way, every_way_by_any_path};

/// The client's input has ended before the reply comes, so it reads after `shutdown`.
fn socat_gets_an_echo(stage: &Stage, address: &str, word: &str) {
    let client = stage.host.shell(&format!("echo {word} | socat -t 60 - {address}:127.0.0.1:5000"));
    stage.client(client).spawn().wait_for(word);
}

#[test]
fn socat_forks_a_reader_for_each_datagram() {
    every_way(&["socat"], "5000", |stage| {
        let _server = stage
            .serve("socat -t 60 UDP-RECVFROM:5000,fork EXEC:cat")
            .spawn()
            .listening("udp", 5000);
        for word in ["first", "second", "third"] {
            socat_gets_an_echo(stage, "UDP-SENDTO", word);
        }
    });
}

#[test]
fn socat_forks_a_connected_child_and_binds_again() {
    every_way(&["socat"], "5000", |stage| {
        let _server = stage.serve("socat UDP-LISTEN:5000,fork,reuseaddr PIPE").spawn();
        for word in ["first", "second", "third"] {
            wait_until("socat listens", || stage.host.listens("udp", 5000));
            socat_gets_an_echo(stage, "UDP", word);
        }
    });
}

#[test]
fn socat_hands_a_socket_with_queued_data_across_exec() {
    every_way(&["socat"], "5000", |stage| {
        let _server =
            stage.serve("socat UDP-LISTEN:5000 EXEC:cat,nofork").spawn().listening("udp", 5000);
        socat_gets_an_echo(stage, "UDP", "queued");
    });
}

#[test]
fn netcat() {
    every_way(&["nc.openbsd"], "5000", |stage| {
        let server = stage.serve("nc.openbsd -u -l 127.0.0.1 5000").spawn().listening("udp", 5000);
        let client = stage.ask("nc.openbsd -u 127.0.0.1 5000").spawn();
        for (speaker, listener, line) in [
            (&client, &server, "hello\n"),
            (&server, &client, "welcome\n"),
            (&client, &server, "bye\n"),
        ] {
            speaker.input(line);
            listener.wait_for(line);
        }
        assert_eq!(server.stdout(), "hello\nbye\n");
    });
}

#[test]
fn bash_writes_through_stdio_and_reads_through_the_hook() {
    every_way_by_any_path(&[], "5000", |stage| {
        let _server = stage
            .server(stage.host.python("examples/udp_echo.py"))
            .words("serve 5000")
            .spawn()
            .ready();
        let script = "exec 3<>/dev/udp/127.0.0.1/5000
            for letter in a b c; do echo $letter >&3; read -r -t 30 -n 1 reply <&3; echo -n $reply; done";
        assert_eq!(stage.client(stage.host.shell(script)).succeed().stdout, "abc");
        assert_eq!(stage.host.kernel_udp().received, if stage.both_routed() { 3 } else { 6 });
    });
}
