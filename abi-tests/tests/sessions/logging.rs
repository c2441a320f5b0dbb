//! What the log says of a session.

use harness::{Host, require};

use crate::{assert_carried, receive, send};

#[test]
fn the_manuals_filter_shows_a_sessions_life_and_nothing_else() {
    let (a, b) = require!(Host::pair(1));
    let receiver = receive(&b).spawn().ready();
    let sent = send(&a, "--count 5").env("KEELGRAM_LOG", "warn,session=debug").succeed();
    assert_carried(&sent, receiver);
    let mut rest = sent.stderr.as_str();
    let span = "session{peer=10.77.1.2}: ";
    for step in ["created", &format!("{span}calling"), "resuming", &format!("{span}up"), "closed"] {
        rest = rest.split_once(step).unwrap_or_else(|| panic!("no {step:?} in order: {sent}")).1;
    }
    assert!(!sent.stderr.contains("asking"), "discovery is another module: {sent}");
}
