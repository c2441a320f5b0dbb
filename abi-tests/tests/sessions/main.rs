//! Sessions between two network namespaces, over the TCP link.

mod admission;
mod containers;
mod discovery;
mod logging;
mod rails;
mod streams;
mod successors;

use harness::{Command, Host, Output, Process, example};

const SERVER: &str = "10.77.1.2:5000";

fn stream(host: &Host) -> Command {
    // Readers here pause on purpose, which leaves a loaded machine little of the default.
    host.command(example("numbered_stream"))
        .routed("5000-5001")
        .env("KEELGRAM_STALL_TIMEOUT", "30s")
}

fn receive(host: &Host) -> Command {
    stream(host).words(format!("receive --bind {SERVER}"))
}

fn send(host: &Host, options: &str) -> Command {
    stream(host).words(format!("send --to {SERVER} {options}"))
}

fn peer_script(host: &Host, role: &str) -> Command {
    host.python("abi-tests/programs/session_peers.py").words(role)
}

/// Every datagram, and the one that ends the stream, went by the link and none by the kernel.
#[track_caller]
fn assert_carried(sent: &Output, receiver: Process) -> Output {
    let received = receiver.succeed();
    assert_eq!(received.field("received"), sent.field("sent"));
    assert!(sent.counter("tx_tcp") > sent.field("sent"), "{sent}");
    assert_eq!(sent.counter_sum("lost_") + sent.counter_sum("fallback_"), 0, "{sent}");
    received
}

/// The whole stream went through the kernel, in order, for this reason.
#[track_caller]
fn assert_fell_back(sent: &Output, receiver: Process, reason: &str) -> Output {
    let received = receiver.succeed();
    assert_eq!(received.field("received"), sent.field("sent"));
    assert_eq!(sent.counter(reason), sent.field("sent") + 1, "{sent}");
    received
}
