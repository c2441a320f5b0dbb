//! Random sequences of calls give the same results with and without the library.
//!
//! `ABI_SEQUENCES=10000` runs more of them, and `ABI_SEED=N` chooses the first.

use harness::{Host, PYTHON, knob, repository, require};

const BATCH: u64 = 250;

/// The calls up to the first that differs, or `None` if none does.
fn difference(expected: &str, observed: &str) -> Option<String> {
    let same = expected.lines().zip(observed.lines()).take_while(|(a, b)| a == b).count();
    let history: Vec<_> = expected.lines().take(same).collect();
    let [kernel, library] = [expected, observed].map(|calls| calls.lines().nth(same).unwrap_or(""));
    (expected != observed)
        .then(|| format!("seed {}\n  kernel  {kernel}\n  library {library}", history.join("\n")))
}

#[test]
fn random_calls_find_no_difference() {
    let (first, count) = (knob("ABI_SEED", 0), knob("ABI_SEQUENCES", 2 * BATCH));
    let mut differences = Vec::new();
    for start in (first..first + count).step_by(BATCH as usize) {
        let seeds = BATCH.min(first + count - start);
        let (plain, host) = (require!(Host::new()), require!(Host::new()));
        let calls = |host: &Host| {
            let script = repository("abi-tests/programs/random_calls.py");
            host.command(PYTHON).arg("-BS").arg(script).words(format!("{start} {seeds}"))
        };
        let expected = calls(&plain).spawn();
        // Out of the way of the ephemeral ports that the sequences choose.
        let routed = calls(&host).routed("all").env("KEELGRAM_LISTEN_PORTS", "6560-6599");
        let observed = routed.succeed().stdout;
        let expected = expected.succeed().stdout;
        assert_eq!(expected.matches("\nstatus 0").count() as u64, seeds, "{expected}");
        let sequences = expected.split("seed ").zip(observed.split("seed "));
        differences
            .extend(sequences.filter_map(|(expected, observed)| difference(expected, observed)));
        if differences.is_empty() {
            assert!(plain.kernel_udp().received > seeds, "the sequences move too little data");
            host.assert_kernel_bypassed();
        }
    }
    differences.sort_by_key(|calls| calls.lines().count());
    assert!(
        differences.is_empty(),
        "{} of {count} differ; the shortest:\n{}",
        differences.len(),
        differences[0]
    );
}
