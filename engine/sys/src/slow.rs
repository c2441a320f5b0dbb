//! Keeps slow calls from running under a lock that datagrams wait for.
//!
//! A call is slow if it can wait for an adapter's firmware, the loader, the kernel's network
//! configuration, a file's contents or another process. Builds with debug assertions check those that
//! are marked.

use crate::postponed::{Hold, Postponed};

thread_local! {
    static POSTPONED: Postponed = const { Postponed::new() };
}

/// Call on taking such a lock, and drop the result after its guard.
#[inline(always)]
pub fn forbid() -> Hold {
    POSTPONED.with(Postponed::hold)
}

pub fn is_forbidden() -> bool {
    POSTPONED.with(Postponed::is_held)
}

/// Runs `job` as soon as this thread may make slow calls.
pub fn when_allowed(job: impl FnOnce() + 'static) {
    POSTPONED.with(|postponed| postponed.when_free(job));
}

/// The same for a job that datagrams wait for, which goes ahead of the others.
pub fn first_when_allowed(job: impl FnOnce() + 'static) {
    POSTPONED.with(|postponed| {
        postponed.when_free(job);
        postponed.hurry_newest();
    });
}

/// Marks a slow call.
#[inline(always)]
#[track_caller]
pub fn call() {
    debug_assert!(!is_forbidden(), "a slow call under a lock that datagrams wait for");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_wait_for_the_lock_and_an_urgent_one_goes_first() {
        let (ran, order) = std::sync::mpsc::channel();
        let job = |name| {
            let ran = ran.clone();
            move || ran.send((name, is_forbidden())).unwrap()
        };
        let hold = forbid();
        when_allowed(job("first"));
        when_allowed(job("second"));
        first_when_allowed(job("urgent"));
        drop(hold);
        assert!(order.try_iter().eq([("urgent", false), ("first", false), ("second", false)]));
    }

    #[test]
    #[should_panic(expected = "a slow call under a lock")]
    fn a_question_to_the_kernel_under_a_lock_is_caught() {
        let _hold = forbid();
        crate::route::interface(crate::route::LOOPBACK_INTERFACE);
    }
}
