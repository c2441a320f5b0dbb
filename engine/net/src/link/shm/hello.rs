//! The request and the answer with which a channel's Unix connection begins.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use keelgram_sys::{Errno, fd};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use crate::link::{GREETING_BYTES, Greeting, padded};

/// The last byte is the version of this and of the rings.
const FORMAT: [u8; 4] = *b"KGs\x01";

/// An answer that accepts has the file of rings, and one that rejects has none.
pub struct Hello {
    pub greeting: Greeting,
    pub file: Option<OwnedFd>,
}

pub fn send(socket: impl AsFd, greeting: &[u8], file: Option<BorrowedFd<'_>>) -> Result<(), Errno> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if file.is_some() {
        control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    let greeting = padded(greeting);
    let parts = [IoSlice::new(&FORMAT), IoSlice::new(&greeting)];
    sendmsg(socket, &parts, &mut control, SendFlags::NOSIGNAL).map(drop)
}

/// `EAGAIN` until it has come. It is sent in one piece, so a part of one is an error.
pub fn receive(socket: impl AsFd) -> Result<Hello, Errno> {
    fd::despite_limit(|| {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let (mut format, mut greeting) = ([0; FORMAT.len()], [0; GREETING_BYTES]);
        let parts = &mut [IoSliceMut::new(&mut format), IoSliceMut::new(&mut greeting)];
        let got = recvmsg(&socket, parts, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        let is_whole = got.bytes == FORMAT.len() + GREETING_BYTES && format == FORMAT;
        let has_lost_file = got.flags.contains(rustix::net::ReturnFlags::CTRUNC);
        if is_whole && !has_lost_file { Ok(Hello { greeting, file }) } else { Err(Errno::PROTO) }
    })
}
