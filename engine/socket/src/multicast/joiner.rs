//! How a feed gets the inbox of a socket on this host that wants to join it. Each step is slow.

use std::os::fd::AsFd;
use std::sync::Arc;

use keelgram_proto::group::Channel;
use keelgram_shm::Inbox;
use keelgram_sys::clock::Tick;
use keelgram_sys::fd::{Fork, PrivateFd};
use keelgram_sys::{Errno, Result, process};
use rustix::net::RecvFlags;

use super::census::Census;
use crate::Runtime;
use crate::door::message::receive_grant;
use crate::door::{DoorName, trust};

pub(super) enum Joiner {
    /// Some thread is taking the next step.
    Busy,
    /// A call that brings nothing is answered with the inbox, if the caller may have it.
    Calling(PrivateFd),
    Granted(Arc<Inbox>),
    Refused,
}

impl Joiner {
    /// Takes the next step, after any `call` that has been made.
    pub fn advance(
        runtime: &Runtime,
        channel: Channel,
        cookie: u64,
        call: Option<PrivateFd>,
    ) -> Result<Self> {
        let owner = Census::take(runtime, channel).find(cookie).ok_or(Errno::NOENT)?.user;
        let (door, mapped, now) = (DoorName::Udp(cookie), runtime.mapped_inboxes(), Tick::now());
        if let Some(call) = call {
            match receive_grant(call.as_fd(), RecvFlags::empty()).as_deref() {
                Ok([file, doorbell]) => {
                    mapped.insert(door, Inbox::open_for_writing(file.as_fd(), doorbell.as_fd())?);
                }
                Err(&Errno::AGAIN) => return Ok(Self::Calling(call)),
                _ => return Err(Errno::PERM),
            }
        }
        if let Some((inbox, _)) = mapped.find(runtime, door, now) {
            return Ok(Self::Granted(inbox));
        }
        let is_entitled = trust::may_keep_door(process::user(), owner);
        (is_entitled && mapped.has_room(runtime, now)).then_some(()).ok_or(Errno::PERM)?;
        let (call, keeper) = door.connect()?;
        trust::may_keep_door(keeper, owner).then_some(()).ok_or(Errno::PERM)?;
        Ok(Self::Calling(PrivateFd::duplicate(call.as_fd(), Fork::Close)?))
    }
}
