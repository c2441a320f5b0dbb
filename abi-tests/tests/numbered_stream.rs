//! The stream checker that other tests rely on, over kernel UDP: it must notice every fault.

use harness::{Host, Output, PYTHON, example, require};

/// Relays ten datagrams and the ending as `plan`, a Python expression over the list `d`.
fn relayed(host: &Host, plan: &str) -> Output {
    let relay = format!(
        "import socket
s = socket.socket(type=socket.SOCK_DGRAM); s.bind(('127.0.0.1', 5001))
d = [s.recv(999) for _ in range(11)]
for datagram in {plan}: s.sendto(datagram, ('127.0.0.1', 5000))"
    );
    let stream = || host.command(example("numbered_stream"));
    let receiver = stream().words("receive --bind 127.0.0.1:5000").spawn().ready();
    let relay = host.command(PYTHON).args(["-Sc", &relay]).spawn().listening("udp", 5001);
    stream().words("send --to 127.0.0.1:5001 --count 10 --min-size 0 --max-size 300").succeed();
    relay.succeed();
    receiver.finish()
}

#[test]
fn the_checker_notices_each_kind_of_fault() {
    let host = require!(Host::new());
    let faithful = relayed(&host, "d");
    assert!(faithful.status.success() && faithful.field("received") == 10, "{faithful}");
    for (plan, fault) in [
        ("d[1:]", "lost"),
        ("d[:9] + d[10:]", "lost"),
        ("d[:2] + d[1:]", "repeated"),
        ("d[:1] + d", "repeated"),
        ("[d[0], d[2], d[1]] + d[3:]", "repeated"),
        ("[d[0], d[1][:-1]] + d[2:]", "damaged"),
        ("[d[0], d[1][:-2] + b'??'] + d[2:]", "damaged"),
    ] {
        let checked = relayed(&host, plan);
        assert!(!checked.status.success() && checked.field(fault) > 0, "{plan}: {checked}");
    }
}

#[test]
fn a_stream_crosses_each_rail_and_the_kernel_counts_it() {
    let (a, b) = require!(Host::pair(2));
    for address in ["10.77.1.2", "[fd77:2::2]"] {
        let stream = |host: &Host| host.command(example("numbered_stream"));
        let receiver = stream(&b).words(format!("receive --bind {address}:5000")).spawn().ready();
        stream(&a).words(format!("send --to {address}:5000 --count 20")).succeed();
        assert_eq!(receiver.succeed().field("received"), 20);
    }
    assert_eq!((a.kernel_udp().sent, b.kernel_udp().received), (42, 42));
}
