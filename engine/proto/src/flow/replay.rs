//! Sending a flow's queue through the kernel after all.
//!
//! In one burst it would overflow a socket that took the same datagrams at their own pace. So it is
//! paced.

use std::io::ErrorKind;
use std::time::Duration;

use super::Flow;
use super::state::State;
use crate::context::Context;
use crate::host::Host;
use crate::metric::Metric;
use crate::reason::{Fallback, Loss};

/// How soon a kernel socket whose send buffer was full is tried again.
const RETRY: Duration = Duration::from_millis(1);
/// Datagrams sent before other work gets a turn, and how long that turn is.
const BATCH: usize = 64;
const BETWEEN_BATCHES: Duration = Duration::from_micros(10);

/// Sends what is due of a flow that is replaying. Once nothing is left, the flow uses the kernel.
pub(crate) fn replay<H: Host>(flow: &mut Flow<H::Socket>, cx: &mut Context<H>) {
    let State::Replaying { reason, mut pacer } = flow.state else { return };
    let loss = if reason == Fallback::NoSocket { Loss::NoSocket } else { Loss::NoLink };
    for _ in 0..BATCH {
        let sequence = flow.queue.first();
        let Some(entry) = flow.queue.get(sequence) else { break };
        let Some(origin) = flow.origin.as_ref().filter(|_| cx.config.fallback) else {
            flow.lose(u64::MAX, loss, cx);
            break;
        };
        if cx.now < pacer.next_at() {
            break;
        }
        let payload = flow.queue.read(entry, 0, entry.length as usize).concat();
        match cx.host.send_from(origin, &flow.addrs.envelope(entry.tos, entry.ttl), &payload) {
            Ok(()) => {
                flow.release(sequence, cx);
                cx.host.count(Metric::FellBack(reason), 1);
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                pacer.postpone(cx.now + RETRY);
                break;
            }
            Err(_) => flow.lose(sequence, loss, cx),
        }
        if let Some(next) = flow.queue.get(sequence + 1) {
            pacer.advance(next.queued_at - entry.queued_at, cx.now);
        }
    }
    if flow.queue.is_empty() {
        flow.state.use_kernel(reason);
        flow.restart(cx);
    } else {
        flow.state = State::Replaying { reason, pacer };
        flow.wake_at(pacer.next_at().max(cx.now + BETWEEN_BATCHES), cx);
    }
}
