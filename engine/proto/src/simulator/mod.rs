//! Runs real endpoints on a virtual clock, over a network and sockets that exist only here.
//!
//! A seed decides everything, so a failure replays:
//!
//! ```sh
//! SIMULATOR_FIRST_SEED=1234 SIMULATOR_SEEDS=1 SIMULATOR_TRACE=1 cargo test -p keelgram-proto seeds
//! ```

#[cfg(test)]
mod admission;
#[cfg(test)]
mod detours;
pub mod fuzz;
#[cfg(test)]
mod inquiries;
mod ledger;
mod machine;
mod network;
mod scenario;
#[cfg(test)]
mod short_ways;
#[cfg(test)]
mod situations;
#[cfg(test)]
mod stage;
#[cfg(test)]
mod stepping_aside;
mod world;

use std::panic::catch_unwind;

use self::scenario::run;
use self::world::Sabotage;

fn variable(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

#[test]
fn seeds_keep_every_promise() {
    let first = variable("SIMULATOR_FIRST_SEED", 0);
    let seeds = first..first + variable("SIMULATOR_SEEDS", 500);
    let fails = |seed: &u64| catch_unwind(|| run(*seed, Sabotage::None)).is_err();
    let failures: Vec<u64> = seeds.filter(fails).take(10).collect();
    assert!(failures.is_empty(), "replay with SIMULATOR_FIRST_SEED set to one of {failures:?}");
}

/// Flows that leave the links with datagrams in doubt, in ways too rare for the first seeds to meet.
#[test]
fn rare_recalls_lose_nothing() {
    for seed in [32_469, 34_546, 63_121, 70_032, 74_299, 85_588, 87_197] {
        run(seed, Sabotage::None);
    }
}

#[test]
fn a_hello_that_led_nowhere_does_not_hold_off_the_peers_calls() {
    run(62_634, Sabotage::None);
}

#[test]
fn a_flapping_cable_is_not_taken_for_a_narrow_path() {
    run(68_276, Sabotage::None);
}

#[test]
fn a_run_of_unrelated_faults_does_not_keep_a_flow_off_the_links_for_long() {
    run(29_850, Sabotage::None);
}

#[test]
fn a_cable_that_comes_back_is_tried_before_the_links_are_left() {
    run(90_085, Sabotage::None);
}

#[test]
fn a_seed_replays_exactly() {
    assert_eq!(run(7, Sabotage::None), run(7, Sabotage::None));
    assert_ne!(run(7, Sabotage::None), run(8, Sabotage::None));
}

fn assert_caught(sabotage: Sabotage, complaint: &str) {
    let is_caught = (0..300).any(|seed| {
        let panic = catch_unwind(|| run(seed, sabotage)).err();
        panic.is_some_and(|panic| {
            panic.downcast::<String>().is_ok_and(|text| text.contains(complaint))
        })
    });
    assert!(is_caught, "no seed complained of {complaint:?}");
}

#[test]
fn a_broken_resend_is_caught() {
    assert_caught(Sabotage::Resend, "vanished uncounted");
}

#[test]
fn broken_duplicate_suppression_is_caught() {
    assert_caught(Sabotage::DuplicateSuppression, "arrived twice");
}

#[test]
fn a_broken_stall_replay_is_caught() {
    assert_caught(Sabotage::StallReplay, "forgot a stall");
}
