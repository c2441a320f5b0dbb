//! Reliable multicast. `links::guest::multicast` has the same over verbs.

mod feeds;
mod programs;

use harness::{Host, PYTHON, cases, knob, repository, require, wait_until};

#[test]
fn cases() {
    cases::check(|host| host.python("abi-tests/cases/groups.py"));
}

/// `ABI_GROUP_SEQUENCES=500` runs more of them, and `ABI_SEED=N` chooses the first.
#[test]
fn random_memberships_hear_what_they_would_on_linux() {
    const BATCH: u64 = 20;
    let (first, count) = (knob("ABI_SEED", 0), knob("ABI_GROUP_SEQUENCES", BATCH));
    for start in (first..first + count).step_by(BATCH as usize) {
        let calls = |host: &Host| {
            // A link-local address is a source only once it has been checked for duplicates.
            wait_until("addresses settle", || host.sh("ip address show tentative").is_empty());
            let script = repository("abi-tests/programs/random_groups.py");
            let seeds = BATCH.min(first + count - start);
            host.command(PYTHON).arg("-BS").arg(script).words(format!("{start} {seeds}"))
        };
        let ((plain, _plain_peer), (host, _peer)) =
            (require!(Host::pair(2)), require!(Host::pair(2)));
        let expected = calls(&plain).succeed().stdout;
        let observed = calls(&host).routed(5000).env("KEELGRAM_GROUPS", "all").succeed();
        for (kernel, library) in expected.split("seed ").zip(observed.stdout.split("seed ")) {
            let same = kernel.lines().zip(library.lines()).take_while(|(a, b)| a == b).count();
            let history: Vec<_> = kernel.lines().take(same + 1).collect();
            let instead = library.lines().nth(same).unwrap_or("");
            assert!(
                kernel == library,
                "seed {}\nand with the library\n{instead}",
                history.join("\n")
            );
        }
        let [routed, by_kernel] = ["rx_shm", "rx_kernel"].map(|name| observed.counter(name));
        assert!(routed > by_kernel, "only {routed} were routed, and {by_kernel} were not");
    }
}
