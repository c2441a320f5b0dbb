//! This build and the first release, whose link format has no credits, over verbs.

use std::path::PathBuf;
use std::thread::sleep;
use std::time::Duration;

use harness::Signal;
use keelgram_net::link::LinkKind;

use crate::lab::{Fault, Site};
use crate::over_verbs::assert_device_carries;
use crate::stream::{Hosts, SLOW_HEARTBEAT, Streams, assert_intact};
use crate::{Case, cases};

pub const CASES: &[Case<PathBuf>] = cases![
    either_may_send_flat_out,
    silent_loss_under_load_is_survived_in_both_directions,
    a_stopped_first_release_is_not_taken_for_dead,
];

fn either_may_send_flat_out(old: PathBuf) {
    let hosts = Hosts::verbs_only(Site::rail(LinkKind::Verbs, 1));
    let (receiver, sender) =
        (hosts.receiver(""), hosts.sender("").words("--count 400 --min-size 0 --max-size 65507"));
    let old_receiver = (receiver.clone().preload_from(&old), sender.clone());
    for (receiver, sender) in [old_receiver, (receiver, sender.preload_from(&old))] {
        let receiver = receiver.spawn().ready();
        assert_intact(&assert_device_carries(400, || sender.succeed()), &receiver.succeed());
    }
}

/// This build's adapter is slow to give up, and its messages may as well be waiting for a reader.
fn silent_loss_under_load_is_survived_in_both_directions(old: PathBuf) {
    let (plain, slow) = (Hosts::guest(), Hosts::guest().with_profile("connectx"));
    // Its long heartbeat leaves the finding to this build.
    let patient = plain.receiver("").preload_from(&old).env("KEELGRAM_HEARTBEAT", "5s");
    let pairs =
        [(patient, slow.sender("")), (slow.receiver(""), plain.sender("").preload_from(&old))];
    for (receiver, sender) in pairs {
        let streams =
            Streams::of(sender.words("--rate 300 --max-size 20000"), receiver, plain.site);
        let _fault = Fault::silence(&plain.a, "a1, b1");
        streams.await_path(Site::rail(LinkKind::Verbs, 2));
        let pause = streams.finish();
        print!("(longest pause {} ms) ", pause.as_millis());
        assert!(pause < Duration::from_secs(1) || !crate::is_clock_counted(), "{pause:?}");
    }
}

fn a_stopped_first_release_is_not_taken_for_dead(old: PathBuf) {
    let mut hosts = Hosts::guest();
    (hosts.heartbeat, hosts.stall_timeout) = (SLOW_HEARTBEAT, "never");
    let receiver = hosts.receiver("").preload_from(&old).spawn().ready();
    let sender = hosts.sender("").words("--rate 200 --count 600").spawn();
    receiver.wait_for("flowing");
    receiver.signal(Signal::STOP);
    sleep(Duration::from_secs(2));
    receiver.signal(Signal::CONT);
    let sent = sender.succeed();
    assert_intact(&sent, &receiver.succeed());
    assert_eq!(sent.counter("tx_errors"), 0, "{sent}");
}
