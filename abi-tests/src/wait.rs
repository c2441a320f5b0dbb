//! Bounded waiting.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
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

/// Measures how long a busy machine keeps a thread waiting, so that a limit on time can allow for it.
pub struct MachineDelay(Arc<AtomicU64>);

impl MachineDelay {
    /// Watches until it is dropped.
    pub fn watch() -> Self {
        const NAP: Duration = Duration::from_millis(10);
        let longest = Arc::new(AtomicU64::new(0));
        let shared = Arc::downgrade(&longest);
        thread::spawn(move || {
            let mut last = Instant::now();
            while let Some(longest) = shared.upgrade() {
                thread::sleep(NAP);
                let nap = std::mem::replace(&mut last, Instant::now()).elapsed();
                longest.fetch_max(nap.saturating_sub(NAP).as_millis() as u64, Relaxed);
            }
        });
        Self(longest)
    }

    pub fn longest_ms(&self) -> u64 {
        self.0.load(Relaxed)
    }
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
