//! `KEELGRAM_ABSORB`, for senders that cannot load the library.

use std::thread::sleep;
use std::time::Duration;

use harness::{Host, Output, PYTHON, Signal, cases, installed, require, wait_until};

/// A router's view: it sends at its own pace, and never learns of a loss.
const ROUTER: &str = "
import socket, sys, time
sock = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
for number in range(int(sys.argv[1])):
    sock.sendto(b'%08d %190s\\n' % (number, b''), ('127.0.0.1', 5000))
    if number % 5 == 0:
        time.sleep(0.001)
";
const DATAGRAMS: u64 = 4000;

#[test]
fn cases() {
    cases::check(|host| host.python("abi-tests/cases/absorbing.py"));
}

/// socat writes to a pipe that nobody reads until a second after the last datagram was sent. Returns
/// socat's output and the numbers that it passed on.
fn collect_with_pause(host: &Host, settings: &[(&str, &str)]) -> (Output, Vec<u64>) {
    host.sh("mkfifo pipe");
    let sink = host.shell("exec 3<pipe; read -r; cat <&3").spawn();
    let socat = host.command("socat").words("-u UDP4-RECV:5000 OPEN:pipe").routed(5000);
    let socat = settings.iter().fold(socat, |socat, (name, value)| socat.env(name, value));
    let socat = socat.spawn().listening("udp", 5000);
    host.command(PYTHON).args(["-Sc", ROUTER, &DATAGRAMS.to_string()]).succeed();
    sleep(Duration::from_secs(1));
    sink.input("\n");
    let lines = || sink.stdout().lines().count() as u64;
    wait_until("all are accounted for", || lines() + host.kernel_udp().dropped == DATAGRAMS);
    let output = socat.stop(Signal::TERM);
    let numbers = sink.stdout().split_whitespace().map(|it| it.parse().unwrap()).collect();
    (output, numbers)
}

#[test]
fn a_collector_that_pauses_loses_nothing() {
    require!(installed(&["socat"]));
    let (output, without) = collect_with_pause(&require!(Host::new()), &[]);
    assert!((without.len() as u64) < DATAGRAMS / 2, "the kernel's socket was to overflow");
    assert_eq!(output.counter("absorbed"), 0);

    let (output, with) = collect_with_pause(&require!(Host::new()), &[("KEELGRAM_ABSORB", "on")]);
    println!("{} without, {} with: {output}", without.len(), with.len());
    assert!(with.iter().copied().eq(0..DATAGRAMS), "{} arrived: {output}", with.len());
    assert!(output.counter("absorbed") > DATAGRAMS / 2, "{output}");
    assert_eq!((output.counter("rx_kernel"), output.counter_sum("lost_")), (DATAGRAMS, 0));
}

#[test]
fn what_overflows_the_inbox_is_counted() {
    require!(installed(&["socat"]));
    let settings = [("KEELGRAM_ABSORB", "on"), ("KEELGRAM_INBOX_SIZE", "64KiB")];
    let (output, kept) = collect_with_pause(&require!(Host::new()), &settings);
    assert!(kept.is_sorted() && (kept.len() as u64) < DATAGRAMS / 2, "{output}");
    assert_eq!(output.counter("lost_overflow"), DATAGRAMS - kept.len() as u64);
    output.assert_printed("lost_overflow");
}
