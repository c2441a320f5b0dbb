//! Whether a thread is in a conversation or at one end of a stream. What makes a stream fast would
//! delay an answer.

use std::cell::Cell;

/// Sends with no receive in between that make a stream.
const STREAMING_SENDS: u8 = 8;
/// Waits with no send in between, after which a reader tries giving its writer a head start.
const CHASING_WAITS: u16 = 1024;
/// It goes on doing so while this many datagrams come during each.
const WORTHWHILE_BATCH: u64 = 32;

struct TrafficPattern {
    sends: Cell<u8>,
    /// Its last send took a lane, and it has not waited for the answer yet.
    awaits_neighbour: Cell<bool>,
    waits: Cell<u16>,
}

thread_local! {
    static PATTERN: TrafficPattern =
        const { TrafficPattern { sends: Cell::new(0), awaits_neighbour: Cell::new(false), waits: Cell::new(0) } };
}

/// Returns whether the thread is streaming.
#[inline(always)]
pub fn note_send() -> bool {
    PATTERN.with(|pattern| {
        pattern.waits.set(0);
        let is_streaming = pattern.sends.get() >= STREAMING_SENDS;
        if !is_streaming {
            pattern.sends.set(pattern.sends.get() + 1);
        }
        is_streaming
    })
}

/// The same for a send on this host.
#[inline(always)]
pub fn note_local_send() -> bool {
    PATTERN.with(|pattern| pattern.awaits_neighbour.set(true));
    note_send()
}

/// True once after each send on this host.
#[inline]
pub fn take_awaited_answer() -> bool {
    PATTERN.with(|pattern| pattern.awaits_neighbour.take())
}

#[inline(always)]
pub fn note_receive() {
    PATTERN.with(|pattern| pattern.sends.set(0));
}

/// Whether a reader that has run dry, or nearly, should look away for a moment. One that keeps up with
/// a stream keeps taking away the cache line that the writer is filling.
#[inline]
pub fn is_chasing() -> bool {
    PATTERN.with(|pattern| {
        pattern.waits.update(|waits| CHASING_WAITS.min(waits + 1));
        pattern.waits.get() == CHASING_WAITS
    })
}

/// So many datagrams came while the reader looked away.
pub fn note_head_start(datagrams: u64) {
    if datagrams < WORTHWHILE_BATCH {
        PATTERN.with(|pattern| pattern.waits.set(0));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_conversation_is_never_delayed() {
        for _ in 0..5000 {
            assert!(!note_send());
            note_receive();
            assert!(!is_chasing());
        }
    }

    #[test]
    fn a_head_start_lasts_only_while_it_brings_batches() {
        let waits_until_next = |datagrams| {
            note_head_start(datagrams);
            (1..).find(|_| is_chasing()).unwrap()
        };
        assert_eq!([0, 50, 32, 31, 2].map(waits_until_next), [1024, 1, 1, 1024, 1024]);
    }
}
