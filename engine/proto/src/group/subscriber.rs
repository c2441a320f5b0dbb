//! A sender's cursor for a member that it does not write to itself.

use std::time::{Duration, Instant};

use super::host::{Context, GroupHost, MemberId, Peer, Way};
use super::wire::{Message, Report, Status};
use super::{LEASE, SUCCESSION};

/// How soon a member that lacks something is asked. This bounds the delay of a lost last datagram.
const FIRST_STATUS: Duration = Duration::from_millis(5);
const LONGEST_STATUS: Duration = Duration::from_millis(100);
pub(super) const IDLE_STATUS: Duration = Duration::from_millis(500);

pub(super) struct Subscriber {
    member: MemberId,
    peer: Peer,
    report: Report,
    /// When `report.next` last grew, or the member last lacked nothing.
    progressed_at: Instant,
    heard_at: Instant,
    unanswered_since: Option<Instant>,
    status_at: Instant,
    /// The feed's end at the last status. The fabric's packets may be slower than the session's.
    settled_end: u64,
    /// It holds nobody up, and gets only what it asks for, until it makes progress.
    is_left_behind: bool,
    repairs: u64,
}

impl Subscriber {
    pub fn new(member: MemberId, peer: Peer, next: u64, now: Instant) -> Self {
        Self {
            member,
            peer,
            report: Report { next, has_fabric: false, hears_fabric: false },
            progressed_at: now,
            heard_at: now,
            unanswered_since: None,
            status_at: now,
            settled_end: next,
            is_left_behind: false,
            repairs: 0,
        }
    }

    pub fn member(&self) -> MemberId {
        self.member
    }

    pub fn peer(&self) -> Peer {
        self.peer
    }

    pub fn report(&self) -> Report {
        self.report
    }

    pub fn repairs(&self) -> u64 {
        self.repairs
    }

    pub fn progressed_at(&self) -> Instant {
        self.progressed_at
    }

    pub fn is_left_behind(&self) -> bool {
        self.is_left_behind
    }

    pub fn is_dead(&self, now: Instant) -> bool {
        now - self.heard_at >= LEASE
    }

    pub fn may_be_succeeded(&self, now: Instant) -> bool {
        self.unanswered_since.is_some_and(|since| now - since >= SUCCESSION)
    }

    /// Another holder of the same socket goes on from where this one was.
    pub fn move_to(&mut self, peer: Peer, now: Instant) {
        *self =
            Self { repairs: self.repairs, ..Self::new(self.member, peer, self.report.next, now) };
    }

    pub fn leave_behind(&mut self) {
        self.is_left_behind = true;
    }

    pub fn note_repairs(&mut self, datagrams: u64) {
        self.repairs += datagrams;
    }

    /// The datagram `sequence` is about to be queued.
    pub fn note_send<H: GroupHost>(&mut self, sequence: u64, cx: &mut Context<H>) {
        if self.report.next == sequence {
            self.progressed_at = cx.now;
            self.status_at = self.status_at.min(cx.now + FIRST_STATUS);
            cx.wake_at(self.status_at);
        }
    }

    pub fn on_report(&mut self, report: Report, end: u64, now: Instant) {
        if report.next > end {
            return;
        }
        (self.heard_at, self.unanswered_since) = (now, None);
        if report.next > self.report.next {
            (self.progressed_at, self.is_left_behind) = (now, false);
        }
        self.report = Report { next: report.next.max(self.report.next), ..report };
    }

    /// `feed_status` describes the whole feed.
    pub fn send_status_if_due<H: GroupHost>(
        &mut self,
        (feed, token): (u64, u64),
        feed_status: Status,
        cx: &mut Context<H>,
    ) {
        let pause = match self.report.next == feed_status.end && self.unanswered_since.is_none() {
            true => IDLE_STATUS,
            false => ((cx.now - self.progressed_at) / 4).clamp(FIRST_STATUS, LONGEST_STATUS),
        };
        if cx.is_due(&mut self.status_at, pause) {
            let settled_end = std::mem::replace(&mut self.settled_end, feed_status.end);
            let status = Status {
                next: self.report.next,
                end: if self.report.hears_fabric { settled_end } else { feed_status.end },
                ..feed_status
            };
            self.unanswered_since.get_or_insert(cx.now);
            cx.send(self.peer, Way::Session, Message::Status { feed, token, status });
        }
    }
}
