//! What lets a new socket's first datagram, and the reply to it, skip discovery's round trips.
//!
//! All of it is a cache: whatever has been forgotten is found out again the long way.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use super::SessionId;
use crate::wire::FlowAddrs;
use crate::wire::discovery::ReplyGrant;

/// How long an answer shows who holds a port.
pub(crate) const ANSWER_LIFE: Duration = Duration::from_secs(10);
/// How long an early proof does.
const PROOF_LIFE: Duration = Duration::from_secs(2);
const MAX_ENTRIES: usize = 4096;

#[derive(Default)]
pub(crate) struct KnownPeers {
    /// By source address and destination. `None` where several sockets share the destination.
    holders: Recent<(IpAddr, SocketAddr), Option<Holder>>,
    proofs: Recent<FlowAddrs, Proof>,
}

/// Who last answered for a destination.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Holder {
    pub session: SessionId,
    pub inbox: u64,
}

struct Proof {
    /// The name of the prover's ticket.
    ticket: u64,
    flow: u64,
    reply: ReplyGrant,
    is_reply_spent: bool,
}

impl KnownPeers {
    pub(crate) fn note_holder(&mut self, addrs: FlowAddrs, holder: Holder, now: Instant) {
        let key = (addrs.source.ip(), addrs.destination);
        match self.holders.get_mut(&key, now) {
            Some(known) if known.is_none_or(|known| known.inbox != holder.inbox) => *known = None,
            _ => self.holders.insert(key, Some(holder), now + ANSWER_LIFE, now),
        }
    }

    pub(crate) fn holder(&mut self, addrs: FlowAddrs, now: Instant) -> Option<Holder> {
        *self.holders.get_mut(&(addrs.source.ip(), addrs.destination), now)?
    }

    /// The destination has refused an early flow.
    pub(crate) fn forget_holder(&mut self, addrs: FlowAddrs, now: Instant) {
        let known = self.holders.get_mut(&(addrs.source.ip(), addrs.destination), now);
        known.into_iter().for_each(|known| *known = None);
    }

    pub(crate) fn note_proof(
        &mut self,
        addrs: FlowAddrs,
        (ticket, flow): (u64, u64),
        reply: ReplyGrant,
        now: Instant,
    ) {
        // The network may repeat a datagram, and a flow's name must not be used twice.
        if self.proofs.get_mut(&addrs, now).is_none_or(|proof| proof.reply != reply) {
            let proof = Proof { ticket, flow, reply, is_reply_spent: false };
            self.proofs.insert(addrs, proof, now + PROOF_LIFE, now);
        }
    }

    pub(crate) fn is_proved(&mut self, addrs: FlowAddrs, by: (u64, u64), now: Instant) -> bool {
        self.proofs.get_mut(&addrs, now).is_some_and(|proof| (proof.ticket, proof.flow) == by)
    }

    /// The grant for a flow that answers a proved one, with the name of the prover's ticket.
    pub(crate) fn take_reply_grant(
        &mut self,
        addrs: FlowAddrs,
        now: Instant,
    ) -> Option<(u64, ReplyGrant)> {
        let proof = self.proofs.get_mut(&addrs.reversed(), now)?;
        (!std::mem::replace(&mut proof.is_reply_spent, true)).then_some((proof.ticket, proof.reply))
    }
}

/// A bounded map whose entries expire.
struct Recent<K, V>(BTreeMap<K, (V, Instant)>);

impl<K, V> Default for Recent<K, V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord, V> Recent<K, V> {
    fn get_mut(&mut self, key: &K, now: Instant) -> Option<&mut V> {
        self.0.get_mut(key).filter(|(_, expires_at)| now < *expires_at).map(|(value, _)| value)
    }

    /// A full map drops its older half.
    fn insert(&mut self, key: K, value: V, expires_at: Instant, now: Instant) {
        if self.0.len() >= MAX_ENTRIES {
            let mut times: Vec<Instant> = self.0.values().map(|(_, at)| *at).collect();
            let median = now.max(*times.select_nth_unstable(MAX_ENTRIES / 2).1);
            self.0.retain(|_, (_, at)| *at > median);
        }
        self.0.insert(key, (value, expires_at));
    }
}
