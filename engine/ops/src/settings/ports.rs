//! A set of port numbers that answers in a few instructions.

use std::ops::RangeInclusive;

const WORD_BITS: usize = u64::BITS as usize;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortSet {
    /// One bit a port, as far as the highest member.
    words: Vec<u64>,
    /// Whether the set was spelled `all`.
    is_all: bool,
}

impl PortSet {
    #[inline]
    pub fn contains(&self, port: u16) -> bool {
        let (word, bit) = position(port);
        self.words.get(word).is_some_and(|word| word & bit != 0)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.words.is_empty()
    }

    /// Every port but 0, which is no port.
    pub(super) fn all() -> Self {
        let mut words = vec![u64::MAX; position(u16::MAX).0 + 1];
        words[0] &= !1;
        Self { words, is_all: true }
    }

    pub(super) fn insert(&mut self, ports: RangeInclusive<u16>) {
        let (first_word, first_bit) = position(*ports.start());
        let (last_word, last_bit) = position(*ports.end());
        self.words.resize(self.words.len().max(last_word + 1), 0);
        for index in first_word..=last_word {
            let from = if index == first_word { !(first_bit - 1) } else { u64::MAX };
            let up_to = if index == last_word { last_bit | (last_bit - 1) } else { u64::MAX };
            self.words[index] |= from & up_to;
        }
    }

    pub(super) fn leave_out_of_all(&mut self, port: u16) {
        if self.is_all {
            let (word, bit) = position(port);
            self.words[word] &= !bit;
        }
    }
}

#[inline]
fn position(port: u16) -> (usize, u64) {
    (usize::from(port) / WORD_BITS, 1 << (usize::from(port) % WORD_BITS))
}
