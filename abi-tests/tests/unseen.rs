//! Programs that no hook can see keep working against routed peers, and the fallback is counted.

use std::path::PathBuf;

use harness::{Host, PYTHON, Skip, build_c, example, require, test_program};

fn static_stream() -> PathBuf {
    build_c("examples/numbered_stream.c", "numbered_stream_static", &["-static"])
}

#[test]
fn a_static_program_sends_to_and_hears_from_a_routed_one() {
    for static_receiver in [false, true] {
        let host = require!(Host::new());
        let stream = |is_static| {
            host.command(if is_static { static_stream() } else { example("numbered_stream") })
                .routed(5000)
        };
        let receiver =
            stream(static_receiver).words("receive --bind 127.0.0.1:5000").spawn().ready();
        let sent = stream(!static_receiver).words("send --to 127.0.0.1:5000 --count 50").succeed();
        let received = receiver.succeed();
        let counted = if static_receiver {
            sent.counter("fallback_no_engine")
        } else {
            received.counter("rx_kernel")
        };
        assert_eq!((counted, host.kernel_udp().received), (51, 51));
    }
}

#[test]
fn without_fallback_a_send_to_a_plain_peer_fails() {
    let host = require!(Host::new());
    let stream = || host.command(example("numbered_stream"));
    let _receiver = stream().words("receive --bind 127.0.0.1:5000").spawn().ready();
    let sender = stream().routed(5000).env("KEELGRAM_FALLBACK", "off");
    assert_eq!(sender.words("send --to 127.0.0.1:5000 --count 5").run().field("failed"), 6);
    assert_eq!(host.kernel_udp().sent, 0);
}

/// Asks until it is answered, as a UDP client does, and from then on expects every answer.
const PERSISTENT_CLIENT: &str = "
import select, socket, sys
c = socket.socket(type=socket.SOCK_DGRAM)
for _ in range(600):
    if sys.argv[1] == 'fresh': c = socket.socket(type=socket.SOCK_DGRAM)
    c.sendto(b'hello', ('127.0.0.1', 5000))
    if select.select([c], [], [], 0.05)[0]: break
c.settimeout(20)
for number in range(20):
    c.sendto(b'%d' % number, ('127.0.0.1', 5000))
    while (reply := c.recv(9)) == b'hello': pass
    assert int(reply) == number";

fn reaches_an_unseen_reader(how: &str) {
    for sockets in ["one", "fresh"] {
        let host = require!(Host::new());
        let routed =
            |command: harness::Command| command.routed(5000).env("KEELGRAM_STALL_TIMEOUT", "300ms");
        let server =
            routed(host.command(test_program("unseen_echo"))).args([how, "127.0.0.1:5000"]);
        let _server = server.spawn().listening("udp", 5000);
        let client =
            routed(host.command(PYTHON)).args(["-Sc", PERSISTENT_CLIENT, sockets]).succeed();
        assert!(client.counter("fallback_unheard") >= 20, "{client}");
        client.assert_printed("127.0.0.1:5000");
    }
}

#[test]
fn a_reader_with_inline_system_calls_is_reached_through_the_kernel() {
    reaches_an_unseen_reader("inline");
}

#[test]
fn a_reader_with_io_uring_is_reached_through_the_kernel() {
    let disabled = std::fs::read_to_string("/proc/sys/kernel/io_uring_disabled")
        .is_ok_and(|it| it.trim() == "2");
    require!(if disabled { Err(Skip("io_uring is disabled".into())) } else { Ok(()) });
    reaches_an_unseen_reader("io_uring");
}
