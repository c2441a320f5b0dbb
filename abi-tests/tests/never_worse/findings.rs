//! Verdicts that hold on a busy machine.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use harness::Skip;

/// A busy machine can delay anyone, and overflow any kernel socket. What it could have caused
/// counts only if it happens this many times running.
const ATTEMPTS: usize = 3;

pub enum Finding {
    Certain(String),
    /// A busy machine might be the cause.
    Suspected(String),
}

pub fn suspect(is_well: bool, what: impl Into<String>) -> Result<(), Finding> {
    if is_well { Ok(()) } else { Err(Finding::Suspected(what.into())) }
}

pub fn insist(is_well: bool, what: impl Into<String>) -> Result<(), Finding> {
    if is_well { Ok(()) } else { Err(Finding::Certain(what.into())) }
}

/// What is wrong, if a finding is certain or comes at every attempt.
pub fn confirm(
    mut attempt: impl FnMut() -> Result<(Result<(), Finding>, String), Skip>,
) -> Result<Option<String>, Skip> {
    let mut suspicions = Vec::new();
    loop {
        match attempt()? {
            (Ok(()), _) => return Ok(None),
            (Err(Finding::Certain(what)), story) => return Ok(Some(format!("{what}\n{story}"))),
            (Err(Finding::Suspected(what)), story) => {
                eprintln!("suspected: {what}: {story}");
                suspicions.push(what);
                if suspicions.len() == ATTEMPTS {
                    return Ok(Some(format!("{}\n{story}", suspicions.join("; then "))));
                }
            }
        }
    }
}

/// Runs `job` for each number below `count`, and returns what the jobs found.
pub fn several_at_once(
    count: usize,
    threads: usize,
    job: impl Fn(usize) -> Result<Option<String>, Skip> + Sync,
) -> Result<Vec<String>, Skip> {
    let next = AtomicUsize::new(0);
    let work = || {
        let numbers = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        numbers
            .take_while(|at| *at < count)
            .filter_map(|at| job(at).transpose())
            .collect::<Vec<_>>()
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        workers.into_iter().flat_map(|worker| worker.join().expect("a set-up that runs")).collect()
    })
}
