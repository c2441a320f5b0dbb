//! The search for a session's first or next connection, in rounds that each try every path once.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use tracing::debug;

use super::blockage::{Blockage, FIRST_QUESTION, Finding};
use super::call::STEP_TIMEOUT;
use super::dialer::{Dialer, Failure};
use super::outbox::Outbox;
use super::paths::{Path, PathMap};
use crate::context::{Closure, Context, Event, SessionEvent, Verdict};
use crate::host::Host;
use crate::link::LinkKind;
use crate::wire::greeting::Cause;

/// How long a call has to itself before the next path is tried beside it.
const STAGGER: Duration = Duration::from_millis(100);
/// The same when the next path is on a worse link.
const STAGGER_TO_WORSE_LINK: Duration = Duration::from_millis(400);
/// The same for a first connection: nothing is interrupted yet, so the best link is worth a wait.
const FIRST_STAGGER_TO_WORSE_LINK: Duration = Duration::from_millis(1500);
/// The pause between rounds doubles from the one to the other.
const MIN_PAUSE: Duration = Duration::from_millis(10);
const MAX_PAUSE: Duration = Duration::from_millis(250);
/// After this long an outage is not worth four rounds a second.
const LONG_OUTAGE: Duration = Duration::from_secs(30);

pub(super) struct Reconnect {
    untried: VecDeque<Path>,
    /// The path tried last, and when.
    latest: Option<(Path, Instant)>,
    not_before: Instant,
    started_at: Instant,
    failed_rounds: u32,
    /// Paths on which the peer's host says that nobody listens.
    vacant: Vec<Path>,
    blockage: Blockage,
}

impl Reconnect {
    pub(super) fn new(dialer: &mut Dialer, failed: Option<Path>, now: Instant) -> Self {
        let spaced = dialer.space_reconnect(now);
        Self {
            untried: dialer.paths().rotation(failed),
            latest: dialer.oldest_call().map(|path| (path, now)),
            not_before: if failed.is_some() { spaced } else { now },
            started_at: now,
            failed_rounds: 0,
            vacant: Vec::new(),
            blockage: Blockage::new(now),
        }
    }

    pub(super) fn has_lost_listener(&self) -> bool {
        !self.vacant.is_empty()
    }

    pub(super) fn is_in_doubt(&self, now: Instant) -> bool {
        self.has_lost_listener()
            || self.failed_rounds > 0
            || now - self.started_at >= FIRST_QUESTION
    }

    /// Makes the calls that are due, and returns when to come back.
    pub(super) fn advance<H: Host>(
        &mut self,
        dialer: &mut Dialer,
        outbox: &mut Outbox,
        cx: &mut Context<H>,
    ) -> Instant {
        if self.blockage.question_at().is_some_and(|at| cx.now >= at) {
            self.blockage.note_question();
            cx.raise(Event::Session(dialer.session(), SessionEvent::Slow));
        }
        loop {
            let due = self.next_call_at(dialer);
            if cx.now < due {
                return self.blockage.question_at().map_or(due, |at| at.min(due));
            }
            let Some(path) = self.untried.pop_front() else {
                self.finish_round(dialer, cx);
                continue;
            };
            self.latest = Some((path, cx.now));
            if !dialer.is_calling(path) {
                dialer.call(path, cx.now, outbox, cx);
            }
        }
    }

    fn next_call_at(&self, dialer: &Dialer) -> Instant {
        let Some((latest, at)) = self.latest.filter(|_| dialer.calls() > 0) else {
            return self.not_before;
        };
        let stagger = match self.untried.front() {
            Some(next) if next.link == latest.link => STAGGER,
            None if dialer.epoch() == 0 => STEP_TIMEOUT,
            _ => stagger_to_worse_link(dialer),
        };
        self.not_before.max(at + stagger)
    }

    fn finish_round<H: Host>(&mut self, dialer: &Dialer, cx: &mut Context<H>) {
        let outage = cx.now - self.started_at;
        let pause = (MIN_PAUSE * (1 << self.failed_rounds.min(8))).min(MAX_PAUSE);
        self.not_before = cx.now + if outage >= LONG_OUTAGE { STEP_TIMEOUT } else { pause };
        self.failed_rounds += 1;
        (self.untried, self.latest) = (dialer.paths().rotation(None), None);
        debug!(rounds = self.failed_rounds, ?outage, "no path works");
        let (is_first_connection, was_slow) = (dialer.epoch() == 0, outage >= STEP_TIMEOUT);
        let event = SessionEvent::RoundFailed { is_first_connection, was_slow };
        cx.raise(Event::Session(dialer.session(), event));
    }

    pub(super) fn on_call_failed<H: Host>(
        &mut self,
        path: Path,
        failure: Failure,
        dialer: &Dialer,
        cx: &mut Context<H>,
    ) {
        let (session, offered) = (dialer.session(), || dialer.paths().offered());
        match failure {
            Failure::Refused(Cause::Version { .. } | Cause::Key | Cause::SessionLimit) => {
                cx.raise(Event::Closed(session, Closure::Refused));
            }
            // The peer's own call is about to arrive.
            Failure::Refused(Cause::Crossed) => self.not_before = cx.now + STAGGER,
            Failure::NoListener | Failure::Refused(Cause::Restarted)
                if offered().any(|offered| offered == path) && !self.vacant.contains(&path) =>
            {
                self.vacant.push(path);
                cx.raise(match offered().all(|offered| self.vacant.contains(&offered)) {
                    true => Event::Closed(session, Closure::NoListener),
                    false => Event::Session(session, SessionEvent::ListenerLost),
                });
            }
            _ => {}
        }
    }

    /// `before` is what the peer offered until now.
    pub(super) fn on_paths_changed(&mut self, before: &[Path], paths: &PathMap, now: Instant) {
        self.vacant.retain(|path| paths.offered().any(|offered| offered == *path));
        for path in paths.offered().filter(|path| !before.contains(path)) {
            if !self.untried.contains(&path) {
                self.untried.push_back(path);
            }
            self.blockage.note_new_path();
            self.not_before = now;
        }
    }

    /// The peer has answered over plain UDP a question that began at `asked_at`.
    pub(super) fn on_sign_of_life<H: Host>(
        &mut self,
        asked_at: Instant,
        dialer: &mut Dialer,
        outbox: &mut Outbox,
        cx: &mut Context<H>,
    ) {
        if dialer.has_contact() {
            return;
        }
        let paths: Vec<Path> = dialer.paths().offered().collect();
        let has_verbs = paths.iter().any(|path| path.link == LinkKind::Verbs);
        let Some(finding) = self.blockage.note_answer(asked_at, has_verbs, cx.now) else { return };
        debug!(?finding, "the peer answers, and no channel opens");
        if finding == Finding::Blocked {
            let event = SessionEvent::Unusable(Verdict::Blocked);
            return cx.raise(Event::Session(dialer.session(), event));
        }
        let worse_links_turn = self.started_at + stagger_to_worse_link(dialer);
        for &path in &paths {
            // TCP would wait a second before it sent a lost SYN again.
            let is_worth_repeating = finding == Finding::Suspect && path.link == LinkKind::Tcp;
            if is_worth_repeating || !dialer.is_calling(path) {
                let is_best = path.link == paths[0].link;
                dialer.call(path, if is_best { cx.now } else { worse_links_turn }, outbox, cx);
            }
        }
    }
}

fn stagger_to_worse_link(dialer: &Dialer) -> Duration {
    if dialer.epoch() == 0 { FIRST_STAGGER_TO_WORSE_LINK } else { STAGGER_TO_WORSE_LINK }
}
