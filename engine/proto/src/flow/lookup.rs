//! When a flow asks who serves its destination, and when it gives up.

use std::time::{Duration, Instant};

use crate::context::Verdict;
use crate::wire::discovery::Offer;

pub(crate) const FIRST_PAUSE: Duration = Duration::from_millis(10);
const MAX_PAUSE: Duration = Duration::from_millis(320);
/// The longest that a flow which is using the kernel goes without asking again.
pub(crate) const MAX_REST: Duration = Duration::from_secs(1);
/// Discovery timeouts allowed where an endpoint is known to be, or to have been.
const PATIENCE: u32 = 8;
/// Repeated answers, with a proof or recall sent after each, that show the private port to be deaf.
const ANSWERS_WHEN_DEAF: u32 = 2;
/// How long the last of those proofs or recalls is given, beyond what the answers have taken.
const LAST_CHANCE: Duration = Duration::from_millis(100);
/// A timer that is later than this shows that this process was not running.
const LATE: Duration = Duration::from_millis(20);

/// The best way by which a reply has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Heard {
    Never,
    /// The host is there, but the kernel's route to it may be dead.
    OnlyByDetour,
    Directly,
}

/// One run of discovery.
pub(crate) struct Lookup {
    nonce: u64,
    /// `Some` once an answer has come, and the source is being proved or the flow recalled.
    offer: Option<Offer>,
    /// `Some` if this is a recall, with its cause.
    recall: Option<Verdict>,
    /// Whether `offer` is remembered from another flow's answer.
    is_early: bool,
    /// The last datagram queued before it began. A denial says nothing of later ones.
    covers: u64,

    timeout: Duration,
    began_at: Instant,
    gives_up_at: Instant,
    sends_at: Instant,
    pause: Duration,
    sends: u32,

    heard: Heard,
    /// Whether the host has said by ICMP that nobody holds the discovery port.
    was_refused: bool,
    /// Answers that the holder has repeated while it left the proof or recall unanswered.
    repeated_answers: u32,
}

impl Lookup {
    pub(crate) fn new(
        nonce: u64,
        covers: u64,
        timeout: Duration,
        is_patient: bool,
        now: Instant,
    ) -> Self {
        Self {
            nonce,
            offer: None,
            recall: None,
            is_early: false,
            covers,
            timeout,
            began_at: now,
            gives_up_at: now + timeout * if is_patient { PATIENCE } else { 1 },
            sends_at: now,
            pause: FIRST_PAUSE,
            sends: 0,
            heard: Heard::Never,
            was_refused: false,
            repeated_answers: 0,
        }
    }

    /// Makes it take the flow back from the endpoint of `offer`.
    pub(crate) fn into_recall(self, offer: Offer, cause: Verdict) -> Self {
        Self { offer: Some(offer), recall: Some(cause), ..self }
    }

    /// Makes it begin with the proof.
    pub(crate) fn into_early(self, offer: Offer) -> Self {
        Self { offer: Some(offer), is_early: true, ..self }
    }

    pub(crate) fn is_early(&self) -> bool {
        self.is_early
    }

    pub(crate) fn nonce(&self) -> u64 {
        self.nonce
    }

    pub(crate) fn offer(&self) -> Option<&Offer> {
        self.offer.as_ref()
    }

    pub(crate) fn into_offer(self) -> Option<Offer> {
        self.offer
    }

    pub(crate) fn recall(&self) -> Option<Verdict> {
        self.recall
    }

    pub(crate) fn covers(&self) -> u64 {
        self.covers
    }

    pub(crate) fn began_at(&self) -> Instant {
        self.began_at
    }

    pub(crate) fn sends(&self) -> u32 {
        self.sends
    }

    pub(crate) fn heard(&self) -> Heard {
        self.heard
    }

    pub(crate) fn was_refused(&self) -> bool {
        self.was_refused
    }

    /// Whether the holder answers queries, and not what goes to its private port.
    pub(crate) fn is_holder_deaf(&self) -> bool {
        self.repeated_answers >= ANSWERS_WHEN_DEAF
    }

    pub(crate) fn deadline(&self) -> Instant {
        self.sends_at.min(self.gives_up_at)
    }

    /// Time in which this process could neither ask nor listen is not held against the peer.
    pub(crate) fn times_out(&mut self, now: Instant) -> bool {
        let lateness = now.saturating_duration_since(self.deadline());
        if lateness > LATE {
            self.gives_up_at += lateness;
        }
        now >= self.gives_up_at
    }

    pub(crate) fn is_send_due(&self, now: Instant) -> bool {
        now >= self.sends_at
    }

    /// The holder that answered may have died since, so repeats to it alternate with queries.
    pub(crate) fn is_holders_turn(&self) -> bool {
        self.sends < 2 || self.sends % 2 == 1
    }

    /// The pauses grow slowly if `is_eager`, so that a peer that is restarting is found soon.
    pub(crate) fn note_sent(&mut self, is_eager: bool, now: Instant) {
        self.sends += 1;
        self.sends_at = now + self.pause;
        let growth = if is_eager { self.pause / 4 } else { self.pause };
        self.pause = (self.pause + growth).min(MAX_PAUSE);
    }

    pub(crate) fn note_reply(&mut self, heard: Heard) {
        self.heard = self.heard.max(heard);
    }

    /// The holder has the query, so it is busy and not absent.
    pub(crate) fn note_relayed(&mut self) {
        if !self.was_refused {
            self.gives_up_at = self.gives_up_at.max(self.began_at + self.timeout * PATIENCE);
        }
    }

    /// With `has_grace` it waits one more timeout for another process to take the port.
    pub(crate) fn note_refusal(&mut self, has_grace: bool, now: Instant) {
        let grace = if has_grace { self.timeout } else { Duration::ZERO };
        self.gives_up_at = self.gives_up_at.min(now + grace);
        self.was_refused = true;
    }

    /// Goes on to prove the source to the endpoint that has answered.
    pub(crate) fn note_answer(&mut self, offer: Offer, now: Instant) {
        if self.offer.replace(offer).is_none() || std::mem::take(&mut self.was_refused) {
            self.gives_up_at = now + self.timeout * PATIENCE;
        }
        (self.sends_at, self.pause, self.is_early) = (now, FIRST_PAUSE, false);
        (self.sends, self.repeated_answers, self.recall) = (0, 0, None);
    }

    /// Says whether the answer counts. Late ones to earlier queries prove nothing.
    pub(crate) fn note_repeated_answer(&mut self, now: Instant) -> bool {
        // Every second repeat is a query.
        if self.sends <= 2 * (self.repeated_answers + 1) {
            return false;
        }
        self.repeated_answers += 1;
        if self.repeated_answers == ANSWERS_WHEN_DEAF {
            self.gives_up_at = self.gives_up_at.min(now + LAST_CHANCE + (now - self.began_at));
        }
        true
    }
}

/// Spaces out a flow's lookups.
pub(crate) struct Backoff {
    /// Routes lost or refused since the last acknowledgement.
    setbacks: u32,
    /// Sessions in a row that ended because nobody seemed to listen.
    rejections: u32,
    /// Whether it has ever left links that connected and carried nothing.
    was_fruitless: bool,
    /// The earliest start of the next lookup.
    ask_at: Instant,
}

impl Backoff {
    pub(super) fn new(now: Instant) -> Self {
        Self { setbacks: 0, rejections: 0, was_fruitless: false, ask_at: now }
    }

    pub(crate) fn setbacks(&self) -> u32 {
        self.setbacks
    }

    pub(crate) fn rejections(&self) -> u32 {
        self.rejections
    }

    pub(crate) fn ask_at(&self) -> Instant {
        self.ask_at
    }

    pub(crate) fn set_ask_at(&mut self, at: Instant) {
        self.ask_at = at;
    }

    /// Returns when to ask next.
    pub(crate) fn note_setback(&mut self, now: Instant) -> Instant {
        self.ask_at = now + (FIRST_PAUSE * (1 << self.setbacks.min(8))).min(MAX_REST);
        self.setbacks = self.setbacks.saturating_add(1);
        self.ask_at
    }

    /// For a flow that has no kernel to use meanwhile. Returns when to ask next.
    pub(crate) fn hurry(&mut self, now: Instant) -> Instant {
        self.ask_at = self.ask_at.min(now + MAX_PAUSE);
        self.ask_at
    }

    pub(crate) fn note_rejection(&mut self) {
        self.rejections += 1;
    }

    /// Says whether that has happened before.
    pub(crate) fn note_fruitless(&mut self) -> bool {
        std::mem::replace(&mut self.was_fruitless, true)
    }

    pub(crate) fn note_connection(&mut self) {
        self.rejections = 0;
    }

    pub(super) fn note_progress(&mut self) {
        self.setbacks = 0;
    }
}
