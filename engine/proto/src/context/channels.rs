//! Whom each open channel belongs to, and what is still to be done to it.

use std::collections::{BTreeMap, VecDeque};
use std::io::IoSlice;
use std::time::{Duration, Instant};

use super::{SessionId, Target, Timers};
use crate::link::{ChannelId, Link, LinkKind};
use crate::wire::Field;
use crate::wire::control::Control;
use crate::wire::greeting::{Greeting, Role};

/// How long channels stay open for their last packet to leave.
const CLOSING_TIMEOUT: Duration = Duration::from_secs(1);

/// The two channels of a connection.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ChannelPair {
    pub link: LinkKind,
    pub control: ChannelId,
    pub data: ChannelId,
}

/// Who hears a channel's events. The numbers are those of connections.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Owner {
    Session(SessionId),
    /// An outgoing connection that is not yet proved.
    Call(SessionId, u64),
    /// An incoming one.
    Handshake(u64),
    /// Its last packet is on the way, and the peer will close it.
    Closing {
        pair: ChannelPair,
        is_incoming: bool,
    },
}

/// A call on a link. It is queued, since the link may be in the middle of reporting an event.
pub(crate) enum Command {
    /// Accepts or rejects.
    Reply(Greeting),
    /// A packet on a channel that has no session to queue it. Lost if the channel is full.
    Send(Control),
    Heartbeat,
    StopPollingAcks,
    Close,
}

impl Command {
    #[inline(never)]
    pub(crate) fn execute(self, link: &mut dyn Link, channel: ChannelId) {
        match self {
            Self::Reply(greeting @ Greeting::Accept { .. }) => {
                link.accept(channel, &greeting.to_bytes());
            }
            Self::Reply(greeting) => link.reject(channel, &greeting.to_bytes()),
            Self::Send(control) => _ = link.send(channel, &[IoSlice::new(&control.encode())]),
            Self::Heartbeat => link.heartbeat(channel),
            Self::StopPollingAcks => link.poll_acks(channel, false),
            Self::Close => link.close(channel),
        }
    }
}

#[derive(Default)]
pub(crate) struct Channels {
    owners: BTreeMap<(LinkKind, ChannelId), (Owner, Role)>,
    commands: VecDeque<(LinkKind, ChannelId, Command)>,
    closing_incoming: usize,
}

impl Channels {
    pub(crate) fn len(&self) -> usize {
        self.owners.len()
    }

    #[cfg(any(test, fuzzing))]
    pub(crate) fn closing(&self) -> usize {
        self.owners.values().filter(|(owner, _)| matches!(owner, Owner::Closing { .. })).count()
    }

    /// Connections that peers began, and that wait to be closed.
    pub(crate) fn closing_incoming(&self) -> usize {
        self.closing_incoming
    }

    #[inline]
    pub(crate) fn owner(&self, link: LinkKind, channel: ChannelId) -> Option<(Owner, Role)> {
        self.owners.get(&(link, channel)).copied()
    }

    pub(crate) fn assign(&mut self, link: LinkKind, channel: ChannelId, owner: Owner, role: Role) {
        self.owners.insert((link, channel), (owner, role));
    }

    pub(crate) fn assign_pair(&mut self, pair: ChannelPair, owner: Owner) {
        self.assign(pair.link, pair.control, owner, Role::Control);
        self.assign(pair.link, pair.data, owner, Role::Data);
    }

    pub(crate) fn queue(&mut self, link: LinkKind, channel: ChannelId, command: Command) {
        self.commands.push_back((link, channel, command));
    }

    #[inline]
    pub(crate) fn has_commands(&self) -> bool {
        !self.commands.is_empty()
    }

    #[inline]
    pub(crate) fn next_command(&mut self) -> Option<(LinkKind, ChannelId, Command)> {
        self.commands.pop_front()
    }

    pub(crate) fn close(&mut self, link: LinkKind, channel: ChannelId) {
        self.owners.remove(&(link, channel));
        self.queue(link, channel, Command::Close);
    }

    pub(crate) fn close_pair(&mut self, pair: ChannelPair) {
        self.close(pair.link, pair.control);
        self.close(pair.link, pair.data);
    }

    /// Sends a last packet, and gives it time to arrive.
    pub(crate) fn close_gracefully(
        &mut self,
        pair: ChannelPair,
        is_incoming: bool,
        last: Control,
        timers: &mut Timers,
        now: Instant,
    ) {
        self.closing_incoming += usize::from(is_incoming);
        self.assign_pair(pair, Owner::Closing { pair, is_incoming });
        self.queue(pair.link, pair.control, Command::Send(last));
        timers.set_once(Target::Closing(pair.link, pair.control), now + CLOSING_TIMEOUT);
    }

    /// Stops waiting, if `channel` is one of a connection that is closing gracefully.
    pub(crate) fn finish_closing(&mut self, link: LinkKind, channel: ChannelId) {
        if let Some((Owner::Closing { pair, is_incoming }, _)) = self.owner(link, channel) {
            self.closing_incoming -= usize::from(is_incoming);
            self.close_pair(pair);
        }
    }

    pub(crate) fn finish_all_closing(&mut self) {
        for (link, channel) in self.owners.keys().copied().collect::<Vec<_>>() {
            self.finish_closing(link, channel);
        }
    }
}
