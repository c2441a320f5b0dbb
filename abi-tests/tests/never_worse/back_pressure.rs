//! A slow, stuck, stopped or greedy client holds up only its own conversation.

use crate::comparison::assert_no_worse;
use crate::findings::suspect;
use crate::setup::{Link, NUISANCES, STYLES, Setup};

/// Each style of server meets each nuisance on some link, and every style runs on every link.
fn beside_a_nuisance(link: Link) {
    let setups = STYLES.into_iter().enumerate().flat_map(|(at, server_style)| {
        [0, 2].map(|more| Setup {
            server_style,
            nuisance: Some(NUISANCES[(at + more + link as usize) % NUISANCES.len()]),
            ..Setup::calm(link)
        })
    });
    assert_no_worse(setups, |run| {
        let is_whole = [(&run.crowd, "crowd_received"), (&run.bystander, "bystander_received")]
            .iter()
            .all(|(client, replies)| client.field(replies) == client.field("sent"));
        suspect(is_whole, "a healthy client missed a reply")
    });
}

#[test]
fn on_one_host() {
    beside_a_nuisance(Link::Inbox);
}

#[test]
fn for_another_user() {
    beside_a_nuisance(Link::Door);
}

#[test]
fn between_hosts() {
    beside_a_nuisance(Link::Tcp);
}
