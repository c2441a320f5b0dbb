//! Waiting: spin while that has been paying, then sleep.

mod kernel_skip;
pub(crate) mod link_use;
pub(crate) mod pattern;
pub(crate) mod waiter;

use std::cell::Cell;
use std::time::{Duration, Instant};

use keelgram_net::{ArmedWait, ShardSet};
use keelgram_ops::settings;
use keelgram_sys::section::interruption;
use keelgram_sys::{Result, raw, sleep};
pub use kernel_skip::{KernelPollSkip, paced};
use smallvec::SmallVec;
pub use waiter::{READABLE, Sources, Trigger, WRITABLE, Waiter};

use crate::inbound::Inbound;
use crate::{Runtime, Socket};

pub type Entries = SmallVec<[libc::pollfd; 16]>;
type Armed = SmallVec<[ArmedWait<Inbound>; 2]>;

/// After this many failures in a row, one wait in 2^this still spins, in case things have changed.
const MAX_FAILURES: u8 = 10;
/// Waking a processor can take this long.
const WAKE_UP: Duration = Duration::from_micros(100);
/// How many short sleeps a near miss counts for.
const NEAR_MISS: u16 = 16;
const SHORTEST_BACKOFF: Duration = Duration::from_micros(50);
const LONGEST_BACKOFF: Duration = Duration::from_millis(10);
const POLLS_PER_CLOCK: u32 = 32;
/// One to five microseconds, depending on the processor.
const POLLS_FOR_ANSWER: u32 = 96;
/// By now the packet may be with a thread that waits for this processor: ours, or the kernel's.
const LONG_SPIN: Duration = Duration::from_micros(300);
const HEAD_START: Duration = Duration::from_micros(16);

/// How spinning has been going on this thread.
#[derive(Clone, Copy)]
struct SpinBackoff {
    failures: u8,
    /// Short sleeps to take before the next spin.
    sleeps_left: u16,
}

impl SpinBackoff {
    const FRESH: Self = Self { failures: 0, sleeps_left: 0 };

    /// One failure is forgiven: the peer may just have lost its processor.
    fn after_failure(self) -> Self {
        Self {
            failures: MAX_FAILURES.min(self.failures + 1),
            sleeps_left: (1 << self.failures) - 1,
        }
    }

    fn after_sleep(self, waited: Duration, budget: Duration) -> Self {
        let credit = match waited.checked_sub(budget) {
            // A spin would have been long enough, yet spins fail: the peer needs this processor.
            None => 1,
            // Both ends sleep, and one successful spin would keep both awake.
            Some(excess) if excess < 2 * WAKE_UP => NEAR_MISS,
            Some(_) => 0,
        };
        Self { sleeps_left: self.sleeps_left.saturating_sub(credit), ..self }
    }
}

thread_local! {
    static SPIN_BACKOFF: Cell<SpinBackoff> = const { Cell::new(SpinBackoff::FRESH) };
}

/// One blocking call's wait.
pub struct Wait {
    runtime: &'static Runtime,
    /// The shards of the sockets that are waited for.
    serving: ShardSet,
    timeout: Option<Duration>,
    started: Instant,
    has_spun: bool,
}

impl Wait {
    /// `None` waits without limit.
    #[inline]
    pub fn new(runtime: &'static Runtime, serving: ShardSet, timeout: Option<Duration>) -> Self {
        Self { runtime, serving, timeout, started: Instant::now(), has_spun: false }
    }

    #[inline]
    pub(crate) fn on(socket: &Socket, timeout: Option<Duration>) -> Self {
        Self::new(socket.runtime(), socket.shard(), timeout)
    }

    pub fn is_over(&self) -> bool {
        self.remaining().is_some_and(|left| left.is_zero())
    }

    pub fn remaining(&self) -> Option<Duration> {
        self.timeout.map(|timeout| timeout.saturating_sub(self.started.elapsed()))
    }

    pub fn at_most(&self, longest: Duration) -> Duration {
        self.remaining().map_or(longest, |left| left.min(longest))
    }

    /// How long to sleep between looks at something that cannot wake us.
    pub fn backoff(&self) -> Duration {
        backoff_since(self.started)
    }

    /// Spins for a moment without looking at the socket's inbox.
    pub(crate) fn give_head_start(&self, socket: &Socket) {
        let (length, queue) =
            (self.at_most(HEAD_START.min(settings::get().spin)), socket.inbox().queue());
        let end = queue.end_hint();
        while is_spinning() && self.started.elapsed() < length {
            std::hint::spin_loop();
        }
        pattern::note_head_start(queue.end_hint().saturating_sub(end));
    }

    /// Returns whether `is_ready` came true. Spins only once in a wait.
    #[inline(always)]
    pub fn spin(&mut self, is_ready: impl FnMut() -> bool) -> bool {
        self.spin_with(is_ready, |_| false)
    }

    /// Like `spin`, and also ends when `now_and_then`, given the time spent, returns true.
    #[inline(always)]
    pub fn spin_with(
        &mut self,
        mut is_ready: impl FnMut() -> bool,
        mut now_and_then: impl FnMut(Duration) -> bool,
    ) -> bool {
        if std::mem::replace(&mut self.has_spun, true) || !is_spinning() {
            return false;
        }
        let budget = settings::get().spin;
        let limit = self.timeout.map_or(budget, |timeout| timeout.min(budget));
        SPIN_BACKOFF.with(|backoff| {
            let earlier = backoff.replace(SpinBackoff::FRESH);
            let (polled, mut now) = (link_use::polled(self.runtime, self.serving), self.started);
            let has_links = !polled.is_empty();
            loop {
                for _ in 0..if has_links { 1 } else { POLLS_PER_CLOCK } {
                    if has_links {
                        self.runtime.shards().for_each(polled, |net| net.spin(now));
                    }
                    if is_ready() {
                        return true;
                    }
                    if !has_links {
                        std::hint::spin_loop();
                    }
                }
                now = Instant::now();
                let spent = now - self.started;
                if has_links && spent >= LONG_SPIN {
                    rustix::thread::sched_yield();
                }
                if now_and_then(spent) {
                    return true;
                }
                if spent >= limit || interruption().is_some() {
                    backoff.set(earlier.after_failure());
                    return is_ready();
                }
            }
        })
    }

    /// Sleeps until an entry has events, the wait is over, `longest` has passed or a signal comes.
    /// Meanwhile this thread, not the background one, is woken for packets on the links.
    pub fn sleep(
        &self,
        entries: &mut Entries,
        longest: Option<Duration>,
        mask: Option<&u64>,
    ) -> Result<usize> {
        let sleep = |entries: &mut Entries| {
            self.sleep_with(longest, |timeout| sleep::poll(entries, timeout, mask))
        };
        let (polled, mut armed) = (link_use::polled(self.runtime, self.serving), Armed::new());
        if !polled.is_empty() {
            self.runtime.shards().for_each(polled, |net| armed.extend(net.arm()));
        }
        let own = entries.len();
        loop {
            entries.extend(armed.iter().map(|shard| raw::poll_entry(shard.fd(), libc::POLLIN)));
            let result = sleep(entries);
            let woken = entries.drain(own..).zip(&armed).filter(|(entry, _)| entry.revents != 0);
            let (mut count, mut has_news) = (0, false);
            for (_, shard) in woken {
                count += 1;
                has_news |= shard.take_packets();
            }
            let result = result.map(|ready| ready.saturating_sub(count));
            // A heartbeat leaves the links armed, since disarming them wakes the background thread.
            if count == 0 || has_news || result != Ok(0) || longest.is_some() || self.is_over() {
                return result;
            }
        }
    }

    /// Runs a sleep of the caller's own, given its timeout.
    pub fn sleep_with<R>(
        &self,
        longest: Option<Duration>,
        sleep: impl FnOnce(Option<Duration>) -> R,
    ) -> R {
        let result = sleep(longest.map(|longest| self.at_most(longest)).or(self.remaining()));
        if SPIN_BACKOFF.get().sleeps_left > 0 {
            SPIN_BACKOFF
                .set(SPIN_BACKOFF.get().after_sleep(self.started.elapsed(), settings::get().spin));
        }
        result
    }

    pub fn nap(&self) {
        let _ = self.sleep(&mut Entries::new(), Some(self.backoff()), None);
    }
}

fn backoff_since(began: Instant) -> Duration {
    (began.elapsed() / 4).clamp(SHORTEST_BACKOFF, LONGEST_BACKOFF)
}

/// Spins for about as long as a busy process on this host takes to answer, if the thread has just
/// asked one. It reads no clock, and a failure does not count against the wait that follows.
#[inline(always)]
pub(crate) fn spin_for_answer(mut is_ready: impl FnMut() -> bool) -> bool {
    let has_come = pattern::take_awaited_answer()
        && is_spinning()
        && (0..POLLS_FOR_ANSWER).any(|_| {
            std::hint::spin_loop();
            is_ready()
        });
    if has_come {
        SPIN_BACKOFF.set(SpinBackoff::FRESH);
    }
    has_come
}

/// Whether this thread's next wait will spin.
#[inline]
pub fn is_spinning() -> bool {
    SPIN_BACKOFF.get().sleeps_left == 0 && !settings::get().spin.is_zero()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sleeps_between_spins(waited_us: u64) -> Option<usize> {
        let (waited, budget) = (Duration::from_micros(waited_us), Duration::from_micros(50));
        let worst = (0..20).fold(SpinBackoff::FRESH, |backoff, _| backoff.after_failure());
        let states = std::iter::successors(Some(worst), |it| Some(it.after_sleep(waited, budget)));
        states.take(5000).position(|backoff| backoff.sleeps_left == 0)
    }

    #[test]
    fn spinning_is_tried_soonest_where_both_ends_only_just_miss() {
        let waits = [10, 90, 200, 1000].map(sleeps_between_spins);
        assert_eq!(waits, [Some(1023), Some(64), Some(64), None]);
    }
}
