//! `epoll` over routed sockets.
//!
//! The program's own epoll stays in charge. For a routed socket it holds the kernel socket, the doorbell
//! and the door, each under a tag that the wait turns back into the program's event. So a thread that
//! is already asleep wakes, and nesting and `EPOLLEXCLUSIVE` work.

pub mod exec;
mod member;
mod seen;
mod wait;

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use keelgram_socket::wait::KernelPollSkip;
use keelgram_socket::{Runtime, ShardSet, Socket};
use keelgram_sys::fork_lock::ForkLock;
use keelgram_sys::lock::Freeze;
use keelgram_sys::{Errno, Result, fd, process};
use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, epoll_event};
use member::{Interest, Member, Site, control};
use rustix::event::{EventfdFlags, eventfd};
use seen::Seen;

use crate::fd::files::{File, STRUCTURE};
use crate::fd::table::Use;
use crate::fd::{files, table};

#[derive(Default)]
pub struct Epoll {
    state: ForkLock<State>,
    /// It is itself waited on, by something that runs no hook of ours first.
    is_nested: AtomicBool,
}

#[derive(Default)]
struct State {
    /// By index, which is part of each tag.
    members: Vec<Option<Member>>,
    free: Vec<usize>,
    /// By the address of the socket's `File`.
    indices: BTreeMap<usize, usize>,
    /// Members that a wait looks at directly. The others have their doorbells armed.
    hot: Vec<usize>,
    /// Closed here, but perhaps still of use to a process that shares this epoll.
    departed: Vec<Member>,
    last_serial: u8,
    is_shared: bool,
    /// The process from which this one inherited the epoll, until the first wait.
    inherited_from: Option<u32>,
    /// Has every member's shard, for as long as the process's count of transfers is this.
    shards: (ShardSet, usize),
    sleepers: u32,
    kernel_skip: KernelPollSkip,
    round: u64,
    /// The last wait ran out of room, so the side that went second goes first.
    inboxes_go_first: bool,
}

fn key(file: &File) -> usize {
    std::ptr::from_ref(file) as usize
}

impl Epoll {
    /// `epoll_ctl` for a UDP or RDS socket.
    pub fn control(epoll_fd: RawFd, operation: c_int, fd: RawFd, event: epoll_event) -> Result<()> {
        if table::usage(epoll_fd) == Use::Foreign {
            // It was inherited or made where no hook saw, if it is an epoll at all.
            rustix::io::fcntl_getfd(fd::borrow(epoll_fd))?;
            let outsider = fd::despite_limit(|| eventfd(0, EventfdFlags::CLOEXEC))?;
            if let Err(error @ (Errno::BADF | Errno::INVAL)) =
                control(epoll_fd, EPOLL_CTL_DEL, outsider.as_raw_fd(), 0, 0)
            {
                return Err(error);
            }
            files::add_epoll(epoll_fd);
        }
        let _structure = STRUCTURE.lock();
        let (Some(owner), Some(file)) = (table::file(epoll_fd), table::file(fd)) else {
            return Err(Errno::BADF);
        };
        let epoll = owner.epoll.as_ref().ok_or(Errno::INVAL)?;
        let site = Site { epoll_fd, is_nested: epoll.is_nested.load(Relaxed) };
        if file.socket.get().is_some() {
            mark_routed(&owner);
        }
        let mut state = epoll.state.lock();
        state.kernel_skip = KernelPollSkip::NEW;
        state.bury_departed(epoll_fd);
        let is_new = !state.indices.contains_key(&key(&file));
        let index = state.member_for(&file);
        let member = state.members[index].as_mut().ok_or(Errno::NOENT)?;
        let interest = Interest { events: event.events, data: event.u64 };
        let result = match operation {
            EPOLL_CTL_ADD | EPOLL_CTL_MOD => member.register(site, operation, fd, interest),
            EPOLL_CTL_DEL => member.unregister(site, fd),
            _ => Err(Errno::INVAL),
        };
        let watchers = &mut file.record.lock().watchers;
        if member.is_empty() {
            state.remove(&file);
            watchers.retain(|watcher| {
                watcher.strong_count() > 0 && watcher.as_ptr() != Arc::as_ptr(&owner)
            });
        } else {
            state.heat(index);
            watchers.extend(is_new.then(|| Arc::downgrade(&owner)));
        }
        result
    }

    /// A socket in this epoll has just become routed. Call under `STRUCTURE`.
    pub fn take_over(owner: &File, file: &File, socket: &Arc<Socket>) {
        let Some((epoll, site)) = Self::of(owner) else { return };
        mark_routed(owner);
        let mut state = epoll.state.lock();
        if let Some(&index) = state.indices.get(&key(file)) {
            state.members[index].iter_mut().for_each(|member| member.take_over(site, socket));
            state.heat(index);
        }
    }

    /// This process has closed its last descriptor for the socket. Call under `STRUCTURE`.
    pub fn forget_socket(owner: &File, file: &File) {
        let Some((epoll, site)) = Self::of(owner) else { return };
        let mut state = epoll.state.lock();
        let member = state.remove(file);
        state.departed.extend(member);
        if !state.is_shared {
            state.bury_departed(site.epoll_fd);
        }
    }

    /// The epoll is in another epoll, or in a `poll`.
    pub fn note_nested(epoll_fd: RawFd) {
        let Some(owner) = table::file(epoll_fd) else { return };
        let Some(epoll) = &owner.epoll else { return };
        let mut state = epoll.state.lock();
        state.bury_departed(epoll_fd);
        if !epoll.is_nested.swap(true, Relaxed) {
            let site = Site { epoll_fd, is_nested: true };
            state.members.iter_mut().flatten().for_each(|member| member.synchronise(site));
        }
    }

    /// Wakes the threads that sleep on it.
    pub fn wake(&self) {
        self.state.lock().sockets().for_each(|socket| socket.waiter().wake());
    }

    /// One of the library's descriptors has a new number, and for the moment its old one too.
    pub fn renumber(&self, epoll_fd: RawFd, old: RawFd, new: RawFd) {
        let State { members, departed, .. } = &mut *self.state.lock();
        members.iter_mut().flatten().chain(departed).for_each(|it| it.renumber(epoll_fd, old, new));
    }

    /// Leaves in the kernel only what the program asked for, and returns that for routed sockets.
    pub fn hand_back(&self, epoll_fd: RawFd) -> Vec<(RawFd, epoll_event)> {
        let mut state = std::mem::take(&mut *self.state.lock());
        if state.is_shared && state.inherited_from.is_some() {
            // This process has never waited on it, and the entries are its parent's.
            return Vec::new();
        }
        state.bury_departed(epoll_fd);
        state.members.into_iter().flatten().flat_map(|member| member.hand_back(epoll_fd)).collect()
    }

    fn of(owner: &File) -> Option<(&Self, Site)> {
        let epoll = owner.epoll.as_deref()?;
        let epoll_fd = *owner.record.lock().descriptors.first()?;
        Some((epoll, Site { epoll_fd, is_nested: epoll.is_nested.load(Relaxed) }))
    }

    pub fn before_fork(&self) -> &impl Freeze {
        let mut state = self.state.lock();
        state.is_shared = true;
        // Failing that, both processes may be told of one edge.
        let _ = Seen::share(state.members.iter_mut().flatten().flat_map(Member::shared_state));
        self.state.freezable()
    }

    pub fn fork_lock(&self) -> &impl Freeze {
        self.state.freezable()
    }

    pub fn begin_in_child(&self) {
        let mut state = self.state.lock();
        (state.sleepers, state.is_shared) = (0, true);
        state.inherited_from = rustix::process::getppid().map(|parent| parent.as_raw_pid() as u32);
    }
}

fn mark_routed(owner: &File) {
    owner.record.lock().descriptors.iter().for_each(|&fd| table::set_usage(fd, Use::RoutedEpoll));
}

impl State {
    fn member_for(&mut self, file: &File) -> usize {
        *self.indices.entry(key(file)).or_insert_with(|| {
            let index = self.free.pop().unwrap_or_else(|| {
                self.members.push(None);
                self.members.len() - 1
            });
            self.last_serial = self.last_serial.wrapping_add(1);
            self.members[index] =
                Some(Member::new(index, self.last_serial, file.socket.get().cloned()));
            index
        })
    }

    fn remove(&mut self, file: &File) -> Option<Member> {
        let index = self.indices.remove(&key(file))?;
        self.free.push(index);
        self.hot.retain(|&hot| hot != index);
        self.members[index].take()
    }

    fn heat(&mut self, index: usize) {
        let Some(member) = &mut self.members[index] else { return };
        if member.heat() {
            self.hot.push(index);
        }
        self.shards.0 = member.socket().map_or(self.shards.0, |it| self.shards.0.with(it.shard()));
    }

    #[inline(always)]
    fn shards(&mut self) -> ShardSet {
        let transfers = Runtime::get().shard_transfers();
        if self.shards.1 != transfers {
            let all = self.sockets().fold(ShardSet::NONE, |all, socket| all.with(socket.shard()));
            self.shards = (all, transfers);
        }
        self.shards.0
    }

    /// Bells and doors outlive the socket, so their entries must be deleted. This waits until the
    /// process shows that it uses the epoll: a child that closes everything must leave it alone.
    fn bury_departed(&mut self, epoll_fd: RawFd) {
        self.departed.drain(..).for_each(|member| member.withdraw(epoll_fd));
    }

    fn sockets(&self) -> impl Iterator<Item = &Arc<Socket>> {
        self.members.iter().flatten().filter_map(Member::socket)
    }

    /// If the parent lives, either process may be woken for a datagram while the other sleeps on.
    fn share_with_parent(&mut self) {
        if self.inherited_from.take().is_some_and(|parent| parent > 1 && !process::is_gone(parent))
        {
            self.sockets().for_each(|socket| socket.waiter().mirror_input());
        }
    }
}
