//! Whether the program's seccomp filters leave the library the system calls that it needs.

mod calls;
mod filter;
pub mod mark;
mod probe;

use std::ffi::c_long;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};

use calls::{CALLS, Call, Need};
pub use filter::may_kill_one_thread;
use libc::sock_filter;

static IS_SHUT_OUT: AtomicBool = AtomicBool::new(false);
/// A bit for each `Need` of a link that may be in use.
static ADMITTED: AtomicU8 = AtomicU8::new(0);
static REFUSED: [AtomicBool; CALLS.len()] = [const { AtomicBool::new(false) }; CALLS.len()];

/// What a filter does with a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    Runs,
    Fails,
    /// It kills, raises `SIGSYS`, or asks a supervisor.
    Worse,
}

/// The fate of each of the library's calls.
pub struct Verdict([Fate; CALLS.len()]);

impl Verdict {
    pub const STRICT: Self = Self([Fate::Worse; CALLS.len()]);

    pub fn of(program: &[sock_filter]) -> Self {
        Self(std::array::from_fn(|index| filter::run(program, &CALLS[index])))
    }

    /// For the filters that this program started under, if any. Call with only one thread.
    pub fn inherited() -> Option<Self> {
        let judge = || if mark::is_present() { Self::STRICT } else { probe::run() };
        probe::is_filtered().then(judge)
    }

    /// The first call for want of which the library cannot work.
    pub fn obstacle(&self) -> Option<&'static str> {
        CALLS.iter().zip(self.0).find(|(call, fate)| !call.bears(*fate)).map(|(it, _)| it.name())
    }

    pub fn allows_logging(&self) -> bool {
        self.0[..calls::FOR_LOGGING].iter().all(|&fate| fate == Fate::Runs)
    }

    /// The filter is in force from now on.
    pub fn record(&self) {
        for (refused, fate) in REFUSED.iter().zip(self.0) {
            refused.fetch_or(fate != Fate::Runs, Relaxed);
        }
    }
}

/// Whether the library has left everything to the kernel, and makes no call of its own accord.
#[inline(always)]
pub fn is_shut_out() -> bool {
    IS_SHUT_OUT.load(Relaxed)
}

pub fn shut_out() {
    IS_SHUT_OUT.store(true, Relaxed);
    super::section::take_care_always();
}

/// Whether rdma-core may be loaded.
pub fn admit_verbs() -> bool {
    admit(Need::ForVerbs)
}

pub fn admit_shared_directory() -> bool {
    admit(Need::ForSharedDirectory)
}

/// Once a link is admitted, later filters must bear its calls too.
fn admit(need: Need) -> bool {
    if allows_all(|call| call.need == need) {
        ADMITTED.fetch_or(1 << need as u8, Relaxed);
    }
    is_admitted(need)
}

fn is_admitted(need: Need) -> bool {
    ADMITTED.load(Relaxed) & 1 << need as u8 != 0
}

/// For one of the listed calls.
pub fn allows(number: c_long) -> bool {
    allows_all(|call| call.number == number)
}

pub fn allows_optional_calls() -> bool {
    allows_all(|call| call.need == Need::Optional)
}

fn allows_all(is_chosen: impl Fn(&Call) -> bool) -> bool {
    !CALLS.iter().zip(&REFUSED).any(|(call, refused)| refused.load(Relaxed) && is_chosen(call))
}
