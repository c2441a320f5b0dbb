//! Packets in a stream of messages. Each follows its 16-bit little-endian length, and may continue
//! in the next message.

use super::credit::LARGE_BYTES;

pub const PREFIX_BYTES: usize = 2;
pub const MAX_PACKET_BYTES: usize = LARGE_BYTES - PREFIX_BYTES;

pub fn prefix(length: usize) -> [u8; PREFIX_BYTES] {
    (length as u16).to_le_bytes()
}

/// Copies only a packet that is spread over several messages.
#[derive(Default)]
pub struct Deframer {
    /// The start of such a packet, with its prefix.
    partial: Vec<u8>,
}

impl Deframer {
    /// Calls `deliver` with each packet that ends in `message`. `None` if one is too long.
    #[inline]
    pub fn feed(&mut self, mut message: &[u8], mut deliver: impl FnMut(&[u8])) -> Option<()> {
        while !message.is_empty() {
            if self.partial.is_empty()
                && let Some((whole, rest)) = message.split_at_checked(frame_bytes(message)?)
            {
                deliver(&whole[PREFIX_BYTES..]);
                message = rest;
                continue;
            }
            let missing = frame_bytes(&self.partial)? - self.partial.len();
            let (piece, rest) = message.split_at(missing.min(message.len()));
            self.partial.extend_from_slice(piece);
            message = rest;
            if self.partial.len() == frame_bytes(&self.partial)? {
                deliver(&self.partial[PREFIX_BYTES..]);
                self.partial.clear();
            }
        }
        Some(())
    }

    pub fn shrink(&mut self) {
        self.partial.shrink_to_fit();
    }
}

/// The length of the frame that `start` begins, or of its prefix if that is not whole yet.
fn frame_bytes(start: &[u8]) -> Option<usize> {
    let length = start.first_chunk().map_or(0, |prefix| u16::from_le_bytes(*prefix).into());
    (length <= MAX_PACKET_BYTES).then_some(PREFIX_BYTES + length)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packets_survive_any_cutting() {
        let lengths = [0, 1, 0, 255, 256, 700, MAX_PACKET_BYTES, 0];
        let packets = lengths.map(|length| (0..length).map(|at| at as u8).collect::<Vec<_>>());
        let stream = packets.each_ref().map(|it| [&prefix(it.len())[..], it].concat()).concat();
        for size in [1, 2, 3, 5, 258, 512, LARGE_BYTES, stream.len()] {
            let (mut deframer, mut found) = (Deframer::default(), Vec::new());
            for message in stream.chunks(size) {
                deframer.feed(message, |packet| found.push(packet.to_vec())).unwrap();
            }
            assert!(found == packets, "messages of {size} bytes");
        }
    }

    #[test]
    fn a_packet_that_is_too_long_is_refused() {
        let [low, high] = prefix(MAX_PACKET_BYTES + 1);
        assert_eq!(Deframer::default().feed(&[low, high], |_| panic!("no packet")), None);
        let mut deframer = Deframer::default();
        assert_eq!([low, high].map(|byte| deframer.feed(&[byte], |_| {})), [Some(()), None]);
    }
}
