//! Whether a flow takes one more datagram.

use std::time::Instant;

use super::Flow;
use super::state::State;
use crate::context::Context;
use crate::datagram::Kind;
use crate::host::{Host, SendPolicy};
use crate::reason::{Loss, SendError};

/// What a flow may queue past its window rather than hold up its socket's other peers.
const OVERDRAFT_BYTES: usize = 16 << 20;
/// What a flow may queue when memory for sending is nearly used up.
const ASSURED_BYTES: usize = 16 << 10;

pub(crate) enum Admission {
    Queue,
    Drop(Loss),
    Refuse(SendError),
}

/// `stalled_since` is the last progress of the destination's reader, if its port is stalled.
#[inline(always)]
pub(crate) fn admit<H: Host>(
    flow: &Flow<H::Socket>,
    origin: &H::Socket,
    stalled_since: Option<Instant>,
    cx: &Context<H>,
) -> Admission {
    if let State::Kernel { reason, .. } = flow.state {
        return Admission::Refuse(SendError::Kernel(reason));
    }
    let send_limit = H::send_limit(origin);
    let (error, since) = match stalled_since {
        Some(since) => (SendError::Stalled, since),
        None => match full_since(flow, send_limit, cx) {
            Some(since) => (SendError::QueueFull, since),
            None => return Admission::Queue,
        },
    };
    if flow.addrs.kind == Kind::Rds {
        return Admission::Refuse(error);
    }
    let SendPolicy { may_overdraw, never_waits } = H::send_policy(origin, flow.addrs);
    let has_overdraft = flow.queue.charged_bytes() < send_limit + OVERDRAFT_BYTES
        && cx.send_memory.charged_bytes() < cx.config.limits.send_bytes / 2;
    let is_stuck = cx.config.stall_timeout.is_some_and(|timeout| cx.now - since >= timeout);
    // Until a flow has found its way, a full queue is no sign of a full receiver.
    let is_starting = !flow.was_carried && (never_waits || is_stuck);
    if has_overdraft && (is_starting || may_overdraw && !is_stuck) {
        Admission::Queue
    } else if never_waits {
        Admission::Drop(Loss::NoWait)
    } else if is_stuck {
        Admission::Drop(Loss::StallTimeout)
    } else {
        Admission::Refuse(error)
    }
}

/// Since when the flow has had no room, if it has none.
#[inline(always)]
fn full_since<H: Host>(
    flow: &Flow<H::Socket>,
    send_limit: usize,
    cx: &Context<H>,
) -> Option<Instant> {
    let (limits, queued) = (&cx.config.limits, flow.queue.charged_bytes());
    let is_full = match flow.addrs.kind {
        // A UDP socket's other destinations must not wait for this one.
        Kind::Udp => queued >= send_limit.max(limits.window_bytes),
        Kind::Rds => cx.send_memory.payload_bytes(flow.account) >= send_limit,
    };
    let (used, quarter) = (cx.send_memory.charged_bytes(), limits.send_bytes / 4);
    // The last quarter is kept for flows whose peers keep up.
    if is_full || queued > ASSURED_BYTES && used >= 3 * quarter {
        return Some(flow.progressed_at);
    }
    (used >= 4 * quarter).then(|| cx.send_memory.grew_at())
}
