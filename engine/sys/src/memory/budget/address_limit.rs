//! A limit on address space that the program sets when the library has already mapped more than its
//! share of it. Inboxes cannot be given back, so the kernel's limit is higher by what they take.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::Result;

/// A `struct rlimit`: the soft limit and the hard one.
pub type Limits = [u64; 2];

/// What the program asked for, and what the kernel was given for it. Zeros until they first differ.
static ASKED: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];
static GIVEN: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

/// Sets the limits, and returns the former ones as the program knows them.
pub fn set(asked @ [soft, hard]: Limits) -> Result<Limits> {
    let before = in_kernel();
    let known = as_asked(before);
    let extra = if soft <= hard { super::held_if_beyond_share(soft as usize) as u64 } else { 0 };
    let hard = match hard > known[1] {
        // It must rise for the kernel too, which knows whether the program may do that.
        true => hard.saturating_add(extra.max(before[1] - known[1])),
        false => hard.saturating_add(extra).min(before[1]),
    };
    let given =
        if asked[0] <= asked[1] { [soft.saturating_add(extra).min(hard), hard] } else { asked };
    give(given)?;
    for index in 0..2 {
        ASKED[index].store(asked[index], Relaxed);
        GIVEN[index].store(given[index], Relaxed);
    }
    Ok(known)
}

/// Translates the kernel's limits, unless something unseen has changed them.
pub fn as_asked(kernels: Limits) -> Limits {
    if kernels == load(&GIVEN) { load(&ASKED) } else { kernels }
}

/// Call before `exec`, which ends the library's mappings. Writes no memory.
pub fn restore() {
    if load(&ASKED) != load(&GIVEN) {
        let _ = give(as_asked(in_kernel()));
    }
}

fn load(limits: &[AtomicU64; 2]) -> Limits {
    limits.each_ref().map(|limit| limit.load(Relaxed))
}

fn in_kernel() -> Limits {
    let Rlimit { current, maximum } = getrlimit(Resource::As);
    [current, maximum].map(|limit| limit.unwrap_or(u64::MAX))
}

fn give([soft, hard]: Limits) -> Result<()> {
    setrlimit(Resource::As, Rlimit { current: Some(soft), maximum: Some(hard) })
}
