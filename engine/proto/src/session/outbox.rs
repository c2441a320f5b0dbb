//! A session's control packets, and its place in the line of sessions that have output.

use std::collections::VecDeque;
use std::io::IoSlice;

use crate::context::{Context, SessionId};
use crate::link::{ChannelId, Link};
use crate::wire::control::Control;

pub(super) struct Outbox {
    session: SessionId,
    packets: VecDeque<Control>,
    /// False while there is no connection.
    is_open: bool,
    is_in_line: bool,
}

impl Outbox {
    pub(super) fn new(session: SessionId) -> Self {
        Self { session, packets: VecDeque::new(), is_open: false, is_in_line: false }
    }

    pub(super) fn session(&self) -> SessionId {
        self.session
    }

    pub(super) fn len(&self) -> usize {
        self.packets.len()
    }

    pub(super) fn open(&mut self) {
        self.is_open = true;
    }

    pub(super) fn close(&mut self) {
        self.is_open = false;
        self.packets = VecDeque::new();
    }

    pub(super) fn push<H>(&mut self, control: Control, cx: &mut Context<H>) {
        if self.is_open {
            self.packets.push_back(control);
            self.wake(cx);
        }
    }

    /// The session has something to transmit.
    #[inline]
    pub(super) fn wake<H>(&mut self, cx: &mut Context<H>) {
        if !std::mem::replace(&mut self.is_in_line, true) {
            cx.agenda.add_output(self.session);
        }
    }

    #[inline]
    pub(super) fn is_in_line(&self) -> bool {
        self.is_in_line
    }

    /// The session's turn has come.
    #[inline]
    pub(super) fn note_transmission(&mut self) {
        self.is_in_line = false;
    }

    /// Says whether anything was sent.
    #[inline]
    pub(super) fn transmit(&mut self, link: &mut dyn Link, channel: ChannelId) -> bool {
        let queued = self.packets.len();
        while self.packets.front().is_some_and(|control| send(control, link, channel)) {
            self.packets.pop_front();
        }
        self.packets.len() < queued
    }
}

#[inline(never)]
fn send(control: &Control, link: &mut dyn Link, channel: ChannelId) -> bool {
    link.send(channel, &[IoSlice::new(&control.to_packet())]).is_ok()
}
