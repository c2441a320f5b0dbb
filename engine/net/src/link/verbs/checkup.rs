//! Tries a device as a session would use it, by connecting it to itself.

use std::io::IoSlice;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::VerbsLink;
use super::access::Access;
use super::framing::MAX_PACKET_BYTES;
use super::manager::VerbsManager;
use crate::link::{ChannelId, Event, Link, Transport};

const PATIENCE: Duration = Duration::from_secs(5);
const NAP: Duration = Duration::from_micros(200);
const ACKNOWLEDGEMENT: u64 = 1;

/// What came of trying the port that has one of the host's addresses.
#[derive(Clone, Debug)]
pub struct Checkup {
    pub device: String,
    pub port: u8,
    pub address: IpAddr,
    pub outcome: Result<Granted, String>,
}

/// What a channel got from its device, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Granted {
    pub mtu: usize,
    pub inline_bytes: usize,
}

/// Tries each active port that has one of `addresses`. Nothing leaves the adapter. Also returns the
/// reason that some or all of them could not be listened on, if there is one.
pub fn check_ports(addresses: &[IpAddr]) -> (Vec<Checkup>, Option<String>) {
    let mut link = match VerbsLink::new() {
        Ok(link) => link,
        Err(error) => return (Vec::new(), Some(error.to_string())),
    };
    let listen =
        |manager: &mut VerbsManager, link: Access<'_>| manager.listen_quietly(addresses, link);
    let complaint = link.manage(&mut |_| {}, listen).flatten();
    let mut checkups: Vec<Checkup> = Vec::new();
    for (listener, attachment) in link.listeners.clone() {
        let device = link.manager.as_ref().and_then(|it| it.adapters.device(attachment.adapter));
        let Some(device) = device else { continue };
        let (device, port, address) = (device.name.clone(), attachment.port, attachment.address);
        if checkups.iter().all(|known| (&known.device, known.port) != (&device, port)) {
            let channel = link.connect(address, listener, &[]).map_err(|error| error.to_string());
            let outcome = channel.and_then(|channel| exchange(&mut link, channel));
            checkups.push(Checkup { device, port, address, outcome });
        }
    }
    (checkups, complaint)
}

/// Sends the longest packet from `caller` to its other end, and an acknowledgement back.
fn exchange(link: &mut VerbsLink, caller: ChannelId) -> Result<Granted, String> {
    let packet: Vec<u8> = (0..MAX_PACKET_BYTES).map(|at| (at % 251) as u8).collect();
    let (start, mut step) = (Instant::now(), "connecting");
    take_last_failure(link);
    while start.elapsed() < PATIENCE {
        let (mut request, mut is_writable, mut arrival, mut end) = (None, false, None, None);
        link.service(Instant::now(), &mut |event| match event {
            Event::Requested { channel, local, peer, .. } if local == peer => {
                request = Some(channel)
            }
            Event::Established { channel, .. } | Event::Writable { channel } => {
                is_writable |= channel == caller;
            }
            Event::Packet { channel, bytes } => arrival = Some((channel, bytes == packet)),
            Event::Acknowledged { value: ACKNOWLEDGEMENT, .. } => end = Some(true),
            Event::Ended { channel, .. } if channel == caller => end = Some(false),
            _ => {}
        });
        request.inspect(|channel| link.accept(*channel, &[]));
        if is_writable {
            step = "sending";
            link.poll_acks(caller, true);
            // If it is busy, it will say when it is writable.
            let _ = link.send(caller, &[IoSlice::new(&packet)]);
        }
        match (arrival, end) {
            (Some((_, false)), _) => return Err("a packet arrived damaged".into()),
            (_, Some(true)) => return granted(link, caller).ok_or("the channel closed".into()),
            (_, Some(false)) => {
                let cause = take_last_failure(link).unwrap_or("the path failed".into());
                return Err(format!("{cause}, while {step}"));
            }
            (Some((callee, true)), None) => {
                step = "writing to remote memory";
                link.acknowledge(callee, ACKNOWLEDGEMENT);
            }
            (None, None) => {}
        }
        link.flush();
        std::thread::sleep(NAP);
    }
    Err(format!("no answer in {} s, while {step}", PATIENCE.as_secs()))
}

fn take_last_failure(link: &mut VerbsLink) -> Option<String> {
    link.manager.as_mut()?.connections.take_last_failure()
}

fn granted(link: &mut VerbsLink, channel: ChannelId) -> Option<Granted> {
    let (endpoints, _, key) = link.locate(channel)?;
    let endpoint = endpoints.get(key)?;
    Some(Granted {
        mtu: endpoint.mtu(),
        inline_bytes: endpoint.queue_pair().shape().inline_bytes as usize,
    })
}
