//! One row for each member of a feed, for `keelgram stat`. The statistics page has a fixed size, so
//! these have a file of their own, which only a process with a feed or a member makes.

use std::ffi::CStr;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use keelgram_sys::fd::{Fork, PrivateFd};
use keelgram_sys::memory::{self, Mapping};
use keelgram_sys::{Result, sockaddr};
use rustix::fs::OFlags;
use rustix::mm::MapFlags;

use super::files::MemoryFile;

const FILE_NAME: &CStr = c"keelgram-groups-1";
const ROWS: usize = 1023;
/// The first holds the number in use.
type Row = [AtomicU64; 16];
const FILE_BYTES: usize = (1 + ROWS) * size_of::<Row>();

/// How a feed reaches a member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Carriage {
    /// The feed has no routed member.
    Kernel,
    SharedMemory,
    Session,
    Fabric,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupRow {
    pub group: SocketAddr,
    pub source: SocketAddr,
    /// Whether the feed is this process's own, and not one that it receives.
    pub is_sent: bool,
    /// In a feed that is sent, the member's host.
    pub member: Option<SocketAddr>,
    pub carriage: Carriage,
    /// Datagrams that have been sent, and that the member has yet to be given or, on this host, to read.
    pub lag: u64,
    pub repairs: u64,
    pub is_left_behind: bool,
}

pub struct GroupRows {
    memory: Mapping<FILE_BYTES>,
    _file: PrivateFd,
}

impl GroupRows {
    pub fn create() -> Result<Self> {
        let file = memory::create_file(FILE_NAME, FILE_BYTES)?;
        let memory = Mapping::new(&file, MapFlags::SHARED)?;
        Ok(Self { memory, _file: PrivateFd::duplicate(file.as_fd(), Fork::Close)? })
    }

    /// Shows these in place of what was shown.
    pub fn publish(&self, rows: &[GroupRow]) {
        let rows = &rows[..rows.len().min(ROWS)];
        if self.memory.populate(0, (1 + rows.len()) * size_of::<Row>()).is_err() {
            return;
        }
        let places: &[Row] = self.memory.slice(0, 1 + ROWS);
        for (place, row) in places[1..].iter().zip(rows) {
            let addresses = [Some(row.group), Some(row.source), row.member].map(|address| {
                address.map_or([0; 3], |address| {
                    let [high, low] = sockaddr::ip_words(address.ip());
                    [high, low, address.port().into()]
                })
            });
            let flags = [row.is_sent.into(), row.is_left_behind.into()];
            let figures = [row.carriage as u64, row.lag, row.repairs];
            let values = addresses.as_flattened().iter().chain(&flags).chain(&figures);
            place.iter().zip(values).for_each(|(word, value)| word.store(*value, Relaxed));
        }
        places[0][0].store(rows.len() as u64, Release);
    }
}

/// `None` unless `file` has such rows.
pub fn read(file: &MemoryFile) -> Option<Vec<GroupRow>> {
    let file = file.open_if(FILE_NAME, OFlags::RDONLY)?;
    let memory = Mapping::<FILE_BYTES>::new(file, MapFlags::PRIVATE).ok()?;
    let places: &[Row] = memory.slice(0, 1 + ROWS);
    let decode = |place: &Row| {
        let word = |at: usize| place[at].load(Relaxed);
        let address = |at| {
            SocketAddr::new(sockaddr::ip_from_words([word(at), word(at + 1)]), word(at + 2) as u16)
        };
        let carriages =
            [Carriage::Kernel, Carriage::SharedMemory, Carriage::Session, Carriage::Fabric];
        Some(GroupRow {
            group: address(0),
            source: address(3),
            member: Some(address(6)).filter(|member| member.port() != 0),
            is_sent: word(9) != 0,
            is_left_behind: word(10) != 0,
            carriage: *carriages.get(word(11) as usize)?,
            lag: word(12),
            repairs: word(13),
        })
    };
    Some(places[1..].iter().take(places[0][0].load(Acquire) as usize).filter_map(decode).collect())
}
