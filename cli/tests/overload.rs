//! What `keelgram stat` shows of a receiver that cannot keep up, and how Prometheus gets it.

mod common;

use common::{json_of, keelgram, plain_script, udp_script};
use harness::{Host, Process, installed, require, wait_until};
use serde_json::Value;

/// Reads as many datagrams as each line of its input says.
const COLLECTOR: &str = "s.bind(('127.0.0.1', 5000)); print('ready')
for line in sys.stdin:
    for _ in range(int(line)): s.recv(1)
    print('read', line)";
const BURST: &str = "for _ in range(3000): s.sendto(b'x' * 1000, ('127.0.0.1', 5000))";

fn report(host: &Host, index: usize) -> Value {
    json_of(keelgram(host, "stat"))["processes"][index].clone()
}

/// A sender to `address` that has been refused once, and is now blocked.
fn blocked_sender(host: &Host, address: &str) -> Process {
    let script = format!(
        "try:
    while True: s.sendto(b'x' * 1000, socket.MSG_DONTWAIT, ('{address}', 5000))
except BlockingIOError: print('ready')
while True: s.sendto(b'x' * 1000, ('{address}', 5000))"
    );
    udp_script(host, &script).spawn().ready()
}

#[test]
fn the_kernels_drops_are_shown_and_only_when_there_are_some() {
    let host = require!(Host::new());
    let _collector = udp_script(&host, COLLECTOR).spawn().ready();
    assert!(!keelgram(&host, "stat").succeed().stdout.to_lowercase().contains("drop"));
    plain_script(&host, BURST).succeed();
    let dropped = host.kernel_udp().dropped;
    assert!(dropped > 0);
    assert_eq!(report(&host, 0)["sockets"][0]["kernel_drops"], dropped);
    let line = format!("kernel_drops {dropped}  (Dropped at 127.0.0.1:5000");
    keelgram(&host, "stat").succeed().assert_printed(&line);
}

#[test]
fn the_high_water_mark_outlasts_the_backlog() {
    let host = require!(Host::new());
    let script = format!("s.bind(('127.0.0.1', 5000))\n{}\n", BURST.replace("3000", "700"))
        + "for _ in range(700): s.recv(1)\nprint('ready'); sys.stdin.read()";
    let _program = udp_script(&host, &script).spawn().ready();
    let socket = &report(&host, 0)["sockets"][0];
    assert_eq!([&socket["queued_bytes"], &socket["high_water_bytes"]], [0, 700_000]);
}

#[test]
fn a_sender_shows_how_long_it_has_waited_and_for_whom() {
    let (a, b) = require!(Host::pair(1));
    for (host, address) in [(&b, "127.0.0.1"), (&a, "10.77.1.2")] {
        let _collector = udp_script(&b, &COLLECTOR.replace("127.0.0.1", address)).spawn().ready();
        let began = std::time::Instant::now();
        let _sender = blocked_sender(host, address);
        let wait = || report(host, usize::from(address == "127.0.0.1"))["waits"][0].clone();
        wait_until("it has waited", || wait()["seconds"].as_f64() > Some(0.1));
        let wait = wait();
        assert!(wait["seconds"].as_f64().unwrap() < began.elapsed().as_secs_f64(), "{wait}");
        assert_eq!(wait["receiver"], format!("{address}:5000"));
        assert_eq!(wait["refused_sends"], 1);
        keelgram(host, "stat").succeed().assert_printed("WAITED FOR");
    }
}

#[test]
fn the_served_page_passes_promtool_and_stays_on_loopback_unless_told() {
    require!(installed(&["promtool", "curl"]));
    let (a, b) = require!(Host::pair(1));
    let odd_name = "open('/proc/self/comm', 'w').write('a\"\\n\\\\')\n";
    let _collector = udp_script(&b, &(odd_name.to_owned() + COLLECTOR)).spawn().ready();
    plain_script(&b, BURST).succeed();
    let _sender = blocked_sender(&b, "127.0.0.1");
    let _listener = keelgram(&b, "ping --listen").spawn();
    wait_until("there is a session", || keelgram(&a, "ping -c 1 10.77.1.2").run().status.success());
    let _servers = ["9556", ":9557", "0.0.0.0:9558"].map(|address| {
        let server = keelgram(&b, "stat --listen").arg(address).spawn();
        server.wait_for("serving");
        server
    });
    // A client that connects and says nothing holds up no other.
    let page = b.sh("exec 3<>/dev/tcp/127.0.0.1/9556
                     curl -fsS 127.0.0.1:9556/metrics | tee page; promtool check metrics <page");
    for series in
        ["socket_kernel_drops_total", "socket_high_water_bytes", "send_wait_seconds_total"]
    {
        assert!(page.contains(&format!("\nkeelgram_{series}{{")), "{series}: {page}");
    }
    let status =
        |url: &str| a.command("curl").words("-so page -w %{http_code}").arg(url).run().stdout;
    let urls = ["9556/metrics", "9557/metrics", "9558/metrics", "9558/other"];
    assert_eq!(urls.map(|url| status(&format!("10.77.1.2:{url}"))), ["000", "000", "200", "404"]);
    keelgram(&b, "stat --listen 9556").run().assert_printed("cannot listen on 127.0.0.1:9556");
    keelgram(&b, "stat --listen 0.0.0.0").run().assert_printed("expected a port");
}
