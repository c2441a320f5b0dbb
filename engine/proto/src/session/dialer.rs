//! A session's paths, and the calls that it has under way on them.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use tracing::debug;

pub(super) use super::call::Failure;
use super::call::{Call, Progress};
use super::connection::Established;
use super::identity::Identity;
use super::outbox::Outbox;
use super::paths::{Path, PathMap};
use crate::context::{Context, SessionId, Verdict};
use crate::host::Host;
use crate::link::{Event, Links};
use crate::wire::control::Hello;
use crate::wire::greeting::Role;

/// The most better paths that are tested at once.
const MAX_TRIALS: usize = 4;
/// This many connections in a row that fail young, with nothing acknowledged, show a path that
/// carries only small packets.
const FRUITLESS_CONNECTIONS: u32 = 3;
const YOUNG: Duration = Duration::from_secs(1);
/// A path that fails as soon as it is adopted must not be retried in a tight loop.
const MIN_RECONNECT_SPACING: Duration = Duration::from_millis(10);

pub(super) enum Outcome {
    Pending,
    Failed(Path, Failure),
    Established(Established),
}

pub(super) struct Dialer {
    identity: Identity,
    paths: PathMap,
    calls: Vec<Call>,
    /// The session's connections so far, as both ends count them.
    epoch: u32,
    /// Whether this end returns the session to its best path. If both did they could disagree.
    leads: bool,
    fruitless_connections: u32,
    reconnected_at: Instant,
}

impl Dialer {
    pub(super) fn new(identity: Identity, now: Instant) -> Self {
        Self {
            identity,
            paths: PathMap::default(),
            calls: Vec::new(),
            epoch: 0,
            leads: true,
            fruitless_connections: 0,
            reconnected_at: now,
        }
    }

    pub(super) fn session(&self) -> SessionId {
        self.identity.id
    }

    pub(super) fn epoch(&self) -> u32 {
        self.epoch
    }

    pub(super) fn paths(&self) -> &PathMap {
        &self.paths
    }

    pub(super) fn paths_mut(&mut self) -> &mut PathMap {
        &mut self.paths
    }

    pub(super) fn calls(&self) -> usize {
        self.calls.len()
    }

    pub(super) fn oldest_call(&self) -> Option<Path> {
        self.calls.first().map(Call::path)
    }

    pub(super) fn is_calling(&self, path: Path) -> bool {
        self.calls.iter().any(|call| call.path() == path)
    }

    pub(super) fn has_contact(&self) -> bool {
        self.calls.iter().any(Call::has_contact)
    }

    pub(super) fn has_said_hello(&self) -> bool {
        self.calls.iter().any(Call::has_said_hello)
    }

    /// Whether one of its calls stands against a call of the peer's that has crossed it.
    pub(super) fn prevails(&mut self) -> bool {
        self.calls.iter_mut().any(Call::prevails)
    }

    #[inline]
    pub(super) fn has_unplaced_calls(&self) -> bool {
        self.calls.iter().any(Call::is_unplaced)
    }

    /// The earliest time at which a search that is wanted now may begin.
    pub(super) fn space_reconnect(&mut self, now: Instant) -> Instant {
        self.reconnected_at = (self.reconnected_at + MIN_RECONNECT_SPACING).max(now);
        self.reconnected_at
    }

    /// Notes the end of a connection, and says if too many in a row have carried nothing.
    pub(super) fn judge(&mut self, served: Duration, was_in_vain: bool) -> Option<Verdict> {
        let is_one_more = served < YOUNG && was_in_vain;
        self.fruitless_connections = if is_one_more { self.fruitless_connections + 1 } else { 0 };
        let beyond = self.fruitless_connections.checked_sub(FRUITLESS_CONNECTIONS)?;
        Some(Verdict::Fruitless { is_repeat: beyond > 0 })
    }

    /// Until `yields_until` the call gives way to those on other links.
    pub(super) fn call<H>(
        &mut self,
        path: Path,
        yields_until: Instant,
        outbox: &mut Outbox,
        cx: &mut Context<H>,
    ) {
        if let Some(listener) = self.paths.listener(path) {
            debug!(%path, "calling");
            self.calls.push(Call::new(&self.identity, path, listener, yields_until, cx));
            outbox.wake(cx);
        }
    }

    /// Opens connections on paths better than `current`, which take over if they stay up.
    pub(super) fn try_better_paths<H>(
        &mut self,
        current: Path,
        outbox: &mut Outbox,
        cx: &mut Context<H>,
    ) {
        let room = if self.leads { MAX_TRIALS.saturating_sub(self.calls.len()) } else { 0 };
        let better = self.paths.worth_returning_to(current, cx.now);
        let paths: Vec<Path> = better.filter(|path| !self.is_calling(*path)).take(room).collect();
        paths.into_iter().for_each(|path| self.call(path, cx.now, outbox, cx));
    }

    /// Hands new calls to their links. Stops at one that fails, and returns it.
    pub(super) fn place_calls<H>(
        &mut self,
        links: &mut impl Links,
        cx: &mut Context<H>,
    ) -> Option<(Path, Failure)> {
        let (index, failure) = self.calls.iter_mut().enumerate().find_map(|(index, call)| {
            Some((index, call.place(&self.identity, links.get(call.path().link), cx).err()?))
        })?;
        Some((self.abandon(index, cx), failure))
    }

    /// `is_trial` says that the session has a connection already.
    pub(super) fn on_event<H: Host>(
        &mut self,
        number: u64,
        role: Role,
        event: Event<'_>,
        is_trial: bool,
        cx: &mut Context<H>,
    ) -> Outcome {
        let Some(index) = self.find(number) else { return Outcome::Pending };
        match self.calls[index].on_event(&self.identity, role, event, cx) {
            Ok(Progress::None) => Outcome::Pending,
            Ok(Progress::ChannelOpened) => self.advance(number, is_trial, cx),
            Ok(Progress::Welcomed(established)) => {
                self.calls.remove(index);
                Outcome::Established(established)
            }
            Err(failure) => Outcome::Failed(self.abandon(index, cx), failure),
        }
    }

    pub(super) fn timer_fires(&mut self, number: u64, due: Instant) -> bool {
        self.find(number).is_some_and(|index| self.calls[index].timer_fires(due))
    }

    pub(super) fn advance<H>(
        &mut self,
        number: u64,
        is_trial: bool,
        cx: &mut Context<H>,
    ) -> Outcome {
        let Some(index) = self.find(number) else { return Outcome::Pending };
        let call = &self.calls[index];
        let yields = call.is_yielding(cx.now)
            && self.calls.iter().any(|other| other.path().link != call.path().link);
        // A session has one `Hello` out at a time, so that both ends adopt the same connection.
        let hello = (!yields && !self.has_said_hello()).then(|| Hello {
            caller: SocketAddr::new(self.identity.address, cx.config.private_port),
            callee: self.identity.peer.address,
            epoch: self.epoch.wrapping_add(1).max(1),
            leads: self.leads,
            is_return: is_trial,
        });
        match self.calls[index].advance(&self.identity, hello, cx) {
            Ok(()) => Outcome::Pending,
            Err(failure) => Outcome::Failed(self.abandon(index, cx), failure),
        }
    }

    pub(super) fn on_connected<H>(&mut self, established: &Established, cx: &mut Context<H>) {
        self.abandon_calls(cx);
        self.epoch = established.hello.epoch.max(1);
        self.leads = established.hello.leads == established.welcome.is_none();
    }

    /// Abandons the calls that are not open, which may have begun while their path was down and be
    /// backing off. Returns the numbers of the rest.
    pub(super) fn keep_open_calls<H>(&mut self, cx: &mut Context<H>) -> Vec<u64> {
        self.calls.extract_if(.., |call| !call.is_open()).for_each(|call| call.abandon(cx));
        self.calls.iter().map(Call::number).collect()
    }

    pub(super) fn abandon_calls<H>(&mut self, cx: &mut Context<H>) {
        self.calls.drain(..).for_each(|call| call.abandon(cx));
    }

    fn find(&self, number: u64) -> Option<usize> {
        self.calls.iter().position(|call| call.number() == number)
    }

    fn abandon<H>(&mut self, index: usize, cx: &mut Context<H>) -> Path {
        let call = self.calls.remove(index);
        let path = call.path();
        call.abandon(cx);
        path
    }
}
