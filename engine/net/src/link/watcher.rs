//! The kernel's announcements of interfaces, addresses and devices.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use keelgram_sys::fd::{Fork, PrivateFd};
use rustix::io::Errno;
use rustix::net::netlink::{KOBJECT_UEVENT, SocketAddrNetlink};
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SocketFlags, SocketType};

/// Turns readable when the kernel announces a change. The announcement is only a reason to look.
pub struct Watcher(PrivateFd);

impl Watcher {
    /// Watches interfaces and addresses. Make it before reading them, to miss nothing.
    pub fn new() -> io::Result<Self> {
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        Self::subscribe(None, groups as u32)
    }

    /// Watches devices of every kind come and go.
    pub(super) fn for_devices() -> io::Result<Self> {
        const FROM_THE_KERNEL: u32 = 1;
        Self::subscribe(Some(KOBJECT_UEVENT), FROM_THE_KERNEL)
    }

    fn subscribe(protocol: Option<Protocol>, groups: u32) -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, protocol)?;
        // Port 0 would take the process id, which programs bind their own netlink sockets to.
        let mut port = [0; 4];
        rustix::rand::getrandom(&mut port, rustix::rand::GetRandomFlags::empty())?;
        net::bind(&socket, &SocketAddrNetlink::new(u32::from_ne_bytes(port) | 1 << 30, groups))?;
        Ok(Self(PrivateFd::new(socket, Fork::Close)?))
    }

    /// Whether anything was announced since the last call.
    pub fn changed(&self) -> bool {
        self.announced(|_| true)
    }

    /// Whether a message since the last call began with something that `matters`.
    pub(super) fn announced(&self, matters: impl Fn(&[u8]) -> bool) -> bool {
        let mut message = [0; 512];
        let mut found = false;
        loop {
            match net::recv(&self.0, &mut message, RecvFlags::DONTWAIT) {
                Ok((length, _)) => found |= matters(&message[..length]),
                Err(Errno::NOBUFS) => found = true,
                Err(_) => return found,
            }
        }
    }
}

impl AsFd for Watcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
