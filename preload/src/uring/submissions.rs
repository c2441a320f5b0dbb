//! A view of the requests that a program has queued on an io_uring.

use std::os::fd::RawFd;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Acquire;

use keelgram_sys::fd::borrow;
use rustix::mm::{self, MapFlags, ProtFlags};

const SETUP_SQPOLL: u32 = 1 << 1;
const SETUP_SQE128: u32 = 1 << 10;
const SETUP_NO_MMAP: u32 = 1 << 14;
const SETUP_REGISTERED_FD_ONLY: u32 = 1 << 15;
const SETUP_NO_SQARRAY: u32 = 1 << 16;
/// Later flags change how requests are laid out or taken.
const KNOWN_SETUP_FLAGS: u32 = (1 << 19) - 1;
const QUEUE_OFFSET: u64 = 0;
const REQUESTS_OFFSET: u64 = 0x1000_0000;

/// The start of `struct io_uring_params`, as the kernel has filled it in.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Setup {
    entries: u32,
    _completions: u32,
    flags: u32,
    _others: [u32; 7],
    head_at: u32,
    tail_at: u32,
    _other_offsets: [u32; 4],
    indices_at: u32,
}

impl Setup {
    /// Whether the result of `io_uring_setup` is a descriptor through which requests can be read.
    pub fn is_legible(&self) -> bool {
        self.flags & (!KNOWN_SETUP_FLAGS | SETUP_NO_MMAP | SETUP_REGISTERED_FD_ONLY) == 0
    }

    /// Whether a kernel thread takes requests as they are queued, with no system call.
    pub fn is_polled(&self) -> bool {
        self.flags & SETUP_SQPOLL != 0
    }

    fn request_bytes(&self) -> usize {
        size_of::<Request>() << u32::from(self.flags & SETUP_SQE128 != 0)
    }
}

/// `struct io_uring_sqe`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Request {
    pub opcode: u8,
    pub flags: u8,
    pub priority: u16,
    pub fd: RawFd,
    pub offset: u64,
    pub address: u64,
    pub length: u32,
    pub operation_flags: u32,
    pub user_data: u64,
    pub buffer_and_personality: u32,
    pub splice_source: RawFd,
    pub rest: [u64; 2],
}

pub struct Submissions {
    setup: Setup,
    queue: Region,
    requests: Region,
}

impl Submissions {
    pub fn map(ring: RawFd, setup: Setup) -> Option<Self> {
        let (entries, word) = (setup.entries as usize, size_of::<u32>());
        let ends = [setup.head_at, setup.tail_at].map(|at| at as usize + word);
        let queue_bytes =
            ends.into_iter().fold(setup.indices_at as usize + entries * word, usize::max);
        let both = ProtFlags::READ | ProtFlags::WRITE;
        Some(Self {
            setup,
            // Being read-only is how `sys::uring` knows a ring that is watched.
            queue: Region::map(ring, QUEUE_OFFSET, queue_bytes, ProtFlags::READ)?,
            requests: Region::map(ring, REQUESTS_OFFSET, entries * setup.request_bytes(), both)?,
        })
    }

    /// The position of the first request that the kernel has not taken.
    pub fn head(&self) -> u32 {
        self.word(self.setup.head_at as usize)
    }

    /// The requests from position `first` on, at most `most` of them, each with its place.
    pub fn queued(&self, first: u32, most: u32) -> impl Iterator<Item = (u32, Request)> {
        let Setup { entries, tail_at, indices_at, flags, .. } = self.setup;
        let count = self.word(tail_at as usize).wrapping_sub(first).min(most).min(entries);
        let places = (0..count).map(move |step| match first.wrapping_add(step) % entries {
            slot if flags & SETUP_NO_SQARRAY != 0 => slot,
            slot => self.word(indices_at as usize + slot as usize * size_of::<u32>()),
        });
        // SAFETY: `request` stays within the mapping, and any bytes are a `Request`.
        let read = |place| (place, unsafe { self.request(place).read_volatile() });
        places.filter(move |&place| place < entries).map(read)
    }

    /// For a request that the calling thread is about to submit.
    pub fn replace(&self, place: u32, request: Request) {
        // SAFETY: `request` stays within the mapping, which no Rust reference covers.
        unsafe { self.request(place).write_volatile(request) }
    }

    fn request(&self, place: u32) -> *mut Request {
        let offset = (place % self.setup.entries) as usize * self.setup.request_bytes();
        self.requests.start.as_ptr().wrapping_add(offset).cast()
    }

    fn word(&self, offset: usize) -> u32 {
        // SAFETY: `map` covered every offset that the kernel named, and those are aligned.
        unsafe { self.queue.start.add(offset).cast::<AtomicU32>().as_ref() }.load(Acquire)
    }
}

struct Region {
    start: NonNull<u8>,
    bytes: usize,
}

// SAFETY: the memory is shared with the kernel by design, and every access allows for change.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    fn map(ring: RawFd, offset: u64, bytes: usize, access: ProtFlags) -> Option<Self> {
        // SAFETY: a new mapping at an address of the kernel's choice.
        let start =
            unsafe { mm::mmap(null_mut(), bytes, access, MapFlags::SHARED, borrow(ring), offset) };
        Some(Self { start: NonNull::new(start.ok()?.cast())?, bytes })
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: every reference into the mapping borrows `self`.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.bytes) };
    }
}
