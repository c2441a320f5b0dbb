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
    /// Returns the claimant's shard: `current`, unless one of the first `usable` is less crowded.
    pub fn renew(&mut self, new: Claimant, current: usize, usable: usize, now: Instant) -> usize {
        // A socket that has passed from one thread to another shows no contention.
        let is_replaced = |old: &Claimant| {
            old.cookie == new.cookie || new.thread.is_some() && old.thread == new.thread
        };
        self.0.retain(|claim| now < claim.until);
        let replaced = self.0.extract_if(.., |claim| is_replaced(&claim.claimant));
        let own = replaced.filter(|it| it.claimant.thread == new.thread).last().map(|it| it.shard);
        let shard = own.unwrap_or_else(|| self.choose(new, current, usable));
        self.0.push(Claim { claimant: new, shard, until: now + LIFE });
        shard
    }

    fn choose(&self, new: Claimant, current: usize, usable: usize) -> usize {
        let all = || self.0.iter().map(|claim| claim.claimant).chain([new]);
        let owners = users(all().filter(|claimant| claimant.thread.is_some()));
        // Threads that share sockets meet on any shard, and each more halves their batches.
        let useful = owners.count_ones() + (users(all()) & !owners).count_ones() / 2;
        let crowding = |shard: &usize| {
            let there = || self.0.iter().filter(|it| it.shard == *shard).map(|it| it.claimant);
            ((users(there()) & !new.users).count_ones(), there().count())
        };
        let others = 0..usable.min(useful as usize);
        [current].into_iter().chain(others).min_by_key(crowding).unwrap_or(current)
    }
}

fn users(claimants: impl Iterator<Item = Claimant>) -> u64 {
    claimants.fold(0, |all, claimant| all | claimant.users)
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
    fn shared_sockets_get_a_shard_for_every_two_threads_and_keep_to_their_own() {
        let shards = |users: [u64; 4]| {
            let (mut claims, now) = (Claims::default(), Instant::now());
            let shared = |at: usize| Claimant { thread: None, cookie: at as u64, users: users[at] };
            [0, 1, 2, 3].map(|at| claims.renew(shared(at), 0, 8, now))
        };
        assert_eq!(shards([0b11; 4]), [0; 4]);
        assert_eq!(shards([0b1111; 4]), [0, 1, 0, 1]);
        assert_eq!(shards([0b11, 0b1100, 0b1100, 0b11]), [0, 1, 1, 0]);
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
