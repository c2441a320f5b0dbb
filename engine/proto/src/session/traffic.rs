//! What a session carries, on whatever connection it has: its two halves, and what joins them.

use std::net::IpAddr;
use std::time::Instant;

use super::connection::{Connection, Established};
use super::identity::Identity;
use super::outbox::Outbox;
use super::receiver::Receiver;
use super::sender::Sender;
use crate::context::{Context, Obstacle, Violation};
use crate::flow::{Fate, Flow, Flows, Unsent};
use crate::host::Host;
use crate::link::{Link, LinkKind};
use crate::wire::Field;
use crate::wire::control::Control;
use crate::wire::data::Data;

pub(super) struct Traffic<H: Host> {
    identity: Identity,
    is_proved: bool,
    pub outbox: Outbox,
    pub sender: Sender,
    pub receiver: Receiver<H>,
}

impl<H: Host> Traffic<H> {
    pub(super) fn new(identity: Identity, now: Instant) -> Self {
        Self {
            identity,
            is_proved: false,
            outbox: Outbox::new(identity.id),
            sender: Sender::new(now),
            receiver: Receiver::new(identity, now),
        }
    }

    /// Whether the kernel has brought a proof or a grant from the peer to this end's address. Until
    /// then that address may be only the peer's claim.
    pub(super) fn is_proved(&self) -> bool {
        self.is_proved
    }

    pub(super) fn has_flows(&self) -> bool {
        self.sender.has_flows() || self.receiver.has_flows()
    }

    pub(super) fn used_at(&self) -> Instant {
        self.sender.used_at().max(self.receiver.used_at())
    }

    /// Whether no datagram waits, and nobody waits to hear of a stall's end.
    pub(super) fn is_settled(&self, is_connected: bool, flows: &Flows<H::Socket>) -> bool {
        let has_stalls = self.sender.stalled_ports() > 0 || self.receiver.has_stalls();
        !(has_stalls && is_connected)
            && self.sender.flow_ids().all(|id| flows[id].queue().is_empty())
    }

    /// Tells the peer all that it must know.
    pub(super) fn on_connected(&mut self, established: &Established, cx: &mut Context<H>) {
        self.outbox.open();
        if let Some(signature) = established.welcome {
            self.outbox.push(Control::Welcome { signature }, cx);
        }
        let listeners = cx.network.listeners_for(self.identity.peer.address);
        self.outbox.push(Control::Listeners { listeners }, cx);
        let packets = self.receiver.on_connected(&mut self.outbox, cx);
        let connection = self.sender.on_connected(established.number, established.path.link);
        let segment_bytes = cx.config.segment_bytes as u32;
        self.outbox.push(Control::Resume { connection, packets, segment_bytes }, cx);
    }

    pub(super) fn on_disconnected(&mut self, cx: &mut Context<H>) {
        self.outbox.close();
        self.sender.on_disconnected();
        self.receiver.on_disconnected(cx);
    }

    // Sending.

    pub(super) fn attach(&mut self, flow: &mut Flow<H::Socket>, source: IpAddr, now: Instant) {
        self.is_proved |= self.identity.address == source;
        flow.state_mut().attach(self.identity.id);
        self.sender.attach(flow, now);
    }

    pub(super) fn detach(&mut self, flow: &mut Flow<H::Socket>, fate: Fate, cx: &mut Context<H>) {
        self.sender.detach(flow, fate, &mut self.outbox, cx);
        flow.state_mut().detach();
    }

    #[inline]
    pub(super) fn schedule(&mut self, flow: &mut Flow<H::Socket>, cx: &mut Context<H>) {
        self.sender.schedule(flow, &mut self.outbox, cx);
    }

    pub(super) fn unblock(&mut self, cx: &mut Context<H>) {
        self.sender.unblock();
        self.outbox.wake(cx);
    }

    /// Sends a flow's newest datagram if nothing else waits, and says whether it did.
    #[inline(always)]
    pub(super) fn send_alone(
        &mut self,
        flow: &mut Flow<H::Socket>,
        unsent: &Unsent,
        payload: &[u8],
        link: &mut dyn Link,
        connection: &mut Connection,
        cx: &mut Context<H>,
    ) -> bool {
        let output = &mut self.sender.output(link, connection, self.receiver.acks_mut(), cx);
        let is_sent =
            !self.outbox.is_in_line() && self.sender.send_alone(flow, unsent, payload, output, cx);
        if is_sent {
            connection.note_sent();
        }
        is_sent
    }

    /// Hands the link all that it will take: data only if `is_up`.
    #[inline]
    pub(super) fn transmit(
        &mut self,
        link: &mut dyn Link,
        connection: &mut Connection,
        is_up: bool,
        flows: &mut Flows<H::Socket>,
        cx: &mut Context<H>,
    ) {
        let (control, acks) = (connection.channels().control, self.receiver.acks_mut());
        let mut has_sent = self.outbox.transmit(link, control);
        if is_up {
            let output = &mut self.sender.output(link, connection, acks, cx);
            has_sent |= self.sender.transmit(output, flows, cx);
        }
        if acks.transmit(link, control, &mut cx.host) || has_sent {
            connection.note_sent();
        }
    }

    // Receiving.

    #[inline(always)]
    pub(super) fn on_ack(
        &mut self,
        packets: u64,
        flows: &mut Flows<H::Socket>,
        cx: &mut Context<H>,
    ) -> Result<(), Violation> {
        self.sender.on_ack(packets, flows, &mut self.outbox, cx)
    }

    #[inline(always)]
    pub(super) fn on_data(
        &mut self,
        mut bytes: &[u8],
        link: LinkKind,
        flows: &mut Flows<H::Socket>,
        cx: &mut Context<H>,
    ) -> Result<(), Obstacle> {
        self.receiver.acks_mut().count_packet(&cx.config.limits)?;
        match Data::take(&mut bytes).ok_or(Violation)? {
            Data::Segment { segment } => {
                self.on_ack(segment.acknowledged, flows, cx)?;
                self.receiver.on_segment(&segment, bytes, link, &mut self.outbox, cx)?;
            }
            Data::Open { flow, addrs, inbox, flow_token } => {
                if flow_token != cx.secrets.flow_token(self.identity.key.issued, flow, addrs) {
                    return Err(Obstacle::Violation);
                }
                self.is_proved |= self.identity.address == addrs.destination.ip();
                self.receiver.on_open(flow, addrs, inbox, &mut self.outbox, cx)?;
            }
            Data::EarlyOpen { flow, addrs, inbox } => {
                let ticket = self.identity.key.issued;
                self.receiver.on_early_open((ticket, flow), addrs, inbox, &mut self.outbox, cx)?;
            }
            Data::Retire { flow } => self.receiver.forget(flow, cx),
        }
        cx.receive_memory.note_received(bytes.len());
        cx.check_receive_memory();
        Ok(())
    }

    /// For flow control. Any other message is out of place here.
    pub(super) fn on_control(
        &mut self,
        control: Control,
        flows: &mut Flows<H::Socket>,
        cx: &mut Context<H>,
    ) -> Result<(), Violation> {
        let Self { sender, receiver, outbox, .. } = self;
        match control {
            Control::Stall { port } => sender.on_stall(port, flows, outbox, cx),
            Control::Unstall { port } => sender.on_unstall(port, flows, outbox, cx),
            Control::StallPorts => sender.hold_long_datagrams(true),
            Control::UnstallPorts => {
                sender.hold_long_datagrams(false);
                self.unblock(cx);
            }
            Control::Bounce { flow, packet, cause } => {
                sender.on_ack(packet.checked_sub(1).ok_or(Violation)?, flows, outbox, cx)?;
                outbox.push(Control::Noted, cx);
                sender.on_bounce(flow, cause, flows, outbox, cx);
            }
            Control::Noted => receiver.acks_mut().on_bounce_noted(outbox, cx)?,
            _ => return Err(Violation),
        }
        Ok(())
    }
}
