//! Registered memory.

use std::ffi::c_int;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, slice};

use rdma_sys::{ibv_access_flags, ibv_mr, ibv_sge};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::{Device, Handle};

/// The size of every send and receive buffer, on every host.
pub const SLOT_BYTES: usize = 32 << 10;

struct Mapping {
    start: NonNull<u8>,
    length: usize,
}

// SAFETY: it is plain memory, and its users say who may touch which part.
unsafe impl Send for Mapping {}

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
    pub fn new(device: &Arc<Device>, length: usize, access: ibv_access_flags) -> io::Result<Self> {
        let (library, protection) = (device.library, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the pages are fresh, and stay mapped for as long as they are registered.
        unsafe {
            let start = mm::mmap_anonymous(ptr::null_mut(), length, protection, MapFlags::PRIVATE)?;
            let mapping = Mapping { start: NonNull::new_unchecked(start.cast()), length };
            mm::madvise(start, length, Advice::LinuxDontFork)?;
            let region =
                (library.ibv_reg_mr)(device.domain.get(), start, length, access.0 as c_int);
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

/// The sole right to one send buffer, and how much of it is filled.
pub struct Slot {
    offset: usize,
    length: usize,
}

impl Slot {
    pub fn filled(&self) -> usize {
        self.length
    }
}

/// The send buffers that all of a device's channels share.
pub struct SendSlots {
    region: Region,
    free: Vec<Slot>,
}

impl SendSlots {
    pub fn new(device: &Arc<Device>, count: usize) -> io::Result<Self> {
        let region = Region::new(device, count * SLOT_BYTES, ibv_access_flags(0))?;
        let free = (0..count).map(|index| Slot { offset: index * SLOT_BYTES, length: 0 });
        Ok(Self { region, free: free.collect() })
    }

    pub fn available(&self) -> usize {
        self.free.len()
    }

    /// The most recently used, which is the most likely to be cached.
    pub fn take(&mut self) -> Option<Slot> {
        self.free.pop()
    }

    pub fn give_back(&mut self, slot: Slot) {
        self.free.push(Slot { length: 0, ..slot });
    }

    /// Appends as much of `bytes` as fits.
    pub fn append(&mut self, slot: &mut Slot, bytes: &[u8]) {
        let length = bytes.len().min(SLOT_BYTES - slot.length);
        if slot.offset + SLOT_BYTES <= self.region.mapping.length {
            let end = self.region.at(slot.offset + slot.length);
            // SAFETY: the range is inside the region, and nothing else refers to it.
            unsafe { slice::from_raw_parts_mut(end, length) }.copy_from_slice(&bytes[..length]);
            slot.length += length;
        }
    }

    pub fn span(&self, slot: &Slot) -> ibv_sge {
        self.region.span(slot.offset, slot.length)
    }
}

/// Where to write acknowledgements for a peer.
#[derive(Clone, Copy, Default)]
pub struct RemoteMailbox {
    pub(super) address: u64,
    pub(super) key: u32,
}

impl RemoteMailbox {
    /// Reads what [`Mailbox::introduction`] sent.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (address, key) = bytes.split_first_chunk()?;
        let key = u32::from_le_bytes(key.try_into().ok()?);
        Some(Self { address: u64::from_le_bytes(*address), key })
    }
}

/// One channel's page for acknowledgements. Its key opens nothing else, and dies with the channel.
///
/// A value travels with its complement, because an RDMA write need not land all at once.
pub struct Mailbox(Region);

impl Mailbox {
    /// Offsets, a cache line apart.
    const INCOMING: usize = 0;
    const OUTGOING: usize = 64;
    const INTRODUCTION: usize = 128;

    pub fn new(device: &Arc<Device>) -> io::Result<Self> {
        let access =
            ibv_access_flags::IBV_ACCESS_LOCAL_WRITE | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
        Region::new(device, Self::INTRODUCTION + 16, access).map(Self)
    }

    fn words(&self, offset: usize) -> &[AtomicU64; 2] {
        // SAFETY: each offset is aligned and inside the region, and any bits are valid.
        unsafe { &*self.0.at(offset).cast() }
    }

    fn write(&self, offset: usize, values: [u64; 2], length: usize) -> ibv_sge {
        for (word, value) in self.words(offset).iter().zip(values) {
            word.store(value.to_le(), Ordering::Release);
        }
        self.0.span(offset, length)
    }

    /// The value that the peer last wrote, unless it is writing now or never has.
    pub fn incoming(&self) -> Option<u64> {
        let [value, check] =
            self.words(Self::INCOMING).each_ref().map(|word| word.load(Ordering::Acquire));
        (value == !check).then_some(u64::from_le(value))
    }

    pub fn outgoing(&self, value: u64) -> ibv_sge {
        self.write(Self::OUTGOING, [value, !value], 16)
    }

    /// A message that tells the peer where to write.
    pub fn introduction(&self) -> ibv_sge {
        // SAFETY: the registration is alive.
        let key = unsafe { (*self.0.registration.get()).rkey };
        self.write(Self::INTRODUCTION, [self.0.at(Self::INCOMING) as u64, key.into()], 12)
    }
}
