//! An epoll that survives `exec`. The kernel keeps its tagged entries, so the next program needs to
//! know what the tags stand for.

use std::os::fd::RawFd;
use std::sync::Arc;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::member::{Interest, Member, Registration};
use super::{Epoll, key, mark_routed};
use crate::fd::files::STRUCTURE;
use crate::fd::table::Use;
use crate::fd::{files, table};

const FORMAT: &[u8] = b"KGepoll\x01";

/// One registration.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct Row {
    epoll_fd: RawFd,
    index: u32,
    serial: u8,
    part: u8,
    fd: RawFd,
    events: u32,
    data: u64,
}

/// `None` if no epoll that `survives` holds a routed socket.
pub fn describe(survives: impl Fn(RawFd) -> bool) -> Option<Vec<u8>> {
    let mut note = FORMAT.to_vec();
    let is_wanted = |fd| table::usage(fd) == Use::RoutedEpoll && survives(fd);
    for (epoll_fd, owner) in files::all().filter(|&(fd, _)| is_wanted(fd)) {
        let Some(epoll) = &owner.epoll else { continue };
        let mut state = epoll.state.lock();
        state.is_shared = true;
        for (index, member) in (0..).zip(&state.members) {
            let Some(member) = member else { continue };
            for &Registration { fd, part, interest, .. } in &member.registrations {
                let Interest { events, data } = interest;
                let row = Row { epoll_fd, index, serial: member.serial(), part, fd, events, data };
                note.extend(row.as_bytes());
            }
        }
    }
    (note.len() > FORMAT.len()).then_some(note)
}

/// Call once the inherited sockets are in the table.
pub fn restore(note: &[u8]) {
    let rows = note.strip_prefix(FORMAT).and_then(|rows| <[Row]>::ref_from_bytes(rows).ok());
    for row in rows.unwrap_or_default() {
        if table::usage(row.epoll_fd) == Use::Foreign {
            files::add_epoll(row.epoll_fd);
        }
        restore_row(row);
    }
}

fn restore_row(row: &Row) -> Option<()> {
    let _structure = STRUCTURE.lock();
    let owner = table::file(row.epoll_fd)?;
    let (epoll, site) = Epoll::of(&owner)?;
    // Even the entries of a socket that did not survive must be kept from the program.
    mark_routed(&owner);
    epoll.begin_in_child();
    let file = table::file(row.fd)?;
    let mut state = epoll.state.lock();
    let index = row.index as usize;
    if state.members.len() <= index {
        state.members.resize_with(index + 1, || None);
    }
    if state.indices.insert(key(&file), index).is_none() {
        file.record.lock().watchers.push(Arc::downgrade(&owner));
    }
    let member = state.members[index]
        .get_or_insert_with(|| Member::new(index, row.serial, file.socket.get().cloned()));
    let interest = Interest { events: row.events, data: row.data };
    member.registrations.push(Registration::new(row.fd, row.part, interest));
    member.synchronise(site);
    state.heat(index);
    Some(())
}
