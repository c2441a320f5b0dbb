//! The bytes on a TCP channel: one hello each way, then frames.

use crate::link::{GREETING_BYTES, Greeting, padded};

pub const MAX_PACKET_BYTES: usize = 128 << 10;
pub const HEADER_BYTES: usize = 4;
pub const HELLO_BYTES: usize = MAGIC.len() + 1 + GREETING_BYTES;

/// Ends in the version of this framing.
const MAGIC: &[u8; 7] = b"KEELTC\x01";

const PACKET: u8 = 1;
const ACKNOWLEDGEMENT: u8 = 2;
const HEARTBEAT: u8 = 3;

/// The peer does not speak this framing.
#[derive(Debug, PartialEq, Eq)]
pub struct Garbage;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hello {
    Request = 1,
    Accept = 2,
    Reject = 3,
}

impl Hello {
    pub fn encode(self, greeting: &[u8], out: &mut Vec<u8>) {
        out.extend(MAGIC);
        out.push(self as u8);
        out.extend(padded(greeting));
    }

    /// `None` if `bytes` are only the start of a hello.
    pub fn decode(bytes: &[u8]) -> Result<Option<(Self, Greeting)>, Garbage> {
        if !MAGIC.iter().zip(bytes).all(|(expected, found)| expected == found) {
            return Err(Garbage);
        }
        let Some([kind, greeting @ ..]) = bytes.get(MAGIC.len()..HELLO_BYTES) else {
            return Ok(None);
        };
        let mut kinds = [Self::Request, Self::Accept, Self::Reject].into_iter();
        Ok(Some((kinds.find(|known| *known as u8 == *kind).ok_or(Garbage)?, padded(greeting))))
    }
}

/// A 24-bit little-endian length, a kind, and that many bytes.
#[derive(Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    Packet(&'a [u8]),
    Acknowledgement(u64),
    Heartbeat,
}

impl<'a> Frame<'a> {
    /// The first frame of `bytes` and what follows it, or `None` if it is not all there.
    pub fn decode(bytes: &'a [u8]) -> Result<Option<(Self, &'a [u8])>, Garbage> {
        let Some((&[low, middle, high, kind], rest)) = bytes.split_first_chunk() else {
            return Ok(None);
        };
        let length = u32::from_le_bytes([low, middle, high, 0]) as usize;
        Ok(match (kind, length) {
            (PACKET, ..=MAX_PACKET_BYTES) => {
                rest.split_at_checked(length).map(|(body, rest)| (Self::Packet(body), rest))
            }
            (ACKNOWLEDGEMENT, 8) => rest
                .split_first_chunk()
                .map(|(value, rest)| (Self::Acknowledgement(u64::from_le_bytes(*value)), rest)),
            (HEARTBEAT, 0) => Some((Self::Heartbeat, rest)),
            _ => return Err(Garbage),
        })
    }
}

fn header(kind: u8, length: usize) -> [u8; HEADER_BYTES] {
    let [low, middle, high, ..] = length.to_le_bytes();
    [low, middle, high, kind]
}

pub fn encode_packet(parts: &[std::io::IoSlice<'_>], out: &mut Vec<u8>) {
    out.extend(header(PACKET, parts.iter().map(|part| part.len()).sum()));
    parts.iter().for_each(|part| out.extend_from_slice(part));
}

pub fn encode_acknowledgement(value: u64, out: &mut Vec<u8>) {
    out.extend(header(ACKNOWLEDGEMENT, 8));
    out.extend(value.to_le_bytes());
}

pub fn encode_heartbeat(out: &mut Vec<u8>) {
    out.extend(header(HEARTBEAT, 0));
}

#[cfg(test)]
mod tests {
    use std::io::IoSlice;

    use super::*;

    #[test]
    fn a_frame_is_incomplete_until_its_last_byte() {
        let mut bytes = Vec::new();
        encode_packet(&[IoSlice::new(b"ab"), IoSlice::new(b"c")], &mut bytes);
        for cut in 0..bytes.len() {
            assert_eq!(Frame::decode(&bytes[..cut]), Ok(None));
        }
        assert_eq!(Frame::decode(&bytes), Ok(Some((Frame::Packet(b"abc"), &[][..]))));
    }

    #[test]
    fn an_impossible_header_is_refused_before_its_body_arrives() {
        for bytes in [header(PACKET, MAX_PACKET_BYTES + 1), header(HEARTBEAT, 1), header(9, 0)] {
            assert_eq!(Frame::decode(&bytes), Err(Garbage));
        }
    }

    #[test]
    fn another_protocol_is_refused_at_its_first_byte() {
        assert_eq!(Hello::decode(b"G"), Err(Garbage));
        assert_eq!(Hello::decode(b"KEEL"), Ok(None));
    }
}
