//! Finding a session a connection: the first, a replacement, or one on a better path.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::blockage::{Blockage, FIRST_QUESTION, Finding};
use super::engine::{Engine, User};
use super::flow::Fate;
use super::handshake::{Handshake, STEP_TIMEOUT};
use super::host::{Host, Notice};
use super::paths::Path;
use super::recall::{REST_WHEN_BLOCKED, REST_WHEN_FRUITLESS};
use super::state::{Connection, ConnectionId, Previous, SessionId};
use super::timers::Target;
use super::wire::Listener;
use super::wire::control::{Control, Hello, Signature};
use super::wire::greeting::Cause;
use crate::envelope::Kind;
use crate::link::{ChannelId, LinkKind};
use crate::stats::Counter;

/// How long an attempt has to itself before the next path is tried beside it.
const HEAD_START: Duration = Duration::from_millis(100);
/// The same when the next path is on a worse link.
const HEAD_START_OVER_WORSE_LINK: Duration = Duration::from_millis(400);
/// The same for a first connection: nothing is interrupted yet, so the best link is worth a wait.
const FIRST_HEAD_START_OVER_WORSE_LINK: Duration = Duration::from_millis(1500);
/// This many connections in a row that fail young, with nothing acknowledged, show a path that
/// carries only small packets.
const FRUITLESS_CONNECTIONS: u32 = 3;
const YOUNG: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// After this long an outage is not worth four rounds a second.
const LONG_OUTAGE: Duration = Duration::from_secs(30);
const MAX_TRIALS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Path,
    NoListener,
    Refused(Cause),
}

/// A search for a connection, in rounds that each try every path once.
pub struct Repair {
    untried: VecDeque<Path>,
    /// The path tried last, and when.
    latest: Option<(Path, Instant)>,
    not_before: Instant,
    started_at: Instant,
    failed_rounds: u32,
    /// Paths on which the peer's host says that the engine is not there.
    vacant: Vec<Path>,
    blockage: Blockage,
}

fn head_start_over_worse_link(generation: u32) -> Duration {
    if generation == 0 { FIRST_HEAD_START_OVER_WORSE_LINK } else { HEAD_START_OVER_WORSE_LINK }
}

impl<H: Host> Engine<H> {
    pub(super) fn handle_connection_loss(&mut self, id: SessionId) {
        let had_borne = self.connection(id).is_ok_and(|connection| connection.has_borne_fruit);
        let Some((path, served)) = self.drop_connection(id) else { return };
        let Some(session) = self.sessions.get_mut(id) else { return };
        let was_fruitless = served < YOUNG && !session.previous.in_flight.is_empty() && !had_borne;
        session.fruitless_connections =
            if was_fruitless { session.fruitless_connections + 1 } else { 0 };
        let is_narrow = session.fruitless_connections >= FRUITLESS_CONNECTIONS;
        let attempts = session.attempts.clone();
        let is_returning = attempts.iter().any(|id| {
            self.handshakes.get(id).and_then(|attempt| attempt.call()?.hello.as_ref()).is_some()
        });
        if !is_returning {
            session.paths.note_failure(path, served, self.now);
            self.host.count(Counter::TxErrors, 1);
            self.host.notify(Notice::PathFailed { peer: session.peer.address, path });
        }
        // A trial that is not up may have begun while its path was down, and be backing off.
        for &attempt in &attempts {
            let call = self.handshakes.get(&attempt).and_then(|attempt| attempt.call());
            if call.is_some_and(|call| call.up_since.is_none()) {
                self.abandon_handshake(attempt);
            }
        }
        attempts.into_iter().for_each(|attempt| self.tend_handshake(attempt));
        if is_narrow {
            self.step_aside(id, REST_WHEN_FRUITLESS);
        }
        if self
            .sessions
            .get(id)
            .is_some_and(|session| session.has_flows() || session.could_be_detour())
        {
            self.start_repair(id, Some(path));
        }
    }

    /// Closes the connection, rewinds the flows, and returns its path and age.
    pub(super) fn drop_connection(&mut self, id: SessionId) -> Option<(Path, Duration)> {
        self.close_inbound(id);
        let session = self.sessions.get_mut(id)?;
        let connection = session.connection.take()?;
        let Connection { path, control, data, .. } = connection;
        let served = self.now - connection.adopted_at;
        for flow in &session.flows {
            self.flows.get_mut(*flow).into_iter().for_each(|flow| flow.rewind(Fate::Unknown));
        }
        session.previous = Previous {
            number: connection.id.number,
            link: Some(path.link),
            acknowledgeable: connection.acknowledgeable(),
            in_flight: connection.in_flight,
        };
        self.close_channel(path.link, control);
        self.close_channel(path.link, data);
        Some((path, served))
    }

    pub(super) fn start_repair(&mut self, id: SessionId, failed: Option<Path>) {
        let Some(session) = self.sessions.get_mut(id) else { return };
        if session.connection.is_some() || session.repair.is_some() || session.key.is_mirror {
            return;
        }
        let promoted = session.attempts.first().and_then(|id| self.handshakes.get(id));
        // A path that fails as soon as it is adopted must not be retried in a tight loop.
        let not_before = (session.repaired_at + FIRST_PAUSE).max(self.now);
        session.repaired_at = not_before;
        session.repair = Some(Repair {
            untried: session.paths.rotation(failed),
            latest: promoted.map(|attempt| (attempt.path, self.now)),
            not_before: if failed.is_some() { not_before } else { self.now },
            started_at: self.now,
            failed_rounds: 0,
            vacant: Vec::new(),
            blockage: Blockage::new(self.now),
        });
        self.schedule(Target::Session(id), self.now);
    }

    pub(super) fn advance_repair(&mut self, id: SessionId) {
        self.look_for_blockage(id);
        while let Some(session) = self.sessions.get_mut(id) {
            let Some(repair) = &mut session.repair else { return };
            let next = repair.untried.front().copied();
            let mut due = repair.not_before;
            if let Some((latest, at)) = repair.latest.filter(|_| !session.attempts.is_empty()) {
                let head_start = match next {
                    Some(next) if next.link == latest.link => HEAD_START,
                    None if session.generation == 0 => STEP_TIMEOUT,
                    _ => head_start_over_worse_link(session.generation),
                };
                due = due.max(at + head_start);
            }
            if self.now < due {
                return self.schedule(Target::Session(id), due);
            }
            let Some(path) = repair.untried.pop_front() else {
                self.finish_round(id);
                continue;
            };
            repair.latest = Some((path, self.now));
            if !self.is_attempting(id, path) {
                self.place_call(id, path, self.now);
            }
        }
    }

    /// Has the waiting UDP flows ask, when it is time, whether the peer can be reached without a link.
    fn look_for_blockage(&mut self, id: SessionId) {
        let repair = self.sessions.get_mut(id).and_then(|session| session.repair.as_mut());
        let Some(blockage) = repair.map(|repair| &mut repair.blockage) else { return };
        match blockage.question_at() {
            Some(at) if self.now < at => return self.schedule(Target::Session(id), at),
            Some(_) => blockage.note_question(),
            None => return,
        }
        for flow_id in self.flows_of(id) {
            let flow = self.flows.get_mut(flow_id).filter(|flow| flow.ends.kind == Kind::Udp);
            if let Some(flow) = flow.filter(|flow| !flow.queue.is_empty()) {
                flow.ask_at = self.now;
                self.seek_route(flow_id);
            }
        }
    }

    /// The peer has answered over plain UDP a question that began at `asked_at`.
    pub(super) fn handle_sign_of_life(&mut self, id: SessionId, asked_at: Instant) {
        let has_contact = self.attempts_of(id).any(|attempt| attempt.has_contact());
        let Some(session) = self.sessions.get_mut(id).filter(|_| !has_contact) else { return };
        let Some(repair) = &mut session.repair else { return };
        let paths: Vec<Path> = session.paths.offered().collect();
        let has_verbs = paths.iter().any(|path| path.link == LinkKind::Verbs);
        let Some(finding) = repair.blockage.note_answer(asked_at, has_verbs, self.now) else {
            return;
        };
        if finding == Finding::Blocked {
            return self.step_aside(id, REST_WHEN_BLOCKED);
        }
        let worse_links_turn = repair.started_at + head_start_over_worse_link(session.generation);
        for &path in &paths {
            // TCP would wait a second before it sent a lost SYN again.
            let is_worth_repeating = finding == Finding::Suspect && path.link == LinkKind::Tcp;
            if is_worth_repeating || !self.is_attempting(id, path) {
                let is_best = path.link == paths[0].link;
                self.place_call(id, path, if is_best { self.now } else { worse_links_turn });
            }
        }
    }

    pub(super) fn attempts_of(&self, id: SessionId) -> impl Iterator<Item = &Handshake> {
        let attempts = self.sessions.get(id).into_iter().flat_map(|session| &session.attempts);
        attempts.filter_map(|id| self.handshakes.get(id))
    }

    fn is_attempting(&self, id: SessionId, path: Path) -> bool {
        self.attempts_of(id).any(|attempt| attempt.path == path)
    }

    fn finish_round(&mut self, id: SessionId) {
        let Some(session) = self.sessions.get_mut(id) else { return };
        let Some(repair) = &mut session.repair else { return };
        let pause = (FIRST_PAUSE * (1 << repair.failed_rounds.min(8))).min(LONGEST_PAUSE);
        let is_long = self.now - repair.started_at >= LONG_OUTAGE;
        repair.not_before = self.now + if is_long { STEP_TIMEOUT } else { pause };
        repair.failed_rounds += 1;
        repair.untried = session.paths.rotation(None);
        repair.latest = None;
        let has_never_connected = session.generation == 0;
        let was_slow = self.now - repair.started_at >= STEP_TIMEOUT;
        let is_spared = session.could_be_detour() && !was_slow;
        for flow_id in self.flows_of(id) {
            let Some(flow) = self.flows.get(flow_id) else { continue };
            if has_never_connected && !flow.was_carried {
                if was_slow {
                    self.note_unlinked(flow.ends.destination.ip(), Duration::ZERO);
                }
                self.fall_back(flow_id, Counter::FallbackNoLink);
            }
        }
        if !is_spared && self.sessions.get(id).is_some_and(|session| !session.has_flows()) {
            return self.end_session(id, Fate::Unknown);
        }
        self.question_routes(id);
    }

    /// Has the session's waiting flows ask whether another engine serves them now.
    fn question_routes(&mut self, id: SessionId) {
        for flow in self.flows_of(id) {
            if self.flows.get(flow).is_some_and(|flow| !flow.queue.is_empty()) {
                self.seek_route(flow);
            }
        }
    }

    fn repair_of(&self, id: SessionId) -> Option<&Repair> {
        self.sessions.get(id)?.repair.as_ref()
    }

    pub(super) fn has_lost_listener(&self, id: SessionId) -> bool {
        self.repair_of(id).is_some_and(|repair| !repair.vacant.is_empty())
    }

    pub(super) fn is_in_doubt(&self, id: SessionId) -> bool {
        self.has_lost_listener(id)
            || self.repair_of(id).is_some_and(|repair| {
                repair.failed_rounds > 0 || self.now - repair.started_at >= FIRST_QUESTION
            })
    }

    pub(super) fn handle_failed_attempt(&mut self, id: SessionId, path: Path, failure: Failure) {
        if let Failure::Refused(cause) = failure {
            self.report_refusal_by(path.remote, cause);
        }
        let Some(session) = self.sessions.get_mut(id) else { return };
        let Some(repair) = &mut session.repair else {
            return session.paths.note_failed_trial(path, self.now);
        };
        match failure {
            Failure::Refused(Cause::Version { .. } | Cause::Key | Cause::SessionLimit) => {
                for flow in self.flows_of(id) {
                    self.fall_back(flow, Counter::FallbackRefused);
                }
                return self.end_session(id, Fate::Unknown);
            }
            // The peer's own call is about to arrive.
            Failure::Refused(Cause::Crossed) => repair.not_before = self.now + HEAD_START,
            Failure::NoListener | Failure::Refused(Cause::Restarted) => {
                if session.paths.offered().any(|offered| offered == path)
                    && !repair.vacant.contains(&path)
                {
                    repair.vacant.push(path);
                    if session.paths.offered().all(|offered| repair.vacant.contains(&offered)) {
                        for &flow in &session.flows {
                            self.flows.get_mut(flow).into_iter().for_each(|it| it.rejections += 1);
                        }
                        return self.end_session(id, Fate::Unknown);
                    }
                    self.question_routes(id);
                }
            }
            Failure::Path | Failure::Refused(_) => {}
        }
        self.schedule(Target::Session(id), self.now);
    }

    pub(super) fn learn_listeners(&mut self, id: SessionId, listeners: Vec<Listener>) {
        if let Some(session) = self.sessions.get_mut(id) {
            session.paths.set_listeners(listeners);
            self.review_paths(id);
        }
    }

    /// Brings the path map up to date. New paths are tried at once if the session is down.
    pub(super) fn review_paths(&mut self, id: SessionId) {
        let Some(session) = self.sessions.get_mut(id) else { return };
        let before: Vec<Path> = session.paths.offered().collect();
        session.paths.rebuild(&self.config, &self.locality, session.address, session.peer.address);
        if let Some(repair) = &mut session.repair {
            repair.vacant.retain(|path| session.paths.offered().any(|offered| offered == *path));
            for path in session.paths.offered().filter(|path| !before.contains(path)) {
                if !repair.untried.contains(&path) {
                    repair.untried.push_back(path);
                }
                repair.not_before = self.now;
            }
        }
        self.schedule(Target::Session(id), self.now);
    }

    /// Opens connections on better paths, which take over if they stay up.
    pub(super) fn try_better_paths(&mut self, id: SessionId) {
        let Some(session) = self.sessions.get(id).filter(|session| session.leads) else { return };
        let Some(connection) = &session.connection else { return };
        let better = session.paths.worth_returning_to(connection.path, self.now);
        let room = MAX_TRIALS.saturating_sub(session.attempts.len());
        let paths: Vec<Path> =
            better.filter(|path| !self.is_attempting(id, *path)).take(room).collect();
        paths.into_iter().for_each(|path| self.place_call(id, path, self.now));
    }

    /// Makes a proved connection the session's own, and tells the peer all that it must know.
    pub(super) fn adopt(
        &mut self,
        id: SessionId,
        connection_id: ConnectionId,
        path: Path,
        channels: [ChannelId; 2],
        hello: &Hello,
        welcome: Option<Signature>,
    ) {
        self.drop_connection(id);
        self.abandon_attempts(id);
        self.assign_channels(path.link, channels, User::Session(id));
        let Some(session) = self.sessions.get_mut(id) else { return };
        if session.generation == 0 {
            self.host.count(Counter::SessionsOpened, 1);
        } else if hello.is_return {
            self.host.count(Counter::Failbacks, 1);
        } else {
            session.totals.failovers += 1;
            self.host.count(Counter::Failovers, 1);
        }
        self.host.notify(Notice::Connected { peer: session.peer.address, path });
        session.connection = Some(Connection::new(connection_id, path, channels, self.now));
        if session.is_detour() {
            self.detours.insert(id);
        }
        session.repair = None;
        session.generation = hello.generation.max(1);
        session.leads = hello.leads == connection_id.is_ours;
        if let Some(signature) = welcome {
            session.say(Control::Welcome { signature });
        }
        session.say(Control::Listeners {
            listeners: self.locality.listeners_for(session.peer.address),
        });
        let resume = Control::Resume {
            connection: session.previous.number,
            packets: session.previous.acknowledgeable,
            segment_bytes: self.config.segment_bytes as u32,
        };
        self.replay_stalls(id);
        self.say(id, resume);
        self.schedule(Target::Session(id), self.now);
    }

    pub(super) fn abandon_attempts(&mut self, id: SessionId) {
        let attempts = self.sessions.get(id).map(|session| session.attempts.clone());
        for attempt in attempts.unwrap_or_default() {
            self.abandon_handshake(attempt);
        }
    }
}
