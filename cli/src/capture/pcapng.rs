//! Datagrams as the IP packets that kernel UDP would have made of them, in a pcapng file.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use etherparse::{IpDscp, IpEcn, IpNumber, Ipv4Header, Ipv6Header, UdpHeader};
use keelgram_proto::{Envelope, Kind, MAX_UDP_BYTES};
use keelgram_sys::{clock, sockaddr};
use pcap_file::DataLink;
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::EnhancedPacketBlock;
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption, InterfaceTsResolution,
};
use pcap_file::pcapng::blocks::interface_statistics::{
    InterfaceStatisticsBlock, InterfaceStatisticsOption,
};

use super::timeline::Datagram;

/// The two have separate port spaces, so each gets an interface.
const INTERFACES: [&str; 2] = ["udp", "rds"];

pub struct Pcapng {
    writer: PcapNgWriter<BufWriter<File>>,
    written: u64,
    most: u64,
}

impl Pcapng {
    pub fn new(file: File, most: u64) -> Result<Self> {
        let mut writer = PcapNgWriter::new(BufWriter::with_capacity(1 << 16, file))?;
        for name in INTERFACES {
            let options = vec![
                InterfaceDescriptionOption::IfName(name.into()),
                InterfaceDescriptionOption::IfTsResol(InterfaceTsResolution::NANO),
            ];
            // libpcap takes several interfaces only of a link type whose number it never changes,
            // which rules out the one for bare IP.
            let linktype = DataLink::NULL;
            writer.write_pcapng_block(InterfaceDescriptionBlock {
                linktype,
                snaplen: 0,
                options,
            })?;
        }
        writer.get_mut().flush()?;
        Ok(Self { writer, written: 0, most })
    }

    pub fn is_full(&self) -> bool {
        self.written == self.most
    }

    /// Leaves the file whole, for a reader that follows it.
    pub fn write(&mut self, datagrams: impl Iterator<Item = Datagram>) -> Result<()> {
        for Datagram { seen, payload } in datagrams {
            let step = if seen.segment_bytes == 0 { usize::MAX } else { seen.segment_bytes.into() };
            for start in (0..payload.len().max(1)).step_by(step) {
                if self.is_full() {
                    break;
                }
                let bytes = step.min(seen.bytes - start);
                let copied = &payload[start..payload.len().min(start + bytes)];
                let (data, left_out) = packet(&seen.envelope, bytes, copied)?;
                self.writer.write_pcapng_block(EnhancedPacketBlock {
                    interface_id: (seen.envelope.kind == Kind::Rds).into(),
                    timestamp: Duration::from_nanos(seen.time),
                    original_len: (data.len() + left_out).try_into().unwrap_or(u32::MAX),
                    data: data.into(),
                    options: Vec::new(),
                })?;
                self.written += 1;
            }
        }
        Ok(self.writer.get_mut().flush()?)
    }

    /// Returns how many packets were written.
    pub fn finish(mut self, missed: u64) -> Result<u64> {
        self.writer.write_pcapng_block(InterfaceStatisticsBlock {
            interface_id: 0,
            timestamp: Duration::from_nanos(clock::wall_time()),
            options: vec![InterfaceStatisticsOption::IsbIfDrop(missed)],
        })?;
        self.writer.get_mut().flush()?;
        Ok(self.written)
    }
}

/// The frame for a payload of `bytes` that starts with `copied`, and how much of that it leaves out.
fn packet(envelope: &Envelope, bytes: usize, copied: &[u8]) -> Result<(Vec<u8>, usize)> {
    // The loopback link type has BSD's numbers for the address families.
    const IPV4: u32 = 2;
    const IPV6: u32 = 24;
    let Envelope { source, destination, tos, ttl, .. } = *envelope;
    let ip_header_bytes = if source.is_ipv4() { Ipv4Header::MIN_LEN } else { 0 };
    let stated = bytes.min(MAX_UDP_BYTES - ip_header_bytes);
    let payload = &copied[..copied.len().min(stated)];
    let mut udp = UdpHeader::without_ipv4_checksum(source.port(), destination.port(), stated)?;
    let mut frame = Vec::with_capacity(64 + payload.len());
    let checksum = if let (IpAddr::V4(from), IpAddr::V4(to)) = (source.ip(), destination.ip()) {
        let mut ip = Ipv4Header::new(udp.length, ttl, IpNumber::UDP, from.octets(), to.octets())?;
        (ip.dscp, ip.ecn) = (IpDscp::try_new(tos >> 2)?, IpEcn::try_new(tos & 3)?);
        frame.extend(IPV4.to_le_bytes());
        ip.write(&mut frame)?;
        udp.calc_checksum_ipv4(&ip, payload)?
    } else {
        let ip = Ipv6Header {
            traffic_class: tos,
            payload_length: udp.length,
            next_header: IpNumber::UDP,
            hop_limit: ttl,
            source: sockaddr::octets(source.ip()),
            destination: sockaddr::octets(destination.ip()),
            ..Ipv6Header::default()
        };
        frame.extend(IPV6.to_le_bytes());
        ip.write(&mut frame)?;
        udp.calc_checksum_ipv6(&ip, payload)?
    };
    udp.checksum = if payload.len() == stated { checksum } else { 0 };
    frame.extend(udp.to_bytes());
    frame.extend(payload);
    Ok((frame, bytes - payload.len()))
}
