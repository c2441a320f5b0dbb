//! Sockets in runtimes of their own. Two runtimes know as little of each other as two processes do.

use std::io::{IoSlice, IoSliceMut};
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use keelgram_sys::clock::Tick;
use keelgram_sys::raw::{self, Incoming, Outgoing};
use keelgram_sys::{Errno, Result, sockaddr};
use libc::{MSG_DONTWAIT, MSG_PEEK, POLLIN};

use crate::door::DoorName;
use crate::handover::SocketFds;
use crate::rds::Rds;
use crate::udp::{Changes, Receives, Udp};
use crate::wait::Trigger;
use crate::{Runtime, Sent, Socket, handover};

fn runtime() -> &'static Runtime {
    Box::leak(Box::new(Runtime::new()))
}

fn encode(address: SocketAddr) -> Vec<u8> {
    let mut name = [0; sockaddr::V6_BYTES];
    let length = sockaddr::encode(address, &mut name);
    name[..length].to_vec()
}

struct End {
    socket: Arc<Socket>,
    fd: OwnedFd,
}

impl End {
    fn rds(runtime: &'static Runtime) -> Self {
        let (socket, fd) = Rds::create(runtime, false, true).unwrap();
        socket.rds().unwrap().bind(fd, &encode(([127, 0, 0, 1], 0).into())).unwrap();
        socket.options().set_receive_timeout(Some(Duration::from_secs(20)));
        // SAFETY: `create` has just opened it.
        Self { socket, fd: unsafe { OwnedFd::from_raw_fd(fd) } }
    }

    fn udp(runtime: &'static Runtime) -> Self {
        let fd = OwnedFd::from(UdpSocket::bind("127.0.0.1:0").unwrap());
        let (number, changes) = (fd.as_raw_fd(), Changes::UNKNOWN);
        let cookie = raw::cookie(number).unwrap();
        Self { socket: Udp::attach(runtime, number, cookie, changes, Receives::Later).unwrap(), fd }
    }

    fn fd(&self) -> RawFd {
        self.fd.as_raw_fd()
    }

    fn address(&self) -> SocketAddr {
        self.socket.names().local.unwrap()
    }

    fn send(&self, to: &Self, payload: &[u8]) -> Result<Sent> {
        let (name, parts) = (encode(to.address()), &[IoSlice::new(payload)]);
        let message = Outgoing { name: Some(&name), parts, control: &[], flags: MSG_DONTWAIT };
        self.socket.send(self.fd(), &message, Tick::now())
    }

    fn receive(&self, flags: i32) -> Result<Vec<u8>> {
        let mut buffer = vec![0; 2000];
        let parts = &mut [IoSliceMut::new(&mut buffer)];
        let room = &mut Incoming { name: &mut [], parts, control: &mut [], flags };
        let bytes = self.socket.receive(self.fd(), room, Tick::now())?.bytes;
        Ok(buffer[..bytes].to_vec())
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.socket.descriptors().release(self.fd(), || ());
    }
}

#[test]
fn a_stranger_comes_by_the_door_and_is_then_granted_the_inbox() {
    let (here, there) = (runtime(), runtime());
    let (sender, receiver) = (End::rds(here), End::rds(there));
    let door = DoorName::Rds(receiver.address());
    assert!(here.registry().by_door(door).is_none());
    for number in 0..50 {
        assert_eq!(sender.send(&receiver, &[number]), Ok(Sent::Routed(1)));
        assert_eq!(receiver.receive(0), Ok(vec![number]));
    }
    assert!(here.mapped_inboxes().find(here, door, Tick::now()).is_some());
}

#[test]
fn a_peek_shows_what_the_next_read_takes() {
    let end = End::rds(runtime());
    end.send(&end, b"first").and(end.send(&end, b"second")).unwrap();
    let read = [MSG_PEEK, 0, 0].map(|flags| end.receive(flags).unwrap());
    assert_eq!(read, [&b"first"[..], b"first", b"second"]);
    assert_eq!(end.receive(MSG_DONTWAIT), Err(Errno::AGAIN));
}

#[test]
fn an_armed_doorbell_is_readable_exactly_while_there_is_input() {
    let end = End::rds(runtime());
    let waiter = end.socket.waiter();
    let is_notified = || raw::events_now(waiter.sources(end.fd(), POLLIN).doorbell.fd, POLLIN) != 0;
    let arm = || waiter.arm(Trigger::Level { was_notified: is_notified() });
    assert!(arm() && !is_notified() && waiter.take_events() & POLLIN == 0);
    end.send(&end, b"x").unwrap();
    assert!(is_notified() && !arm() && is_notified() && waiter.take_events() & POLLIN != 0);
    end.receive(0).unwrap();
    assert!(arm() && !is_notified());
}

#[test]
fn a_refused_sender_is_told_once_that_the_congestion_has_passed() {
    let runtime = runtime();
    let (sender, receiver) = (End::rds(runtime), End::rds(runtime));
    receiver.socket.inbox().set_quota(4000);
    let accepted = (0..100).take_while(|_| sender.send(&receiver, &[0; 1000]).is_ok()).count();
    assert_eq!((accepted, sender.send(&receiver, b"")), (5, Err(Errno::NOBUFS)));
    let news = || {
        sender.socket.waiter().review();
        sender.socket.waiter().take_events() & POLLIN != 0
    };
    assert!(!news());
    (0..accepted).for_each(|_| drop(receiver.receive(0).unwrap()));
    assert_eq!([news(), news()], [true, false]);
}

#[test]
fn a_parcel_brings_the_queue_and_the_options() {
    let old = End::rds(runtime());
    old.send(&old, b"kept").unwrap();
    old.socket.options().set_nonblocking(true);
    let (parcel, fd) = (old.socket.handover().pack().unwrap(), old.fd.try_clone().unwrap());
    assert!(handover::is_parcel(parcel.as_raw_fd()));
    let socket = SocketFds::unpack(parcel.as_raw_fd()).unwrap().install(runtime(), fd.as_raw_fd());
    let new = End { socket, fd };
    assert_eq!([new.receive(0), new.receive(0)], [Ok(b"kept".to_vec()), Err(Errno::AGAIN)]);
}

#[test]
fn only_the_last_close_ends_a_socket() {
    let runtime = runtime();
    let end = End::udp(runtime);
    let (cookie, twin) = (end.socket.cookie(), end.fd.try_clone().unwrap());
    end.socket.descriptors().add(twin.as_raw_fd());
    end.socket.descriptors().release(twin.as_raw_fd(), || ());
    assert!(runtime.registry().by_cookie(cookie).is_some());
    drop(end);
    assert!(runtime.registry().by_cookie(cookie).is_none());
}

#[test]
fn an_inbox_is_used_again_unless_a_child_could_have_it() {
    let runtime = runtime();
    let (first, second) = (End::udp(runtime), End::udp(runtime));
    let inboxes = [&first, &second].map(|end| Arc::downgrade(end.socket.inbox()));
    drop(first);
    assert!(inboxes[0].upgrade().is_some());
    drop(runtime.freeze());
    drop(second);
    assert!(inboxes.iter().all(|inbox| inbox.upgrade().is_none()));
}

#[test]
fn options_reach_the_shared_state() {
    let end = End::udp(runtime());
    let state = end.socket.inbox().state();
    let before = state.revision();
    raw::set_option(end.fd(), libc::SOL_IP, libc::IP_TTL, &7).unwrap();
    end.socket.options().refresh(end.fd(), Changes::by_option(libc::SOL_IP, libc::IP_TTL));
    assert_eq!((state.ttl(), state.receive_timeout()), (7, None));
    assert_ne!(state.revision(), before);
}
