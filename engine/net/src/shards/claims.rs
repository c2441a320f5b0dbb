//! Which busy thread has which shard to itself.

use std::time::{Duration, Instant};

use super::MAX_SHARDS;

const LIFE: Duration = Duration::from_secs(1);

/// A thread, and the socket that is keeping it busy.
#[derive(Clone, Copy)]
pub struct Claimant {
    pub thread: u64,
    pub cookie: u64,
}

#[derive(Default)]
pub struct Claims([Option<(Claimant, Instant)>; MAX_SHARDS]);

impl Claims {
    /// Returns the shard for the thread's sockets: `current` unless another thread has that, and one
    /// of the first `usable` is free.
    pub fn renew(&mut self, new: Claimant, current: usize, usable: usize, now: Instant) -> usize {
        let holder = |shard: usize| self.0[shard].filter(|(_, until)| now < *until).map(|it| it.0);
        let own = (0..MAX_SHARDS).find(|&it| holder(it).is_some_and(|it| it.thread == new.thread));
        // A socket that has passed from one thread to another shows no contention.
        let is_uncontested = holder(current).is_none_or(|holder| holder.cookie == new.cookie);
        let free = || (0..usable).find(|&shard| holder(shard).is_none());
        let Some(shard) = own.or(is_uncontested.then_some(current)).or_else(free) else {
            return current;
        };
        self.0[shard] = Some((new, now + LIFE));
        shard
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claimant(thread: u64, cookie: u64) -> Claimant {
        Claimant { thread, cookie }
    }

    #[test]
    fn busy_threads_spread_over_the_usable_shards_and_keep_them() {
        let (mut claims, now) = (Claims::default(), Instant::now());
        for _ in 0..2 {
            let shards = [1, 2, 3, 4].map(|it| claims.renew(claimant(it, it), 0, 3, now));
            assert_eq!(shards, [0, 1, 2, 0]);
        }
    }

    #[test]
    fn a_socket_that_changes_threads_stays_where_it_is() {
        let (mut claims, now) = (Claims::default(), Instant::now());
        assert_eq!([1, 2, 1].map(|it| claims.renew(claimant(it, 7), 0, 8, now)), [0; 3]);
    }

    #[test]
    fn a_thread_that_is_no_longer_busy_loses_its_claim() {
        let (mut claims, now) = (Claims::default(), Instant::now());
        claims.renew(claimant(1, 1), 0, 8, now);
        assert_eq!(claims.renew(claimant(2, 2), 0, 8, now + LIFE), 0);
    }
}
