//! The sending end of a flow.

mod admission;
mod lookup;
mod queue;
mod replay;
mod state;
mod table;

use std::io::IoSlice;
use std::time::{Duration, Instant};

use tracing::span::EnteredSpan;

pub(crate) use self::admission::{Admission, admit};
pub(crate) use self::lookup::{Backoff, FIRST_PAUSE, Heard, Lookup, MAX_REST};
use self::queue::Queue;
pub(crate) use self::queue::{Entry, OVERHEAD_BYTES};
pub(crate) use self::replay::replay;
use self::state::State;
pub(crate) use self::table::Flows;
pub use self::table::{FlushMark, QueuedMessage};
use crate::context::{AccountId, Context, FlowId, SessionId, Target, Timer};
use crate::datagram::Envelope;
use crate::host::Host;
use crate::link::LinkKind;
use crate::metric::Metric;
use crate::reason::Loss;
use crate::wire::FlowAddrs;

/// The most datagrams in flight on a flow that has been bounced, since each bounce wastes them all.
pub(crate) const THROTTLED_DATAGRAMS: u64 = 256;
/// Stands for the socket that answers pings.
pub(crate) const PING_COOKIE: u64 = 0;
/// How often a flow with nothing else to do is looked at.
const IDLE_TICK: Duration = Duration::from_secs(4);
/// How long an unused flow is kept if it has no route, and a closed socket's datagrams are tried.
const LIFETIME: Duration = Duration::from_secs(60);

pub(crate) struct Flow<S> {
    id: FlowId,
    /// Random. The destination's inbox knows the flow by it.
    name: u64,
    addrs: FlowAddrs,
    /// Of the sending socket.
    cookie: u64,
    account: AccountId,
    /// `None` once the socket is closed, and for answers to pings.
    origin: Option<S>,

    state: State,
    backoff: Backoff,
    grant: Grant,
    /// Whether a connection has been ready for this flow since it last fell back.
    was_carried: bool,

    queue: Queue,
    cursor: Cursor,
    last_opening: Option<Opening>,
    /// Datagrams up to here may be in the granted socket. They may go there again, and nowhere else.
    maybe_delivered: u64,
    /// The last datagram that a link is known to have delivered.
    acknowledged: u64,
    is_throttled: bool,
    /// Whether it waits for its turn on its session.
    is_scheduled: bool,

    /// When the queue last shrank, or stopped being empty.
    progressed_at: Instant,
    timer: Timer,
}

/// What discovery last won for a flow.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Grant {
    pub endpoint: u64,
    /// That endpoint's private port.
    pub port: u16,
    /// Names the destination socket.
    pub inbox: u64,
    /// Opens the flow on a session with that endpoint.
    pub flow_token: u64,
    /// Shows any other holder of that socket that the source has been proved.
    pub resume_token: u64,
    /// The flow was opened early, and its tokens are yet to come. Meanwhile `flow_token` is the tag of
    /// the peer's ticket, which is good only for a recall.
    pub is_pending: bool,
}

/// Where a flow was last opened.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Opening {
    pub endpoint: u64,
    pub connection: u64,
    pub link: LinkKind,
}

/// How far a flow has got on the current connection.
#[derive(Clone, Copy, Debug, Default)]
struct Cursor {
    is_open: bool,
    /// Bounced for lack of room, and waiting for the port to recover.
    is_paused: bool,
    /// The last datagram sent whole.
    sent: u64,
    /// Bytes sent of the next.
    offset: usize,
}

/// What became of datagrams that were sent and not acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    NotDelivered,
    Unknown,
}

/// A datagram that a flow has yet to send.
pub(crate) struct Unsent {
    pub sequence: u64,
    pub entry: Entry,
    /// Bytes of it that have been sent.
    pub offset: usize,
}

impl<S> Flow<S> {
    pub(crate) fn id(&self) -> FlowId {
        self.id
    }

    pub(crate) fn name(&self) -> u64 {
        self.name
    }

    pub(crate) fn addrs(&self) -> FlowAddrs {
        self.addrs
    }

    pub(crate) fn origin(&self) -> Option<&S> {
        self.origin.as_ref()
    }

    pub(crate) fn grant(&self) -> Grant {
        self.grant
    }

    pub(crate) fn last_opening(&self) -> Option<Opening> {
        self.last_opening
    }

    pub(crate) fn was_carried(&self) -> bool {
        self.was_carried
    }

    pub(crate) fn queue(&self) -> &Queue {
        &self.queue
    }

    pub(crate) fn state(&self) -> &State {
        &self.state
    }

    pub(crate) fn state_mut(&mut self) -> &mut State {
        &mut self.state
    }

    pub(crate) fn backoff(&self) -> &Backoff {
        &self.backoff
    }

    pub(crate) fn backoff_mut(&mut self) -> &mut Backoff {
        &mut self.backoff
    }

    #[inline]
    pub(crate) fn session(&self) -> Option<SessionId> {
        self.state.session()
    }

    pub(crate) fn span(&self) -> EnteredSpan {
        let FlowAddrs { source, destination, .. } = self.addrs;
        tracing::debug_span!("flow", from = %source, to = %destination).entered()
    }

    // The queue.

    #[inline(always)]
    pub(crate) fn push<H: Host>(
        &mut self,
        envelope: &Envelope,
        payload: &[IoSlice<'_>],
        cx: &mut Context<H>,
    ) -> Unsent {
        if self.queue.is_empty() {
            self.progressed_at = cx.now;
        }
        let entry = self.queue.push(envelope.tos, envelope.ttl, payload, cx.now);
        let bytes = entry.length as usize;
        cx.send_memory.charge(self.account, bytes, bytes + OVERHEAD_BYTES, cx.now);
        Unsent { sequence: self.queue.last(), entry, offset: 0 }
    }

    /// Drops a datagram in place of queueing it. The receiver will see a gap.
    pub(crate) fn skip<H: Host>(&mut self, reason: Loss, cx: &mut Context<H>) {
        self.queue.skip();
        cx.report_loss(self.addrs, 1, reason);
    }

    /// Frees the datagrams up to `sequence`. Returns their number and their payload bytes.
    #[inline(always)]
    fn release<H: Host>(&mut self, sequence: u64, cx: &mut Context<H>) -> (u64, usize) {
        let (datagrams, bytes) = self.queue.release(sequence);
        cx.send_memory.refund(self.account, bytes, bytes + datagrams as usize * OVERHEAD_BYTES);
        self.progressed_at = cx.now;
        (datagrams, bytes)
    }

    /// The peer has the datagrams up to `sequence`. Returns how many that frees.
    #[inline(always)]
    pub(crate) fn acknowledge<H: Host>(
        &mut self,
        sequence: u64,
        link: LinkKind,
        cx: &mut Context<H>,
    ) -> u64 {
        let (datagrams, bytes) = self.release(sequence, cx);
        self.acknowledged = self.acknowledged.max(sequence);
        cx.host.count(Metric::Sent(link), datagrams);
        cx.host.count(Metric::SentBytes, bytes as u64);
        self.backoff.note_progress();
        if self.queue.is_empty() {
            self.is_throttled = false;
            if self.origin.is_none() {
                self.wake_at(cx.now, cx);
            }
        }
        datagrams
    }

    /// Gives up the datagrams up to `sequence`. The flow must not be attached to a session.
    pub(crate) fn lose<H: Host>(&mut self, sequence: u64, reason: Loss, cx: &mut Context<H>) {
        debug_assert!(self.session().is_none() || self.cursor.offset == 0);
        let (datagrams, _) = self.release(sequence, cx);
        match reason {
            // The program asked for this, so it is no news for the log.
            Loss::Cancelled => cx.host.count(Metric::Lost(reason), datagrams),
            _ => cx.report_loss(self.addrs, datagrams, reason),
        }
    }

    /// Gives up what may have reached the granted socket, since it may go nowhere else.
    pub(crate) fn lose_maybe_delivered<H: Host>(&mut self, reason: Loss, cx: &mut Context<H>) {
        self.lose(self.maybe_delivered, reason, cx);
    }

    /// The endpoint that answered a recall says that its socket has the flow up to `delivered`.
    pub(crate) fn settle_recall<H: Host>(
        &mut self,
        endpoint: u64,
        delivered: u64,
        cx: &mut Context<H>,
    ) {
        // An endpoint cannot speak for what another may yet deliver, nor for what it has forgotten.
        let is_remembered = delivered >= self.acknowledged;
        if let Some(opening) =
            self.last_opening.filter(|it| it.endpoint == endpoint && is_remembered)
        {
            let in_doubt = std::mem::take(&mut self.maybe_delivered);
            let (datagrams, bytes) =
                self.release(self.queue.last_up_to(delivered).min(in_doubt), cx);
            self.acknowledged = delivered.min(in_doubt).max(self.acknowledged);
            cx.host.count(Metric::Sent(opening.link), datagrams);
            cx.host.count(Metric::SentBytes, bytes as u64);
        }
    }

    // Transmission.

    fn next_sequence(&self) -> u64 {
        self.queue.first().max(self.cursor.sent + 1)
    }

    #[inline(always)]
    pub(crate) fn has_unsent(&self) -> bool {
        let next = self.next_sequence();
        let is_held = self.is_throttled && next - self.queue.first() >= THROTTLED_DATAGRAMS;
        !self.cursor.is_paused && !is_held && next <= self.queue.last()
    }

    #[inline(always)]
    pub(crate) fn unsent(&self) -> Option<Unsent> {
        let sequence = self.next_sequence();
        if !self.has_unsent() {
            return None;
        }
        let entry = self.queue.get(sequence)?;
        Some(Unsent { sequence, entry, offset: self.cursor.offset })
    }

    /// Whether this datagram could follow the last on the current connection, with no more ado.
    #[inline(always)]
    pub(crate) fn is_ready_for(&self, sequence: u64) -> bool {
        let Cursor { is_open, is_paused, sent, .. } = self.cursor;
        is_open && !is_paused && !self.is_throttled && sent + 1 == sequence
    }

    /// The length of the datagram that has been sent in part, or 0.
    pub(crate) fn partial_bytes(&self) -> usize {
        let entry = self.queue.get(self.next_sequence()).filter(|_| self.cursor.offset > 0);
        entry.map_or(0, |entry| entry.length as usize)
    }

    pub(crate) fn is_open(&self) -> bool {
        self.cursor.is_open
    }

    pub(crate) fn is_throttled(&self) -> bool {
        self.is_throttled
    }

    pub(crate) fn note_opened(&mut self, connection: u64, link: LinkKind) {
        self.last_opening = Some(Opening { endpoint: self.grant.endpoint, connection, link });
        self.cursor.is_open = true;
    }

    pub(crate) fn note_sent_up_to(&mut self, offset: usize) {
        self.cursor.offset = offset;
    }

    /// Says whether the datagram had been sent before.
    pub(crate) fn note_sent_whole(&mut self, sequence: u64) -> bool {
        (self.cursor.sent, self.cursor.offset) = (sequence, 0);
        sequence <= self.maybe_delivered
    }

    /// Returns the earlier value.
    pub(crate) fn set_scheduled(&mut self, is_scheduled: bool) -> bool {
        std::mem::replace(&mut self.is_scheduled, is_scheduled)
    }

    /// Goes back to the first unacknowledged datagram.
    pub(crate) fn rewind(&mut self, fate: Fate) {
        if fate == Fate::Unknown {
            self.maybe_delivered = self.maybe_delivered.max(self.cursor.sent);
        }
        self.cursor = Cursor::default();
    }

    /// The destination was full. The flow goes on warily, or not at all while `is_stalled`.
    pub(crate) fn throttle(&mut self, is_stalled: bool) {
        (self.is_throttled, self.cursor.is_paused) = (true, is_stalled);
    }

    pub(crate) fn unpause(&mut self, now: Instant) {
        self.cursor.is_paused = false;
        self.progressed_at = now;
    }

    // Routing.

    /// Takes a new grant. What may have reached another socket than the new one is lost.
    pub(crate) fn set_grant<H: Host>(&mut self, grant: Grant, cx: &mut Context<H>) {
        if self.grant.inbox != grant.inbox {
            self.lose_maybe_delivered(Loss::PeerDied, cx);
        }
        self.grant = grant;
    }

    /// Takes the name that a grant was made for. The flow must be detached, with nothing in doubt.
    pub(crate) fn rename(&mut self, name: u64) {
        (self.name, self.last_opening, self.acknowledged) = (name, None, 0);
    }

    /// Whether a queued datagram may have been delivered.
    pub(crate) fn is_in_doubt(&self) -> bool {
        self.maybe_delivered >= self.queue.first()
    }

    pub(crate) fn set_carried(&mut self, was_carried: bool) {
        self.was_carried = was_carried;
    }

    /// Numbers an empty, detached flow from 1 again, under a new name. That tells its receiver to
    /// read first what has gone through the kernel.
    fn restart<H: Host>(&mut self, cx: &mut Context<H>) {
        if self.queue.last() > 0 {
            self.rename(cx.secrets.random());
            (self.queue, self.maybe_delivered, self.is_throttled) = (Queue::default(), 0, false);
        }
    }

    // Lifetime.

    pub(crate) fn note_use(&mut self, now: Instant) {
        self.progressed_at = now;
    }

    /// The program has closed the socket.
    pub(crate) fn orphan(&mut self, now: Instant) {
        (self.origin, self.progressed_at) = (None, now);
    }

    pub(crate) fn wake_at<H>(&mut self, at: Instant, cx: &mut Context<H>) {
        cx.timers.set(&mut self.timer, at);
    }

    pub(crate) fn wake_at_next_tick<H: Host>(&mut self, cx: &mut Context<H>) {
        self.wake_at(cx.next_tick(IDLE_TICK), cx);
    }

    pub(crate) fn timer_fires(&mut self, at: Instant) -> bool {
        self.timer.fires(at)
    }

    /// Whether the flow should be forgotten, with what it still holds. Otherwise an idle one gives
    /// back its buffers.
    pub(crate) fn expires<H: Host>(&mut self, is_crowded: bool, cx: &Context<H>) -> bool {
        let unused_for = cx.now - self.progressed_at;
        if !self.queue.is_empty() {
            return self.origin.is_none() && unused_for >= LIFETIME;
        }
        if self.state.lookup().is_some() {
            return false;
        }
        if unused_for >= IDLE_TICK / 4 {
            self.queue.shrink();
        }
        let lifetime = match self.session() {
            _ if self.origin.is_none() && self.cookie != PING_COOKIE => Some(Duration::ZERO),
            _ if self.origin.is_none() || is_crowded => Some(IDLE_TICK),
            Some(_) => cx.config.idle_timeout,
            None => Some(LIFETIME),
        };
        lifetime.is_some_and(|lifetime| unused_for >= lifetime)
    }

    fn new<H: Host>(
        id: FlowId,
        (cookie, account): (u64, AccountId),
        addrs: FlowAddrs,
        origin: Option<S>,
        cx: &mut Context<H>,
    ) -> Self {
        Self {
            id,
            name: cx.secrets.random(),
            addrs,
            cookie,
            account,
            origin,
            state: State::default(),
            backoff: Backoff::new(cx.now),
            grant: Grant::default(),
            was_carried: false,
            queue: Queue::default(),
            cursor: Cursor::default(),
            last_opening: None,
            maybe_delivered: 0,
            acknowledged: 0,
            is_throttled: false,
            is_scheduled: false,
            progressed_at: cx.now,
            timer: Timer::new(Target::Flow(id)),
        }
    }
}
