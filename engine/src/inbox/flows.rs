//! The last number accepted from each remote flow. It lives with the socket, so that a process that
//! takes over from another repeats nothing.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::layout::{FLOWS, Flow};
use super::store::Store;
use crate::sys::clock::Tick;

/// A flow's place is among this many; when all are taken, the longest unused one is given up.
const PROBES: usize = 16;

/// A datagram's place in its flow. Sequences start at 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    pub flow: u64,
    pub sequence: u64,
}

impl Store {
    /// Runs `publish` unless the mark has been seen. The number advances first, so a death in between
    /// loses one datagram and repeats none.
    pub fn once<E>(
        &self,
        mark: Mark,
        now: Tick,
        publish: impl FnOnce() -> Result<(), E>,
    ) -> Option<Result<(), E>> {
        let flow = self.flow(mark.flow);
        flow.used_at.store(now.0, Relaxed);
        let last = flow.sequence.fetch_max(mark.sequence, SeqCst);
        (last < mark.sequence).then(|| {
            publish().inspect_err(|_| {
                let _ = flow.sequence.compare_exchange(mark.sequence, last, SeqCst, Relaxed);
            })
        })
    }

    fn flow(&self, id: u64) -> &Flow {
        let flows: &[Flow] = self.memory.slice(self.shape.flows_at(), FLOWS);
        let first = (id.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize % (FLOWS - PROBES);
        let places = &flows[first..first + PROBES];
        places.iter().find(|flow| flow.id.load(Relaxed) == id).unwrap_or_else(|| {
            let oldest = places.iter().min_by_key(|flow| flow.used_at.load(Relaxed));
            let flow = oldest.unwrap_or(&places[0]);
            flow.sequence.store(0, SeqCst);
            flow.id.store(id, SeqCst);
            flow
        })
    }
}
