//! The engine as a plain Rust library.

use harness::{Host, cargo_example, example, require};

#[test]
fn the_example_echoes_on_one_host_and_between_two() {
    let (a, b) = require!(Host::pair(1));
    let echo = |host: &Host| host.command(cargo_example("echo"));
    let _server = echo(&b).arg("10.77.1.2:4000").spawn().ready();
    for (host, local) in [(&b, "10.77.1.2:0"), (&a, "10.77.1.1:0")] {
        let asked = echo(host).args([local, "10.77.1.2:4000", "hello"]).succeed();
        assert_eq!((&*asked.stdout, &*asked.stderr), ("10.77.1.2:4000 says hello\n", ""));
    }
}

#[test]
fn its_sockets_share_their_ports_with_preloaded_programs() {
    let host = require!(Host::new());
    let server = host.command(example("rds_echo")).preload().words("serve 127.0.0.1:4000");
    let _server = server.spawn().ready();
    let echo = |arguments| host.command(cargo_example("echo")).words(arguments);
    echo("127.0.0.1:0 127.0.0.1:4000 hello").succeed().assert_printed("says hello");
    echo("127.0.0.1:4000").run().assert_printed("AddrInUse");
}
