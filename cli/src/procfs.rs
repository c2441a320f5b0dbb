//! What `/proc` says of processes and of the kernel's UDP sockets.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UdpSocket {
    pub local: SocketAddr,
    pub peer: Option<SocketAddr>,
    /// Since the socket was made. Nearly always for want of room in its receive buffer.
    pub drops: u64,
}

impl UdpSocket {
    /// The port to list for this socket. A client's own changes with each run.
    pub fn service_port(&self) -> u16 {
        self.peer.unwrap_or(self.local).port()
    }
}

pub fn directory(pid: u32) -> PathBuf {
    format!("/proc/{pid}").into()
}

pub fn process_ids() -> Vec<u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// By inode, those in the network namespace of the process that has this directory in `/proc`.
pub fn udp_sockets(process: &Path) -> HashMap<u64, UdpSocket> {
    let read = |table| fs::read_to_string(process.join(table)).unwrap_or_default();
    ["net/udp", "net/udp6"].map(read).iter().flat_map(|it| it.lines()).filter_map(row).collect()
}

/// The inodes of a process's sockets, if the caller may inspect it.
pub fn sockets_of(pid: u32) -> impl Iterator<Item = u64> {
    fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().filter_map(|entry| {
        let target = fs::read_link(entry.ok()?.path()).ok()?;
        target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    })
}

pub fn command_line(pid: u32) -> Vec<String> {
    let bytes = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).trim_end_matches('\0').split('\0').map(Into::into).collect()
}

/// The variables that a process started with, unless it has written over them.
pub fn environment(pid: u32) -> Vec<(OsString, OsString)> {
    let bytes = fs::read(directory(pid).join("environ")).unwrap_or_default();
    let variable = |entry: &[u8]| {
        let mut parts = entry.splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
        Some((parts.next()?.into(), parts.next()?.into()))
    };
    bytes.split(|&byte| byte == 0).filter_map(variable).collect()
}

fn row(line: &str) -> Option<(u64, UdpSocket)> {
    let columns: Vec<_> = line.split_whitespace().collect();
    let [_, local, peer, _, _, _, _, _, _, inode, _, _, drops] = columns[..] else { return None };
    let peer = Some(address(peer)?).filter(|peer| peer.port() != 0);
    Some((
        inode.parse().ok()?,
        UdpSocket { local: address(local)?, peer, drops: drops.parse().ok()? },
    ))
}

/// The kernel prints an address as 32-bit words in its own byte order.
fn address(text: &str) -> Option<SocketAddr> {
    let (ip, port) = text.split_once(':')?;
    let bytes = u128::from_str_radix(ip, 16).ok()?.to_be_bytes();
    let words = bytes.as_chunks().0.iter().map(|&word| u32::from_be_bytes(word).to_ne_bytes());
    let octets: [u8; 16] = words.flatten().collect::<Vec<_>>().try_into().ok()?;
    let ip = if ip.len() == 8 { IpAddr::from(*octets.last_chunk::<4>()?) } else { octets.into() };
    Some(SocketAddr::new(ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}
