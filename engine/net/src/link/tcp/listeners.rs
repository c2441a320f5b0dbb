//! One listening socket for each rail.

use std::io;
use std::net::{IpAddr, SocketAddr};

use keelgram_ops::settings;
use keelgram_sys::fd::{Fork, PrivateFd};
use rustix::event::epoll::EventFlags;
use rustix::net::{self, SocketFlags, sockopt};

use super::dialer;
use crate::link::poller::Agenda;
use crate::link::ports;

const BACKLOG: i32 = 1024;

struct Listener {
    socket: PrivateFd,
    address: SocketAddr,
    token: u64,
}

#[derive(Default)]
pub struct Listeners {
    open: Vec<Listener>,
    /// Tried first, so that a rail that returns is where peers remember it.
    port: Option<u16>,
    /// Accepting failed for want of descriptors or memory, and is tried again at the next watch.
    is_paused: bool,
}

impl Listeners {
    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.open.iter().map(|listener| listener.address).collect()
    }

    pub fn set_rails(&mut self, rails: &[IpAddr], agenda: &mut Agenda) {
        let before = self.addresses();
        for gone in self.open.extract_if(.., |listener| !rails.contains(&listener.address.ip())) {
            agenda.poller.remove(&gone.socket);
        }
        for &rail in rails {
            if self.open.iter().any(|listener| listener.address.ip() == rail) {
                continue;
            }
            match self.listen(rail, agenda) {
                Ok(listener) => self.open.push(listener),
                // An IPv6 address is announced again once it has proved unique.
                Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => {}
                Err(error) => tracing::warn!("cannot listen for TCP sessions on {rail}: {error}"),
            }
        }
        self.open.sort_by_key(|open| rails.iter().position(|rail| *rail == open.address.ip()));
        if self.addresses() != before {
            agenda.note_listeners_changed();
        }
    }

    fn listen(&mut self, rail: IpAddr, agenda: &mut Agenda) -> io::Result<Listener> {
        let listen_on = |port| {
            let socket = dialer::socket(rail)?;
            // Set before the kernel picks a port, it would confine the choice to half of the range.
            sockopt::set_socket_reuseaddr(&socket, port != 0)?;
            net::bind(&socket, &SocketAddr::new(rail, port))?;
            sockopt::set_socket_reuseaddr(&socket, true)?;
            net::listen(&socket, BACKLOG)?;
            Ok(socket)
        };
        let socket = match (self.port.map(listen_on), settings::get().listen_ports.clone()) {
            (Some(Ok(socket)), _) => socket,
            (_, Some(range)) => ports::bind_within(range, listen_on)?,
            (_, None) => ports::bind_unlisted(listen_on)?,
        };
        let (address, token) = (ports::local_address(&socket)?, agenda.new_token());
        agenda.poller.add(&socket, token, EventFlags::IN)?;
        self.port.get_or_insert(address.port());
        Ok(Listener { socket, address, token })
    }

    /// The next connection at the listener that has this token, with its local address.
    pub fn accept(&mut self, token: u64, agenda: &mut Agenda) -> Option<(PrivateFd, IpAddr)> {
        let listener = self.open.iter().find(|listener| listener.token == token)?;
        let accepted =
            net::accept_with(&listener.socket, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
        match accepted.map_err(io::Error::from).and_then(|fd| PrivateFd::new(fd, Fork::Close)) {
            Ok(socket) => return Some((socket, listener.address.ip())),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(_) => {
                let _ = agenda.poller.modify(&listener.socket, token, EventFlags::empty());
                self.is_paused = true;
                agenda.watch();
            }
        }
        None
    }

    pub fn resume(&mut self, agenda: &Agenda) {
        if std::mem::take(&mut self.is_paused) {
            for listener in &self.open {
                let _ = agenda.poller.modify(&listener.socket, listener.token, EventFlags::IN);
            }
        }
    }
}
