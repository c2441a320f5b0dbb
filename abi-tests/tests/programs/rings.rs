//! Programs that use io_uring.

use std::path::PathBuf;

use harness::{Host, PYTHON, build_c, profile_dir, repository, require};

use crate::every_way_by_any_path;
use crate::runtimes::echo_pair;

/// Sends 20 requests, and then expects each answer once, however late the server starts to read.
const CLIENT: &str = "
import socket, sys
c = socket.socket(type=socket.SOCK_DGRAM)
c.settimeout(20)
for number in range(20): c.sendto(b'%d' % number, (sys.argv[1], 5000))
print('ready', flush=True)
assert sorted(int(c.recv(9)) for _ in range(20)) == list(range(20))
for number in range(20, 40):
    c.sendto(b'%d' % number, (sys.argv[1], 5000))
    assert int(c.recv(9)) == number";

fn reader(linking: &str) -> PathBuf {
    let library = if linking == "static" { "-l:liburing.a" } else { "-luring" };
    build_c("abi-tests/programs/uring_echo.c", &format!("uring_echo_{linking}"), &[library])
}

/// Its libuv registers sockets with its epoll through a ring.
#[test]
fn node_22_dgram() {
    let node = profile_dir().with_file_name("node22").join("bin/node");
    echo_pair(&[node.to_str().expect("a plain path")], |host| {
        host.command(&node).arg(repository("abi-tests/programs/udp_echo.js"))
    });
}

#[test]
fn a_liburing_reader_gets_every_datagram_by_the_kernel() {
    for (linking, order) in [("shared", "after-input"), ("static", "ring-first")] {
        every_way_by_any_path(&["/usr/include/liburing.h"], "5000", |stage| {
            let server = stage.server(stage.host.command(reader(linking)));
            let server = server.args(["127.0.0.1:5000", order]).spawn().ready();
            let client = stage.client(stage.host.command(PYTHON));
            let client = client.args(["-Sc", CLIENT, "127.0.0.1"]).spawn().ready();
            server.input("\n");
            let client = client.succeed();
            if stage.both_routed() {
                assert_eq!(client.counter("fallback_unheard"), 40, "{client}");
            }
        });
    }
}

#[test]
fn a_ring_that_is_made_late_and_unseen_gets_what_was_routed() {
    require!(harness::installed(&["/usr/include/liburing.h"]));
    for order in ["socket-first", "after-input"] {
        let (a, b) = require!(Host::pair(1));
        for (client_host, port_host) in [(&b, "127.0.0.1"), (&a, "10.77.1.2")] {
            let server = b.command(reader("static")).routed(5000);
            let server = server.args([&format!("{port_host}:5000"), order]).spawn().ready();
            let client = client_host.command(PYTHON).routed(5000);
            let client = client.args(["-Sc", CLIENT, port_host]).spawn().ready();
            server.input("\n");
            client.succeed();
        }
    }
}
