//! Living under seccomp. Under a filter that allows the library's calls nothing changes, except that
//! the background thread gets the filter too. Before any other, the library hands every socket back
//! to the kernel.

pub mod leftovers;

use std::ffi::{c_int, c_long};

use keelgram_socket::lifecycle::aside;
use keelgram_socket::{Kind, Runtime};
use keelgram_sys::sandbox::{self, Verdict, mark};
use keelgram_sys::section::uncancellable;
use keelgram_sys::{background, process};
use libc::sock_fprog;

use crate::fd::{files, table};
use crate::process::{lifecycle, signals};
use crate::wait::recall;
use crate::{abi, call};

/// Whether the filters that the program started under leave the library room to work.
pub fn admits_library() -> bool {
    let Some(verdict) = Verdict::inherited() else { return true };
    verdict.record();
    let Some(call) = verdict.obstacle() else { return true };
    if verdict.allows_logging() {
        keelgram_ops::log::init();
        warn_unrouted(call);
    }
    sandbox::shut_out();
    false
}

/// Installs `program` by way of `in_kernel`.
///
/// # Safety
/// As for `seccomp`.
pub unsafe fn install_filter(
    program: *const sock_fprog,
    flags: usize,
    in_kernel: impl Fn(*const sock_fprog, usize) -> c_long,
) -> c_long {
    const ALL_THREADS: usize = libc::SECCOMP_FILTER_FLAG_TSYNC as usize;
    // SAFETY: the caller's contract.
    let steps = unsafe { abi::read(program).and_then(|it| abi::slice(it.filter, it.len.into())) };
    let Ok(steps @ [_, ..]) = steps else { return in_kernel(program, flags) };
    let verdict = Verdict::of(steps);
    if verdict.obstacle().is_some() && !sandbox::is_shut_out() {
        let (len, filter) = (mark::FILTER.len() as u16, mark::FILTER.as_ptr().cast_mut());
        // If this fails, so will the program's.
        if in_kernel(&sock_fprog { len, filter }, flags & ALL_THREADS) == 0 {
            prepare_for(&verdict);
        }
        return in_kernel(program, flags);
    }
    verdict.record();
    if sandbox::may_kill_one_thread(steps) {
        background::expect_killed_threads();
    }
    let install = || in_kernel(program, flags);
    // Installed apart, the same filter would be another one, which `ALL_THREADS` later refuses.
    let is_for_thread = || flags & ALL_THREADS == 0 && background::follows_caller();
    match call::with_table(is_for_thread) {
        Some(true) => crate::hooks::without_background_thread(install),
        _ => install(),
    }
}

/// A filter with an obstacle is about to take effect.
pub fn prepare_for(verdict: &Verdict) {
    call::inside(|| {
        if process::is_borrowing_memory() {
            return;
        }
        match verdict.obstacle().filter(|_| lifecycle::start()) {
            Some(call) => uncancellable(|| step_aside(call)),
            None => sandbox::shut_out(),
        }
    });
    verdict.record();
}

fn step_aside(call: &str) {
    if Runtime::get().registry().all().iter().any(|socket| socket.kind() == Kind::Rds) {
        return tracing::warn!("a seccomp filter refuses {call}, which AF_RDS sockets need");
    }
    warn_unrouted(call);
    aside::turn_senders_away(Runtime::get());
    recall::with_no_waiters(|| {
        lifecycle::become_idle();
        aside::collect_stragglers(Runtime::get());
        lifecycle::write_report();
        sandbox::shut_out();
        for (fd, file) in files::all() {
            hand_back(fd, &file);
        }
        aside::close_down(Runtime::get());
        signals::unwrap_handlers();
    });
}

fn hand_back(fd: c_int, file: &files::File) {
    let registrations = file.epoll.iter().flat_map(|epoll| epoll.hand_back(fd));
    let watched = registrations.map(|(socket, event)| leftovers::watch(fd, socket, event)).count();
    match file.socket.get() {
        Some(_) => table::set_opening(fd, false),
        None if watched == 0 => files::forget(fd),
        None => {}
    }
}

fn warn_unrouted(call: &str) {
    tracing::warn!("a seccomp filter refuses {call}: this process uses kernel UDP");
}
