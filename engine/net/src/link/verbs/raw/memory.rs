//! Registered memory.

use std::ffi::c_int;
use std::io;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::abi::*;
use super::{Device, Handle};

struct Mapping {
    start: NonNull<u8>,
    length: usize,
}

// SAFETY: it is plain memory, and its users say who may touch which part.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no longer registered.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.length) };
    }
}

/// Zeroed pages that a device may use. A forked child does not get them.
pub(super) struct Region {
    registration: Handle<ibv_mr>,
    mapping: Mapping,
    _device: Arc<Device>,
}

impl Region {
    pub fn new(device: &Arc<Device>, length: usize, access: u32) -> io::Result<Self> {
        let (library, protection) = (device.library, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the pages are fresh, and stay mapped for as long as they are registered.
        unsafe {
            let start = mm::mmap_anonymous(ptr::null_mut(), length, protection, MapFlags::PRIVATE)?;
            let mapping = Mapping { start: NonNull::new_unchecked(start.cast()), length };
            mm::madvise(start, length, Advice::LinuxDontFork)?;
            let region = (library.ibv_reg_mr)(device.domain.get(), start, length, access as c_int);
            let registration = Handle::new(region, library.ibv_dereg_mr)?;
            Ok(Self { registration, mapping, _device: device.clone() })
        }
    }

    pub fn at(&self, offset: usize) -> *mut u8 {
        self.mapping.start.as_ptr().wrapping_add(offset)
    }

    pub fn span(&self, offset: usize, length: usize) -> ibv_sge {
        // SAFETY: the registration is alive.
        let lkey = unsafe { (*self.registration.get()).lkey };
        ibv_sge { addr: self.at(offset) as u64, length: length as u32, lkey }
    }
}

/// Where to write for a peer.
#[derive(Clone, Copy, Default)]
pub struct RemoteMailbox {
    pub(super) address: u64,
    pub(super) key: u32,
}

impl RemoteMailbox {
    /// Reads what [`Mailbox::encode`] made.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (address, key) = bytes.split_first_chunk()?;
        let key = u32::from_le_bytes(key.try_into().ok()?);
        Some(Self { address: u64::from_le_bytes(*address), key })
    }
}

/// The one page that a channel's peer may write. Its key opens nothing else, and dies with the
/// channel.
///
/// A value travels with its complement, because an RDMA write need not land all at once.
pub struct Mailbox(Region);

impl Mailbox {
    /// Room for one packet of the largest MTU.
    pub const BYTES: usize = 4096;

    pub fn new(device: &Arc<Device>) -> io::Result<Self> {
        let access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
        Region::new(device, Self::BYTES, access).map(Self)
    }

    /// What to write for the peer to read `value`.
    pub fn format(value: u64) -> [u8; 16] {
        (u128::from(!value) << 64 | u128::from(value)).to_le_bytes()
    }

    /// The value that the peer last wrote, unless it is writing now or never has.
    pub fn read(&self) -> Option<u64> {
        // SAFETY: the start of the page is aligned, and any bits are valid.
        let words: &[AtomicU64; 2] = unsafe { &*self.0.at(0).cast() };
        let [value, check] = words.each_ref().map(|word| word.load(Ordering::Acquire));
        (value == !check).then_some(u64::from_le(value))
    }

    /// Tells the peer where to write.
    pub fn encode(&self) -> [u8; 12] {
        // SAFETY: the registration is alive.
        let key = unsafe { (*self.0.registration.get()).rkey };
        let mut bytes = [0; 12];
        bytes[..8].copy_from_slice(&(self.0.at(0) as u64).to_le_bytes());
        bytes[8..].copy_from_slice(&key.to_le_bytes());
        bytes
    }
}
