//! Flow control: a message is sent only into a buffer that the peer has said is posted.
//!
//! So no adapter ever hears "receiver not ready", and a request that stays unanswered means a dead
//! path, not a slow peer.
//!
//! Every channel has a few small buffers, through which it can carry anything, in pieces. A sender
//! that needs more states its *demand*, and the receiver posts large ones from those that all of a
//! device's channels share. A posted buffer cannot be taken back, so a sender with no demand left
//! uses up its large credits on empty messages.
//!
//! Each message has a 32-bit header: the demand in bits 25 to 31, a count of new credits in bits 20
//! to 24, and from bit 0 one bit for each of them, set if it is large.

use std::mem;

/// The sizes of buffers, on every host.
pub const SMALL_BYTES: usize = 512;
pub const LARGE_BYTES: usize = 32 << 10;
/// Each end posts this many small buffers before the other can send.
pub const FIRST_CREDITS: usize = 8;

/// The least window, which this many large buffers make without any small one. With fewer, credits
/// sent alone could provoke each other for ever.
const LEAST_WINDOW: usize = 4;
const FIRST_DEMAND: u8 = 8;
const MAX_DEMAND: u8 = 64;
const CREDITS_PER_HEADER: u32 = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    Small,
    Large,
}

impl Size {
    pub fn bytes(self) -> usize {
        match self {
            Self::Small => SMALL_BYTES,
            Self::Large => LARGE_BYTES,
        }
    }
}

/// A queue of up to 64 sizes. The first is the lowest bit.
#[derive(Clone, Copy, Default)]
struct Sizes {
    large: u64,
    count: u32,
}

impl Sizes {
    fn one(size: Size) -> Self {
        Self { large: u64::from(size == Size::Large), count: 1 }
    }

    fn first(self) -> Size {
        if self.large & 1 == 1 { Size::Large } else { Size::Small }
    }

    fn append(&mut self, more: Self) -> Option<()> {
        let count = Some(self.count + more.count).filter(|count| *count <= u64::BITS)?;
        *self = Self { large: self.large | more.large.unbounded_shl(self.count), count };
        Some(())
    }

    /// Takes up to `most`, which is below 64, from the front.
    fn take(&mut self, most: u32) -> Self {
        let count = most.min(self.count);
        let taken = Self { large: self.large & ((1 << count) - 1), count };
        *self = Self { large: self.large >> count, count: self.count - count };
        taken
    }
}

/// One channel's credits in both directions.
pub struct Ledger {
    /// The peer's buffers that this end may fill.
    usable: Sizes,
    /// This end's buffers that the peer has been told of, and not been seen to fill.
    granted: Sizes,
    /// Those that are posted behind them.
    ungranted: Sizes,
    /// How many were posted after the last refill.
    window: u32,
    demand: u8,
    /// The demand that the peer was last told.
    stated_demand: u8,
    peer_demand: u8,
    /// The peer wants more than it did at the last refill.
    has_peer_demand_grown: bool,
    /// Credits have come since the demand last grew.
    may_grow: bool,
    /// Since the last review.
    has_run_short: bool,
    has_needed_large: bool,
}

impl Ledger {
    pub fn new() -> Self {
        let first = Sizes { large: 0, count: FIRST_CREDITS as u32 };
        Self {
            usable: first,
            granted: first,
            ungranted: Sizes::default(),
            window: first.count,
            demand: 0,
            stated_demand: 0,
            peer_demand: 0,
            has_peer_demand_grown: false,
            may_grow: true,
            has_run_short: false,
            has_needed_large: false,
        }
    }

    /// The buffer that the next packets would go into. The last credit is kept for sending credits,
    /// or both ends could run out at once.
    pub fn next_size(&self) -> Option<Size> {
        (self.usable.count > 1).then(|| self.usable.first())
    }

    pub fn spend(&mut self) {
        self.usable.take(1);
    }

    /// The header of a message of `length` bytes, whose credit has been spent.
    pub fn header(&mut self, length: usize) -> u32 {
        self.has_needed_large |= length > SMALL_BYTES;
        self.stated_demand = self.demand;
        let news = self.ungranted.take(CREDITS_PER_HEADER);
        self.granted.append(news);
        u32::from(self.demand) << 25 | news.count << CREDITS_PER_HEADER | news.large as u32
    }

    /// Packets had to wait for credit, or were cut to fit it.
    pub fn note_shortage(&mut self) {
        self.has_run_short = true;
        if mem::take(&mut self.may_grow) {
            self.demand = (2 * self.demand).clamp(FIRST_DEMAND, MAX_DEMAND);
        }
    }

    /// Lowers a demand that has not been needed since the last call.
    pub fn review(&mut self) {
        self.demand =
            match (mem::take(&mut self.has_run_short), mem::take(&mut self.has_needed_large)) {
                (true, _) => self.demand,
                (false, true) => (self.demand / 2).max(FIRST_DEMAND),
                (false, false) => 0,
            };
    }

    pub fn has_demand(&self) -> bool {
        self.demand > 0
    }

    /// Whether to send an empty message now: to grant credits, or to free large buffers that nobody
    /// wants. Those are freed only by being granted and then filled.
    pub fn wants_empty_message(&self) -> bool {
        let grants = self.ungranted.count >= self.batch() && self.usable.count > 0;
        let frees_theirs = self.demand == 0 && (self.usable.large != 0 || self.stated_demand > 0);
        let frees_ours = self.peer_demand == 0 && self.ungranted.large != 0;
        grants || ((frees_theirs || frees_ours) && self.usable.count > 1)
    }

    /// How many credits are worth a message of their own. At most half of the window, so a peer
    /// that is down to its last is always owed one.
    fn batch(&self) -> u32 {
        (self.window / 2).min(4 + self.window / 8)
    }

    /// Takes in a message that filled the first granted buffer. `None` if the peer broke the rules.
    pub fn receive(&mut self, header: Option<u32>) -> Option<()> {
        if self.granted.take(1).count == 0 {
            return None;
        }
        let Some(header) = header else { return Some(()) };
        let count = Some(header >> CREDITS_PER_HEADER & 31).filter(|n| *n <= CREDITS_PER_HEADER)?;
        self.usable.append(Sizes { large: u64::from(header & ((1 << count) - 1)), count })?;
        self.may_grow |= count > 0;
        let demand = (header >> 25) as u8;
        self.has_peer_demand_grown |= demand > mem::replace(&mut self.peer_demand, demand);
        Some(())
    }

    /// Whether the peer should not have to wait for returning packets to bring it credits.
    pub fn is_refill_urgent(&self) -> bool {
        self.window.saturating_sub(self.granted.count) >= self.batch() || self.has_peer_demand_grown
    }

    /// Calls `post` for each buffer that the peer should have, up to `depth` in all. It is told how
    /// many large ones the channel holds, and may refuse another.
    pub fn refill(&mut self, depth: usize, mut post: impl FnMut(Size, usize) -> bool) {
        let mut posted = (self.granted.count + self.ungranted.count) as usize;
        let mut large =
            (self.granted.large.count_ones() + self.ungranted.large.count_ones()) as usize;
        while posted < depth && large < self.peer_demand.into() && post(Size::Large, large) {
            self.ungranted.append(Sizes::one(Size::Large));
            (posted, large) = (posted + 1, large + 1);
        }
        while posted < FIRST_CREDITS && large < LEAST_WINDOW && post(Size::Small, large) {
            self.ungranted.append(Sizes::one(Size::Small));
            posted += 1;
        }
        (self.window, self.has_peer_demand_grown) = (posted as u32, false);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// One end, which uses its ledger as an endpoint does.
    struct End {
        ledger: Ledger,
        posted: VecDeque<Size>,
        /// The most large buffers that it can spare.
        share: usize,
        unsent: usize,
        received: usize,
        /// On their way to the other end: each message's header and length.
        wire: VecDeque<(u32, usize)>,
    }

    impl End {
        fn new() -> Self {
            let posted = [Size::Small; FIRST_CREDITS].into();
            let wire = VecDeque::new();
            Self { ledger: Ledger::new(), posted, share: 64, unsent: 0, received: 0, wire }
        }

        fn refill(&mut self) {
            self.ledger.refill(64, |size, held| {
                let has_one = size == Size::Small || held < self.share;
                self.posted.extend(has_one.then_some(size));
                has_one
            });
        }

        fn post(&mut self) {
            if self.ledger.is_refill_urgent() {
                self.refill();
            }
            if self.unsent > self.ledger.next_size().map_or(0, Size::bytes) {
                self.ledger.note_shortage();
            }
            loop {
                let length = self.ledger.next_size().map_or(0, Size::bytes).min(self.unsent);
                if length == 0 && !self.ledger.wants_empty_message() {
                    return self.refill();
                }
                self.unsent -= length;
                self.ledger.spend();
                self.wire.push_back((self.ledger.header(length), length));
            }
        }

        fn receive(&mut self, (header, length): (u32, usize)) {
            let buffer = self.posted.pop_front().expect("the receiver is ready");
            assert!(length <= buffer.bytes());
            self.ledger.receive(Some(header)).expect("a lawful header");
            self.received += length;
            if self.unsent > 0
                || self.ledger.is_refill_urgent()
                || self.ledger.wants_empty_message()
            {
                self.post();
            }
        }
    }

    /// Delivers until nothing is on its way, and says how many messages that took.
    fn settle(ends: &mut [End; 2]) -> usize {
        let mut count = 0;
        while let Some(from) = ends.iter().position(|end| !end.wire.is_empty()) {
            let message = ends[from].wire.pop_front().unwrap();
            ends[1 - from].receive(message);
            count += 1;
            assert!(count < 100_000, "the ends never fall silent");
        }
        count
    }

    #[test]
    fn everything_arrives_in_a_posted_buffer_and_large_ones_are_returned() {
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut ends, mut sent) = ([End::new(), End::new()], [0; 2]);
            for _ in 0..400 {
                let side = random.usize(..2);
                match random.u8(..20) {
                    0 => ends[side].share = [0, 1, 3, 4, 5, 20, 64][random.usize(..7)],
                    1 => ends[side].ledger.review(),
                    2..6 => {
                        let bytes = random.usize(1..100_000) >> random.u8(..12);
                        (sent[side], ends[side].unsent) =
                            (sent[side] + bytes, ends[side].unsent + bytes);
                        ends[side].post();
                    }
                    _ => ends[side]
                        .wire
                        .pop_front()
                        .into_iter()
                        .for_each(|it| ends[1 - side].receive(it)),
                }
            }
            settle(&mut ends);
            assert_eq!([ends[1].received, ends[0].received], sent, "seed {seed}");
            for end in &mut ends {
                end.ledger.review();
                end.ledger.review();
                end.post();
            }
            settle(&mut ends);
            assert!(ends.iter().all(|end| !end.posted.contains(&Size::Large)), "seed {seed}");
        }
    }

    #[test]
    fn a_request_and_its_reply_carry_all_the_credits() {
        for bytes in [64, 9000] {
            let mut ends = [End::new(), End::new()];
            let mut turn = |side: usize| {
                ends[side].unsent = bytes;
                ends[side].post();
                settle(&mut ends)
            };
            let counts: Vec<_> = (0..100).map(|number| turn(number % 2)).collect();
            assert_eq!(counts[50..], [1; 50]);
        }
    }

    #[test]
    fn a_stream_gets_the_whole_window() {
        let mut ends = [End::new(), End::new()];
        ends[0].unsent = 300 * LARGE_BYTES;
        ends[0].post();
        settle(&mut ends);
        // Buffers are replaced in batches, and the last one was not due yet.
        ends[1].refill();
        assert_eq!(ends[1].posted, [Size::Large; 64]);
    }

    #[test]
    fn a_peer_may_neither_overrun_nor_overgrant() {
        let mut ledger = Ledger::new();
        let accepted = (0..20).take_while(|_| ledger.receive(Some(0)).is_some()).count();
        assert_eq!(accepted, FIRST_CREDITS);
        assert_eq!(Ledger::new().receive(Some(21 << 20)), None);
        let mut ledger = Ledger::new();
        assert_eq!(
            [20 << 20; 3].map(|header| ledger.receive(Some(header)).is_some()),
            [true, true, false]
        );
    }
}
