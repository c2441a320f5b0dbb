//! Language runtimes, each running an echo server and its client.

use harness::{Command, Host, cargo_example, installed, repository, require};

use crate::every_way;

pub fn echo_pair(needed: &[&str], program: impl Fn(&Host) -> Command + Sync) {
    every_way(needed, "5000", |stage| {
        let _server = stage.server(program(&stage.host)).words("serve 5000").spawn().ready();
        let client = stage.client(program(&stage.host)).words("ask 5000 200").succeed();
        assert_eq!(client.field("echoed"), 200);
    });
}

#[test]
fn python_socket_and_asyncio() {
    echo_pair(&[], |host| host.python("examples/udp_echo.py"));
}

#[test]
fn rust_std_and_tokio() {
    echo_pair(&[], |host| host.command(cargo_example("udp_echo")));
}

#[test]
fn node_dgram() {
    echo_pair(&["node"], |host| {
        host.command("node").arg(repository("abi-tests/programs/udp_echo.js"))
    });
}

#[test]
fn java_datagram_channel() {
    require!(installed(&["javac"]));
    let build = Host::current();
    build
        .command("javac")
        .words("-d .")
        .arg(repository("abi-tests/programs/UdpEcho.java"))
        .succeed();
    echo_pair(&["java"], |host| {
        let java = host.command("java").words("-XX:-UsePerfData -XX:TieredStopAtLevel=1 -cp");
        java.arg(build.scratch()).arg("UdpEcho")
    });
}
