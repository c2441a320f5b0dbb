//! The last number accepted from each remote flow. It lives with the socket, so that a process that
//! takes over from another repeats nothing and skips nothing.
//!
//! Publishing a datagram and advancing the number are two steps, and a writer can die between them.
//! So it first leaves an *intent*: the entry that it is about to try, and its record's place. Whoever
//! gets that datagram next looks at the entry to learn what happened.

use std::io::IoSlice;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use keelgram_proto::FlowSeq;
use keelgram_sys::clock::Tick;

use crate::backing::Claim;
use crate::layout::{FLOWS, FLOWS_AT, Flow, Record};
use crate::queue::{PLACES, Rejected, Slot};
use crate::store::Store;
use crate::{Inbox, Writer};

/// A flow's place is among this many; when all are taken, the longest unused one is given up.
const PROBES: usize = 16;

/// ```text
/// | present: 1 | contested: 1 | sequence: 10 | place: 20 | position: 32 |
/// ```
#[derive(Clone, Copy)]
struct Intent(u64);

impl Intent {
    const PRESENT: u64 = 1 << 63;
    /// Two living writers want the entry for the same datagram, so either place may win it.
    const CONTESTED: u64 = 1 << 62;

    fn new(sequence: u64, slot: Slot) -> Self {
        let entry = (slot.place as u64) << 32 | u64::from(slot.position as u32);
        Self(Self::PRESENT | (sequence % 1024) << 52 | entry)
    }

    fn is_for(self, sequence: u64) -> bool {
        self.0 & Self::PRESENT != 0 && (self.0 >> 52) % 1024 == sequence % 1024
    }

    fn position(self, near: u64) -> u64 {
        near.wrapping_add_signed((self.0 as u32).wrapping_sub(near as u32) as i32 as i64)
    }

    fn is_fulfilled_by(self, entry: Slot) -> bool {
        self.0 & Self::CONTESTED != 0 || (self.0 >> 32) as usize % PLACES == entry.place
    }
}

impl Flow {
    #[inline(always)]
    fn advance(&self, sequence: u64) {
        self.sequence.fetch_max(sequence, SeqCst);
        let intent = Intent(self.intent.load(SeqCst));
        if intent.is_for(sequence) {
            let _ = self.intent.compare_exchange(intent.0, 0, SeqCst, SeqCst);
        }
    }
}

/// A [`Writer`] for one remote flow.
pub struct FlowWriter {
    writer: Writer,
    /// Where the flow was in the table when this was made.
    index: usize,
}

impl FlowWriter {
    /// Call after a [`Inbox::push_once`], to go on from there.
    pub fn new(inbox: &Arc<Inbox>, record: Record, epoch: u32, flow: u64) -> Option<Self> {
        let mut writer = Writer::new(Arc::clone(inbox), record, epoch);
        let index = inbox.find_flow(flow).ok()?;
        writer.renew().then_some(Self { writer, index })
    }

    /// Queues the flow's very next datagram. Otherwise it publishes nothing, and returns false.
    #[inline(always)]
    pub fn write_once(&self, place: FlowSeq, payload: &[u8]) -> bool {
        let inbox = self.writer.inbox();
        let flow = &inbox.flows()[self.index % FLOWS];
        let is_written = flow.id.load(Relaxed) == place.flow
            && flow.sequence.load(SeqCst).checked_add(1) == Some(place.sequence)
            && self.writer.write_if(
                payload,
                #[inline(always)]
                |slot| inbox.intend(flow, place.sequence, slot),
            );
        if is_written {
            flow.advance(place.sequence);
        }
        is_written
    }
}

impl Inbox {
    /// Queues a remote datagram unless its number has been seen.
    pub fn push_once(
        &self,
        place: FlowSeq,
        now: Tick,
        record: &Record,
        payload: &[u8],
    ) -> Result<(), Rejected> {
        let flow = self.flow(place.flow)?;
        flow.used_at.store(now.0, Relaxed);
        let last = flow.sequence.load(SeqCst);
        if last >= place.sequence {
            return Err(Rejected::Unwanted);
        }
        // A sender leaves out a number for each datagram that it drops.
        if place.sequence - last > 1
            && last != 0
            && flow.sequence.compare_exchange(last, place.sequence - 1, SeqCst, SeqCst).is_ok()
        {
            self.note_drops((place.sequence - last - 1) as u32);
        }
        let is_wanted = |slot| self.intend(flow, place.sequence, slot);
        let push = || self.push_if(record, &[IoSlice::new(payload)], payload.len(), is_wanted);
        let result = match push() {
            // No read could make room for it.
            Err(Rejected::NoMemory) if !self.has_data() => {
                self.insist_on_room(payload.len()).and_then(|()| push())
            }
            result => result,
        };
        if result == Err(Rejected::Unwanted) {
            // Its writer may have died before it woke anyone.
            self.notify();
        }
        if matches!(result, Ok(()) | Err(Rejected::Unwanted)) {
            flow.advance(place.sequence);
        }
        result
    }
}

impl Store {
    /// The number of a flow that has been opened, and has had no datagram.
    pub const OPENED: u64 = 1;
    const CLOSED: u64 = u64::MAX;

    /// Opens a flow whose numbers start above [`Self::OPENED`], or notes that it is still in use. One
    /// that has been closed stays so.
    pub fn open_flow(&self, id: u64, now: Tick) {
        if let Ok(flow) = self.flow(id) {
            flow.used_at.store(now.0, Relaxed);
            flow.sequence.fetch_max(Self::OPENED, SeqCst);
        }
    }

    /// The last number of a flow that is open, and when it was last used.
    pub fn open_flow_state(&self, id: u64) -> Option<(u64, Tick)> {
        let flow = self.flow(id).ok()?;
        let last = flow.sequence.load(SeqCst);
        (Self::OPENED..Self::CLOSED)
            .contains(&last)
            .then(|| (last, Tick(flow.used_at.load(Relaxed))))
    }

    /// The numbers up to `sequence` were never meant for this socket, and so are not its losses.
    pub fn skip_flow_to(&self, id: u64, sequence: u64) {
        let _ = self.flow(id).map(|flow| flow.sequence.fetch_max(sequence, SeqCst));
    }

    pub fn close_flow(&self, id: u64) {
        self.skip_flow_to(id, Self::CLOSED);
    }

    /// The last number accepted from a flow, or 0.
    pub fn last_sequence(&self, flow: u64) -> u64 {
        self.flow(flow).map_or(0, |flow| flow.sequence.load(SeqCst))
    }

    /// Announces an attempt on the free entry `slot`, unless the datagram is published already. Where
    /// that cannot be known it is taken to be, since a loss is the lesser harm.
    #[inline(always)]
    fn intend(&self, flow: &Flow, sequence: u64, slot: Slot) -> bool {
        // Each turn follows another writer's progress, so only damage can use them all.
        for _ in 0..64 {
            let earlier = Intent(flow.intent.load(SeqCst));
            if flow.sequence.load(SeqCst) >= sequence {
                return false;
            }
            let mut intent = Intent::new(sequence, slot);
            if earlier.is_for(sequence) {
                let position = earlier.position(slot.position);
                match self.queue().slot(position) {
                    Some(entry) if earlier.is_fulfilled_by(entry) => return false,
                    Some(_) => {}
                    // The ring has come round since.
                    None if position < slot.position => return false,
                    None => intent = Intent(earlier.0 | Intent::CONTESTED),
                }
            }
            if flow.intent.compare_exchange(earlier.0, intent.0, SeqCst, SeqCst).is_ok() {
                return true;
            }
        }
        false
    }

    #[inline(always)]
    fn flows(&self) -> &[Flow] {
        self.memory.slice(FLOWS_AT, FLOWS)
    }

    fn flow(&self, id: u64) -> Result<&Flow, Rejected> {
        self.find_flow(id).map(|index| &self.flows()[index])
    }

    /// Enters the flow if it is new, and returns its index.
    fn find_flow(&self, id: u64) -> Result<usize, Rejected> {
        let first = (id.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize % (FLOWS - PROBES);
        let places = &self.flows()[first..first + PROBES];
        let at = FLOWS_AT + first * size_of::<Flow>();
        self.provide(at, at + size_of_val(places), Claim::Regardless)?;
        if let Some(known) = places.iter().position(|flow| flow.id.load(Relaxed) == id) {
            return Ok(first + known);
        }
        let oldest = (0..PROBES).min_by_key(|&it| places[it].used_at.load(Relaxed)).unwrap_or(0);
        self.note_flow(at + oldest * size_of::<Flow>());
        let flow = &places[oldest];
        flow.sequence.store(0, SeqCst);
        flow.intent.store(0, SeqCst);
        flow.id.store(id, SeqCst);
        Ok(first + oldest)
    }
}

#[cfg(test)]
mod tests {
    use keelgram_proto::Kind;

    use super::*;

    const FIRST: FlowSeq = FlowSeq { flow: 7, sequence: 1 };

    /// A writer's steps up to its intent. `meanwhile` then says whether it lives to try its entry.
    fn begin(inbox: &Inbox, mut meanwhile: impl FnMut() -> bool) {
        let is_wanted = |slot| {
            inbox.intend(inbox.flow(FIRST.flow).unwrap(), FIRST.sequence, slot) && meanwhile()
        };
        let _ = inbox.push_if(&Record::default(), &[IoSlice::new(b"x")], 1, is_wanted);
    }

    fn resend(inbox: &Inbox) {
        let _ = inbox.push_once(FIRST, Tick::now(), &Record::default(), b"x");
    }

    /// Another sender's datagram, which has no bytes to count.
    fn interlope(inbox: &Inbox) {
        inbox.push(&Record::default(), &[], 0).unwrap();
    }

    /// Stages an interruption, which must leave the datagram, and the next, in the inbox once.
    fn assert_once(stage: impl Fn(&Inbox)) {
        let (inbox, _file) = Inbox::create(Kind::Udp).unwrap();
        stage(&inbox);
        resend(&inbox);
        resend(&inbox);
        assert_eq!(inbox.queue().depth().bytes, 1);
        let next = FlowSeq { sequence: 2, ..FIRST };
        assert_eq!(inbox.push_once(next, Tick::now(), &Record::default(), b""), Ok(()));
    }

    #[test]
    fn a_flows_writer_takes_only_the_next_number_and_heeds_an_intent() {
        let inbox = Arc::new(Inbox::create(Kind::Udp).unwrap().0);
        inbox.set_quota(1 << 20);
        inbox.set_reader_seen(true);
        resend(&inbox);
        let writer = FlowWriter::new(&inbox, Record::default(), inbox.epoch(), FIRST.flow).unwrap();
        let write = |sequence| writer.write_once(FlowSeq { sequence, ..FIRST }, b"x");
        assert_eq!([1, 3, 2, 2, 3].map(write), [false, false, true, false, true]);
        // Another holder publishes the next, and dies before it has advanced the number.
        let is_wanted = |slot| inbox.intend(inbox.flow(FIRST.flow).unwrap(), 4, slot);
        inbox.push_if(&Record::default(), &[IoSlice::new(b"x")], 1, is_wanted).unwrap();
        assert_eq!((write(4), inbox.queue().depth().bytes), (false, 4));
    }

    #[test]
    fn a_writer_may_die_just_before_or_after_it_publishes() {
        assert_once(|inbox| begin(inbox, || false));
        assert_once(|inbox| begin(inbox, || true));
    }

    #[test]
    fn another_sender_may_take_the_entry_that_a_dying_writer_wanted() {
        assert_once(|inbox| {
            begin(inbox, || {
                interlope(inbox);
                false
            })
        });
    }

    #[test]
    fn a_stopped_writer_may_wake_after_its_successor_has_published_or_died() {
        let successors: [fn(&Inbox); 3] =
            [resend, |inbox| begin(inbox, || true), |inbox| begin(inbox, || false)];
        for successor in successors {
            assert_once(|inbox| {
                begin(inbox, || {
                    successor(inbox);
                    true
                })
            });
        }
    }
}
