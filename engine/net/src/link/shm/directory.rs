//! The directory in which engines find each other. Each has a Unix socket there, named by its id.
//!
//! An id is random, and is told to nobody until its socket exists, so no one can take the name first.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use keelgram_sys::Errno;
use keelgram_sys::fd::{self, Fork, PrivateFd};
use rustix::fs::{self, Dir, Mode, OFlags};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

const PREFIX: &str = "keelgram-";
const BACKLOG: i32 = 1024;
/// How many sockets a new engine tests for having been left by a process that was killed.
const SWEEP: usize = 8;
const SOCKET_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

#[derive(Clone, Copy)]
pub struct Directory(&'static Path);

/// An engine's socket, which leaves the directory when this is dropped.
pub struct Listener {
    socket: PrivateFd,
    path: PathBuf,
}

impl Directory {
    pub fn new(path: &'static Path) -> Self {
        Self(path)
    }

    /// Whoever could replace another's socket could read that engine's sessions.
    pub fn check(self) -> io::Result<()> {
        let mode = Mode::from_raw_mode(fs::stat(self.0)?.st_mode);
        if mode.intersects(Mode::WGRP | Mode::WOTH) && !mode.contains(Mode::SVTX) {
            return Err(io::Error::other(
                "other users could replace its sockets; run chmod +t on it",
            ));
        }
        Ok(())
    }

    pub fn has(self, engine: u64) -> bool {
        fs::lstat(self.socket_of(engine)).is_ok() && self.check().is_ok()
    }

    pub fn connect(self, engine: u64) -> Result<OwnedFd, Errno> {
        let socket = new_socket()?;
        net::connect(&socket, &SocketAddrUnix::new(self.socket_of(engine))?)?;
        Ok(socket)
    }

    pub fn listen(self, engine: u64) -> io::Result<Listener> {
        self.check()?;
        self.sweep(engine)?;
        // Under its final name it must never refuse a connection, or another's sweep would take it.
        let (socket, path) = (PrivateFd::new(new_socket()?, Fork::Close)?, self.socket_of(engine));
        let draft = path.with_extension("new");
        net::bind(&socket, &SocketAddrUnix::new(&draft)?)?;
        let mut listener = Listener { socket, path: draft };
        net::listen(&listener, BACKLOG)?;
        fs::chmod(&listener.path, Mode::from_raw_mode(0o666))?;
        fs::rename(&listener.path, &path)?;
        listener.path = path;
        Ok(listener)
    }

    /// Engines test different sockets, those whose ids are nearest their own.
    fn sweep(self, own: u64) -> io::Result<()> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let entries = Dir::new(fd::despite_limit(|| fs::open(self.0, flags, Mode::empty()))?)?;
        let id = |name: &str| u64::from_str_radix(name.strip_prefix(PREFIX)?, 16).ok();
        let mut engines: Vec<u64> = entries
            .map_while(Result::ok)
            .filter_map(|it| id(it.file_name().to_str().ok()?))
            .collect();
        engines.sort_unstable_by_key(|engine| engine ^ own);
        for engine in engines.into_iter().take(SWEEP) {
            if matches!(self.connect(engine), Err(Errno::CONNREFUSED)) {
                let _ = fs::unlink(self.socket_of(engine));
            }
        }
        Ok(())
    }

    fn socket_of(self, engine: u64) -> PathBuf {
        self.0.join(format!("{PREFIX}{engine:016x}"))
    }
}

impl Listener {
    pub fn accept(&self) -> Result<OwnedFd, Errno> {
        fd::despite_limit(|| net::accept_with(self, SOCKET_FLAGS))
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::unlink(&self.path);
    }
}

fn new_socket() -> Result<OwnedFd, Errno> {
    fd::despite_limit(|| {
        net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SOCKET_FLAGS, None)
    })
}
