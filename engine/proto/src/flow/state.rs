//! Which way a flow's datagrams go. `docs/protocol.md` has the transitions.

use std::time::Instant;

use super::lookup::Lookup;
use crate::context::SessionId;
use crate::pacer::Pacer;
use crate::reason::Fallback;

pub(crate) enum State {
    /// Datagrams queue for a link.
    Linked(Route),
    /// The queue is leaving through the kernel, and new datagrams wait behind it.
    Replaying { reason: Fallback, pacer: Pacer },
    /// The queue is empty, and the socket sends through the kernel itself. Meanwhile the flow looks
    /// for a way back.
    Kernel { reason: Fallback, route: Route },
}

/// How far a flow has come in finding a session.
#[derive(Default)]
pub(crate) enum Route {
    #[default]
    Idle,
    Discovering(Box<Lookup>),
    /// `recheck` asks, while the session is down, whether its peer still serves the socket.
    Attached {
        session: SessionId,
        recheck: Option<Box<Lookup>>,
    },
}

impl Default for State {
    fn default() -> Self {
        Self::Linked(Route::Idle)
    }
}

impl State {
    #[inline]
    fn route(&self) -> Option<&Route> {
        match self {
            Self::Linked(route) | Self::Kernel { route, .. } => Some(route),
            Self::Replaying { .. } => None,
        }
    }

    fn route_mut(&mut self) -> Option<&mut Route> {
        match self {
            Self::Linked(route) | Self::Kernel { route, .. } => Some(route),
            Self::Replaying { .. } => None,
        }
    }

    #[inline]
    pub(crate) fn session(&self) -> Option<SessionId> {
        match self.route()? {
            Route::Attached { session, .. } => Some(*session),
            Route::Idle | Route::Discovering(_) => None,
        }
    }

    pub(crate) fn lookup(&self) -> Option<&Lookup> {
        match self.route()? {
            Route::Discovering(lookup) => Some(lookup),
            Route::Attached { recheck, .. } => recheck.as_deref(),
            Route::Idle => None,
        }
    }

    pub(crate) fn lookup_mut(&mut self) -> Option<&mut Lookup> {
        match self.route_mut()? {
            Route::Discovering(lookup) => Some(lookup),
            Route::Attached { recheck, .. } => recheck.as_deref_mut(),
            Route::Idle => None,
        }
    }

    pub(crate) fn fallback(&self) -> Option<Fallback> {
        match self {
            Self::Linked(_) => None,
            Self::Replaying { reason, .. } | Self::Kernel { reason, .. } => Some(*reason),
        }
    }

    pub(crate) fn is_replaying(&self) -> bool {
        matches!(self, Self::Replaying { .. })
    }

    pub(crate) fn begin_lookup(&mut self, lookup: Lookup) {
        match self.route_mut().expect("a flow that is replaying does not ask") {
            Route::Attached { recheck, .. } => *recheck = Some(Box::new(lookup)),
            route => *route = Route::Discovering(Box::new(lookup)),
        }
    }

    pub(crate) fn end_lookup(&mut self) -> Option<Box<Lookup>> {
        let route = self.route_mut()?;
        match std::mem::take(route) {
            Route::Idle => None,
            Route::Discovering(lookup) => Some(lookup),
            Route::Attached { session, recheck } => {
                *route = Route::Attached { session, recheck: None };
                recheck
            }
        }
    }

    pub(crate) fn attach(&mut self, session: SessionId) {
        let route = self.route_mut().expect("a flow that is replaying gets no grant");
        *route = Route::Attached { session, recheck: None };
    }

    /// A lookup that is under way goes on.
    pub(crate) fn detach(&mut self) {
        if let Some(route) = self.route_mut()
            && let Route::Attached { recheck, .. } = route
        {
            *route = recheck.take().map_or(Route::Idle, Route::Discovering);
        }
    }

    pub(crate) fn return_to_link(&mut self) {
        if let Self::Kernel { route, .. } = self {
            *self = Self::Linked(std::mem::take(route));
        }
    }

    /// The flow must have neither a session nor a lookup.
    pub(crate) fn begin_replay(&mut self, reason: Fallback, now: Instant) {
        *self = Self::Replaying { reason, pacer: Pacer::new(now) };
    }

    /// The same, and its queue must be empty.
    pub(crate) fn use_kernel(&mut self, reason: Fallback) {
        *self = Self::Kernel { reason, route: Route::Idle };
    }
}
