//! Spreads the busy threads, and the busy sockets that threads share, over the shards.

use std::time::{Duration, Instant};

const LIFE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Claimant {
    /// `None` if the socket has no thread to itself, and so claims on its own behalf.
    pub thread: Option<u64>,
    /// The socket that is busy.
    pub cookie: u64,
    /// A bit for each thread that has lately used it.
    pub users: u64,
}

#[derive(Clone, Copy)]
struct Claim {
    claimant: Claimant,
    shard: usize,
    until: Instant,
}

#[derive(Default)]
pub struct Claims(Vec<Claim>);

impl Claims {
    /// Returns the claimant's shard: `current`, unless one of the first `usable` has fewer claims.
    pub fn renew(&mut self, new: Claimant, current: usize, usable: usize, now: Instant) -> usize {
        // A socket that has passed from one thread to another shows no contention.
        let is_replaced = |old: &Claimant| {
            old.cookie == new.cookie || new.thread.is_some() && old.thread == new.thread
        };
        self.0.retain(|claim| now < claim.until);
        let replaced = self.0.extract_if(.., |claim| is_replaced(&claim.claimant));
        let own = replaced.filter(|it| it.claimant.thread == new.thread).last().map(|it| it.shard);
        let shard = own.unwrap_or_else(|| {
            // More shards than threads would only give each thread more to poll.
            let users = self.0.iter().fold(new.users, |all, claim| all | claim.claimant.users);
            let others = 0..usable.min(users.count_ones() as usize);
            let claims = |shard: &usize| self.0.iter().filter(|it| it.shard == *shard).count();
            [current].into_iter().chain(others).min_by_key(claims).unwrap_or(current)
        });
        self.0.push(Claim { claimant: new, shard, until: now + LIFE });
        shard
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claimant(thread: u64, cookie: u64) -> Claimant {
        Claimant { thread: Some(thread), cookie, users: 1 << thread }
    }

    #[test]
    fn busy_threads_spread_over_the_usable_shards_and_keep_them() {
        let (mut claims, now) = (Claims::default(), Instant::now());
        for _ in 0..2 {
            let shards = [1, 2, 3, 4, 5].map(|it| claims.renew(claimant(it, it), 0, 3, now));
            assert_eq!(shards, [0, 1, 2, 0, 1]);
        }
    }

    #[test]
    fn shared_sockets_spread_over_no_more_shards_than_they_have_threads() {
        let (mut claims, now) = (Claims::default(), Instant::now());
        let shared = |cookie| Claimant { thread: None, cookie, users: 0b11 };
        for _ in 0..2 {
            assert_eq!([1, 2, 3, 4].map(|it| claims.renew(shared(it), 0, 8, now)), [0, 1, 0, 1]);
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
