//! Telling a blocked link from a dead route or a busy peer.
//!
//! All three leave a session without a connection. But only with a blocked link does the peer go on
//! answering discovery, over plain UDP, while no channel opens. Then UDP flows step aside.

use std::time::{Duration, Instant};

/// How long a reconnect runs before its flows begin to ask.
pub(super) const FIRST_QUESTION: Duration = Duration::from_millis(30);
/// The time that calls are given between two answers. Setting up a queue pair takes longer.
const INTERVAL: Duration = Duration::from_millis(60);
const VERBS_INTERVAL: Duration = Duration::from_millis(110);
/// Opening a channel takes two round trips, and the peer may be as slow with them as with an answer.
const ROUND_TRIPS: u32 = 4;
/// The three answers take three round trips themselves, so a slow peer needs little more allowance.
const MAX_SLOWNESS: Duration = Duration::from_millis(30);
const ANSWERS_FOR_VERDICT: u32 = 3;

/// What the answers so far call for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Finding {
    /// Try the paths that have not been tried.
    Reachable,
    /// Try them all again, in case a packet was lost.
    Suspect,
    Blocked,
}

/// The evidence that one reconnect has gathered.
pub(super) struct Blockage {
    answers: u32,
    /// An answer counts only if its question began after this.
    counts_from: Instant,
    has_asked: bool,
}

impl Blockage {
    pub(super) fn new(now: Instant) -> Self {
        Self { answers: 0, counts_from: now + FIRST_QUESTION, has_asked: false }
    }

    /// When the session's flows should next ask.
    pub(super) fn question_at(&self) -> Option<Instant> {
        (!self.has_asked).then_some(self.counts_from)
    }

    pub(super) fn note_question(&mut self) {
        self.has_asked = true;
    }

    /// Calls that failed before a path came up say nothing of that path.
    pub(super) fn note_new_path(&mut self) {
        self.answers = self.answers.min(1);
    }

    /// The peer has answered, while no channel is open, a question that began at `asked_at`.
    pub(super) fn note_answer(
        &mut self,
        asked_at: Instant,
        has_verbs: bool,
        now: Instant,
    ) -> Option<Finding> {
        if asked_at < self.counts_from {
            // That question was still open when the next was due, and so took its place.
            self.has_asked = false;
            return None;
        }
        let interval = if has_verbs { VERBS_INTERVAL } else { INTERVAL };
        let slowness = (now - asked_at).min(MAX_SLOWNESS);
        (self.counts_from, self.has_asked) = (now + interval + slowness * ROUND_TRIPS, false);
        self.answers += 1;
        Some(match self.answers {
            1 => Finding::Reachable,
            2..ANSWERS_FOR_VERDICT => Finding::Suspect,
            _ => {
                // Flows that send later need the links to fail once more.
                self.answers = 1;
                Finding::Blocked
            }
        })
    }
}
