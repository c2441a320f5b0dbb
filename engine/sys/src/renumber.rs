//! Moving one of the library's descriptors out of the program's way.

use std::os::fd::RawFd;

use crate::{Result, background, epoll, fd};

/// Gives up the number `old`, and returns the descriptor's new one. An epoll knows an entry by its
/// number, and a sleep looks its numbers up again when it wakes, so both must follow while the old
/// number still names the same file.
pub fn vacate(old: RawFd) -> Result<Option<RawFd>> {
    let moved = epoll::renumber(old, || background::renumber(old, || fd::vacate(old)));
    background::run_and_wait(|| ());
    moved
}
