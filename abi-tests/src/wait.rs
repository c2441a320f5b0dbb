//! Bounded waiting.

use std::time::{Duration, Instant};
use std::{env, thread};

/// How long anything that has to happen may take, on a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Polls `condition` until it holds, and says whether it did within `limit`.
pub fn eventually(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > limit {
            return false;
        }
        thread::sleep(
            (start.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(20)),
        );
    }
    true
}

/// Polls `condition` until it holds, and panics after [`PATIENCE`].
#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    assert!(eventually(PATIENCE, condition), "gave up waiting until {what}");
}

/// The number in an environment variable that lengthens or replays a test.
pub fn knob(variable: &str, default: u64) -> u64 {
    match env::var(variable) {
        Ok(text) if !text.trim().is_empty() => {
            text.trim().parse().unwrap_or_else(|_| panic!("{variable}={text} is not a number"))
        }
        _ => default,
    }
}
