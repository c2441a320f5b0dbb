//! One of the process's multicast engines, and the locks under which any thread may run it.
//!
//! The groups that it sends to are divided among several, so that threads seldom meet. What it
//! receives has one more, since all of that comes through one carrier.

use std::net::IpAddr;

use keelgram_sys::section::uncancellable;
use keelgram_sys::{slow, sockaddr};

use super::engine::Engine;
use super::{Multicast, Running};
use crate::runtime::order::{Rank, Ranked};

const FOR_SENDING: usize = 8;
pub(super) const COUNT: usize = FOR_SENDING + 1;

pub(super) struct StripeState {
    /// Keeps messages in order on their way from the engine to the sessions.
    flushing: Ranked<()>,
    engine: Ranked<Engine>,
}

impl StripeState {
    pub fn new(engine: Engine) -> Self {
        Self {
            flushing: Ranked::new(Rank::GroupOutput, ()),
            engine: Ranked::new(Rank::Groups, engine),
        }
    }
}

/// Its methods do nothing, and return `None`, until multicast has started.
#[derive(Clone, Copy)]
pub(super) struct Stripe {
    pub multicast: Multicast,
    pub index: usize,
}

impl Stripe {
    pub fn all(multicast: Multicast) -> impl Iterator<Item = Self> {
        (0..COUNT).map(move |index| Self { multicast, index })
    }

    pub fn for_receiving(multicast: Multicast) -> Self {
        Self { multicast, index: FOR_SENDING }
    }

    pub fn for_group(multicast: Multicast, group: IpAddr) -> Self {
        let sum: usize = sockaddr::octets(group).into_iter().map(usize::from).sum();
        Self { multicast, index: sum % FOR_SENDING }
    }

    pub fn for_feed(multicast: Multicast, name: u64) -> Self {
        Self { multicast, index: name as usize % FOR_SENDING }
    }

    /// A feed's name, by which [`Self::for_feed`] finds this stripe.
    pub fn name_feed(self, random: u64) -> u64 {
        random - random % FOR_SENDING as u64 + self.index as u64
    }

    pub fn is_for_receiving(self) -> bool {
        self.index == FOR_SENDING
    }

    /// What `work` sends waits for the background thread. What it puts off is done by the time that
    /// this returns, unless the caller holds a shard's lock.
    pub fn with_engine<R>(self, work: impl FnOnce(&mut Engine) -> R) -> Option<R> {
        let Running { stripes, .. } = self.multicast.running()?;
        let _hold = slow::forbid();
        let mut engine = stripes[self.index].engine.lock();
        Some(uncancellable(|| engine.run(work)))
    }

    /// Runs `work`, and then sends what follows from it.
    pub fn drive<R>(self, work: impl FnOnce(&mut Engine) -> R) -> Option<R> {
        let (result, has_output) = self.with_engine(|it| (work(it), it.has_output()))?;
        if has_output {
            self.flush();
        }
        Some(result)
    }

    fn flush(self) -> Option<()> {
        let Running { stripes, carrier, .. } = self.multicast.running()?;
        carrier.socket().net().start_for_sending();
        let _hold = slow::forbid();
        let _turn = stripes[self.index].flushing.lock();
        let output = self.with_engine(Engine::take_output)?;
        uncancellable(|| output.iter().for_each(|(to, bytes)| carrier.send_routed(*to, bytes)));
        Some(())
    }

    /// Makes a slow call once no lock is held, and gives the engine its result.
    pub fn ask<T>(
        self,
        question: impl FnOnce() -> T + 'static,
        take: impl FnOnce(&mut Engine, T) + 'static,
    ) {
        slow::when_allowed(move || {
            let answer = question();
            self.drive(|engine| take(engine, answer));
        });
    }
}
