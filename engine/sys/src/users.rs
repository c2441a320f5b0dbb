//! Whether a user id stands for one user.
//!
//! In a user namespace, every user who has no mapping reads as the *overflow id*. That is usually
//! also the id of `nobody`, so a daemon that runs as `nobody` would take all outsiders for itself.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use super::clock::Tick;
use super::procfs;

const USUAL_OVERFLOW_ID: u32 = 65534;

/// The last that `/proc` said, which outlasts a `chroot`.
struct Survey {
    overflow_id: AtomicU32,
    maps_everyone: AtomicBool,
    made_at: AtomicU64,
}

static SURVEY: Survey = Survey {
    overflow_id: AtomicU32::new(USUAL_OVERFLOW_ID),
    maps_everyone: AtomicBool::new(false),
    made_at: AtomicU64::new(0),
};

/// Call with a process's first socket, before it may give up its view of `/proc`.
pub fn survey_once() {
    if SURVEY.made_at.load(Relaxed) == 0 {
        let id = procfs::number("/proc/sys/kernel/overflowuid");
        SURVEY.overflow_id.store(id.unwrap_or(USUAL_OVERFLOW_ID), Relaxed);
        survey_mapping();
    }
}

fn survey_mapping() {
    let maps_everyone = match procfs::read("/proc/self/uid_map") {
        Some(map) => Some(is_complete(&map)),
        // A kernel without user namespaces has no such file.
        None => rustix::fs::stat(c"/proc/self/ns/mnt")
            .is_ok_and(|_| rustix::fs::stat(c"/proc/self/ns/user").is_err())
            .then_some(true),
    };
    maps_everyone.inspect(|&it| SURVEY.maps_everyone.store(it, Relaxed));
    SURVEY.made_at.store(Tick::now().0, Relaxed);
}

fn is_complete(map: &str) -> bool {
    let counts = map.lines().filter_map(|line| line.split_whitespace().nth(2)?.parse::<u64>().ok());
    counts.sum::<u64>() == u64::from(u32::MAX)
}

/// False if `id`, as the kernel has reported it to this process, may stand for several users.
pub fn is_one_user(id: u32) -> bool {
    survey_once();
    if id != SURVEY.overflow_id.load(Relaxed) {
        return true;
    }
    // The process may have entered a namespace since.
    if SURVEY.made_at.load(Relaxed) != Tick::now().0 {
        survey_mapping();
    }
    SURVEY.maps_everyone.load(Relaxed)
}

pub fn are_same(one: u32, other: u32) -> bool {
    one == other && is_one_user(one)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_map_of_every_id_is_complete() {
        let maps = ["  0  0 4294967295\n", "0 0 5\n5 5 4294967290\n", "0 100000 65536\n", ""];
        assert_eq!(maps.map(is_complete), [true, true, false, false]);
    }
}
