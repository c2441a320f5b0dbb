//! What passes through a door. Version 1.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use keelgram_proto::MAX_MESSAGE_BYTES;
use keelgram_shm::Record;
use keelgram_sys::{Errno, Result, memory, raw};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use rustix::time::{ClockId, clock_gettime};
use smallvec::SmallVec;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const FORMAT: [u8; 4] = *b"KGd\x01";
const GRANT: [u8; 4] = *b"KGg\x01";
const RING_GRANT: [u8; 4] = *b"KGr\x01";
/// A longer payload travels in a file, since it might not fit the connection's buffer.
const INLINE_BYTES: usize = 1 << 16;

pub type Files = SmallVec<[OwnedFd; 3]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A datagram from a sender that may never send another.
    OneDatagram,
    /// A datagram from a sender that wants the inbox.
    Datagram,
    /// Another host asks who holds this port.
    Query,
    /// A new holder shows the socket and asks for what belongs to it.
    Claim,
    /// A `Datagram`, as the first release sees it, from a busy sender that would take a ring.
    Stream,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Head {
    format: [u8; 4],
    purpose: u8,
    is_payload_in_file: u8,
    wants_ring: u8,
    reserved: u8,
    sent_at: u64,
    record: Record,
}

pub struct DoorMessage {
    pub purpose: Purpose,
    /// On the monotonic clock, to put several connections' datagrams in order.
    pub sent_at: u64,
    pub record: Record,
    pub payload: Vec<u8>,
    /// A warrant, or the socket itself for a claim.
    pub proof: Option<OwnedFd>,
}

impl DoorMessage {
    pub const BUFFER_BYTES: usize = size_of::<Head>() + INLINE_BYTES;

    /// The length of a payload that travels in a file.
    pub fn file_bytes(payload: &[IoSlice<'_>]) -> Option<usize> {
        Some(raw::total_bytes(payload)).filter(|&it| it > INLINE_BYTES || payload.len() >= 1024)
    }

    pub fn send(
        connection: BorrowedFd<'_>,
        purpose: Purpose,
        record: &Record,
        payload: &[IoSlice<'_>],
        proof: Option<BorrowedFd<'_>>,
    ) -> Result<()> {
        let is_large = Self::file_bytes(payload).is_some();
        let file =
            is_large.then(|| memory::create_sealed(c"keelgram-message", payload)).transpose()?;
        let now = clock_gettime(ClockId::Monotonic);
        let head = Head {
            format: FORMAT,
            purpose: if purpose == Purpose::Stream { Purpose::Datagram } else { purpose } as u8,
            is_payload_in_file: is_large.into(),
            wants_ring: (purpose == Purpose::Stream).into(),
            reserved: 0,
            sent_at: now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64,
            record: *record,
        };
        let inline = payload.iter().copied().filter(|_| !is_large);
        let parts: SmallVec<[_; 4]> =
            [IoSlice::new(head.as_bytes())].into_iter().chain(inline).collect();
        let files: SmallVec<[_; 2]> = file.iter().map(AsFd::as_fd).chain(proof).collect();
        send_with_files(connection, &parts, &files)
    }

    /// `Ok(None)` at the end of the connection, `EPROTO` for anything malformed.
    pub fn receive(connection: BorrowedFd<'_>, buffer: &mut [u8]) -> Result<Option<Self>> {
        let (length, files) = receive_with_files(connection, buffer, RecvFlags::empty())?;
        if length == 0 {
            return Ok(None);
        }
        Self::decode(&buffer[..length], files).map(Some).ok_or(Errno::PROTO)
    }

    fn decode(bytes: &[u8], files: Files) -> Option<Self> {
        let (head, inline) =
            Head::read_from_prefix(bytes).ok().filter(|it| it.0.format == FORMAT)?;
        let purposes = [Purpose::OneDatagram, Purpose::Datagram, Purpose::Query, Purpose::Claim];
        let purpose = match *purposes.get(usize::from(head.purpose))? {
            Purpose::Datagram if head.wants_ring == 1 => Purpose::Stream,
            purpose => purpose,
        };
        let mut files = files.into_iter();
        let payload = match head.is_payload_in_file {
            0 => inline.to_vec(),
            _ => memory::read_sealed(files.next()?.as_fd(), MAX_MESSAGE_BYTES)?.1,
        };
        Some(Self {
            purpose,
            sent_at: head.sent_at,
            record: head.record,
            payload,
            proof: files.next(),
        })
    }
}

/// Sends the inbox's file and doorbell and, to a new holder of a UDP socket, its door.
pub fn send_grant(connection: BorrowedFd<'_>, files: &[BorrowedFd<'_>]) -> Result<()> {
    send_with_files(connection, &[IoSlice::new(&GRANT)], files)
}

/// `EAGAIN` until the holder has answered, and no files if it granted nothing.
pub fn receive_grant(connection: BorrowedFd<'_>, flags: RecvFlags) -> Result<Files> {
    let mut format = [0; GRANT.len()];
    let (_, files) = receive_with_files(connection, &mut format, flags)?;
    Ok(if format == GRANT { files } else { Files::new() })
}

/// Sends the file of a ring for the flow of `record`.
pub fn send_ring(connection: BorrowedFd<'_>, record: &Record, file: BorrowedFd<'_>) -> Result<()> {
    send_with_files(connection, &[&RING_GRANT, record.as_bytes()].map(IoSlice::new), &[file])
}

/// What a holder has answered to datagrams.
pub enum Answer {
    Inbox(Files),
    Ring(Record, Files),
}

pub fn receive_answer(connection: BorrowedFd<'_>) -> Option<Answer> {
    let mut room = [0; GRANT.len() + size_of::<Record>()];
    let (length, files) = receive_with_files(connection, &mut room, RecvFlags::empty()).ok()?;
    match room[..length].split_first_chunk()? {
        (&GRANT, _) => Some(Answer::Inbox(files)),
        (&RING_GRANT, record) => Some(Answer::Ring(Record::read_from_bytes(record).ok()?, files)),
        _ => None,
    }
}

fn send_with_files(
    connection: BorrowedFd<'_>,
    parts: &[IoSlice<'_>],
    files: &[BorrowedFd<'_>],
) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(files));
    }
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    rustix::net::sendmsg(connection, parts, &mut control, flags).map(drop)
}

fn receive_with_files(
    connection: BorrowedFd<'_>,
    buffer: &mut [u8],
    flags: RecvFlags,
) -> Result<(usize, Files)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = flags | RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let got =
        rustix::net::recvmsg(connection, &mut [IoSliceMut::new(buffer)], &mut control, flags)?;
    let mut files = Files::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            files.extend(rights);
        }
    }
    if got.flags.contains(ReturnFlags::TRUNC) { Err(Errno::PROTO) } else { Ok((got.bytes, files)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_messages_of_this_version_are_read() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let mut bytes: Vec<u8> = (0..random.usize(..200)).map(|_| random.u8(..5)).collect();
            let is_ours = random.bool() && bytes.len() >= FORMAT.len();
            if is_ours {
                bytes[..FORMAT.len()].copy_from_slice(&FORMAT);
            }
            let is_valid =
                is_ours && bytes.len() >= size_of::<Head>() && bytes[4] < 4 && bytes[5] == 0;
            let payload = DoorMessage::decode(&bytes, Files::new()).map(|message| message.payload);
            assert_eq!(payload, is_valid.then(|| bytes[size_of::<Head>()..].to_vec()));
        }
    }
}
