//! Memory shared with processes that may scribble on it or die.

pub mod budget;
mod cgroup;
pub mod locking;

use std::ffi::{CStr, c_void};
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{NonNull, copy_nonoverlapping, null_mut};
use std::sync::atomic::AtomicU64;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};
use zerocopy::FromBytes;

use super::{Errno, Result};

pub const LINE_BYTES: usize = 64;
pub const PAGE_BYTES: usize = 4096;

/// A file of zeros whose size nobody can change. Its pages take memory when they are first touched,
/// and if there is none that raises `SIGBUS`: see [`Mapping::populate`].
pub fn create_file(name: &CStr, bytes: usize) -> Result<OwnedFd> {
    check_file_size_limit(bytes)?;
    let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&file, bytes as u64)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// A file that holds `parts` and that nobody can change.
pub fn create_sealed(name: &CStr, parts: &[std::io::IoSlice<'_>]) -> Result<OwnedFd> {
    let bytes = super::raw::total_bytes(parts);
    check_file_size_limit(bytes)?;
    let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    if rustix::io::writev(&file, parts)? != bytes {
        return Err(Errno::NOMEM);
    }
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::WRITE)?;
    Ok(file)
}

/// The owner and contents of a file made by `create_sealed`.
pub fn read_sealed(file: BorrowedFd<'_>, most_bytes: usize) -> Option<(u32, Vec<u8>)> {
    let fixed = SealFlags::SHRINK | SealFlags::GROW | SealFlags::WRITE;
    fs::fcntl_get_seals(file).ok().filter(|seals| seals.contains(fixed))?;
    let stat = fs::fstat(file).ok().filter(|stat| stat.st_size as usize <= most_bytes)?;
    let mut bytes = vec![0; stat.st_size as usize];
    (rustix::io::pread(file, &mut bytes[..], 0) == Ok(bytes.len())).then_some((stat.st_uid, bytes))
}

/// Past this limit the kernel kills with `SIGXFSZ`.
fn check_file_size_limit(bytes: usize) -> Result<()> {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
    if limit.is_some_and(|limit| limit < bytes as u64) { Err(Errno::FBIG) } else { Ok(()) }
}

/// The size of a file that cannot shrink.
pub fn fixed_size(file: BorrowedFd<'_>) -> Result<usize> {
    if !fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK) {
        return Err(Errno::INVAL);
    }
    Ok(fs::fstat(file)?.st_size as usize)
}

/// Makes a mapping with `map` that takes nothing from the limit on locked memory, even after
/// `mlockall(MCL_FUTURE)`.
pub(super) fn map_unlocked(
    bytes: usize,
    map: impl Fn(usize) -> Result<*mut c_void>,
) -> Result<*mut c_void> {
    let unlocked = |bytes| {
        // SAFETY: this changes only an attribute of the new mapping.
        map(bytes).inspect(|&start| _ = unsafe { mm::munlock(start, bytes) })
    };
    match unlocked(bytes) {
        // Too much to be locked even for a moment. One page is not, and can then grow.
        Err(Errno::AGAIN) => {
            let page = unlocked(PAGE_BYTES)?;
            // SAFETY: nothing refers to the page yet.
            unsafe {
                mm::mremap(page, PAGE_BYTES, bytes, MremapFlags::MAYMOVE)
                    .inspect_err(|_| _ = mm::munmap(page, PAGE_BYTES))
            }
        }
        result => result,
    }
}

/// What may be referred to in a [`Mapping`], whose bytes can change at any time.
///
/// # Safety
/// Every field must be built of atomics.
pub unsafe trait Atomics: FromBytes + Sync {}

// SAFETY: it is one.
unsafe impl Atomics for AtomicU64 {}
// SAFETY: its elements are.
unsafe impl<T: Atomics, const N: usize> Atomics for [T; N] {}

/// A mapping of a sealed file, or of its start. Its bytes are reached only through atomics and copies. The first
/// `LEAST_BYTES` are known to exist, which spares the fast path its range checks.
pub struct Mapping<const LEAST_BYTES: usize> {
    start: NonNull<u8>,
    bytes: usize,
}

// SAFETY: the memory is shared by design, and every access allows for concurrent change.
unsafe impl<const N: usize> Send for Mapping<N> {}
// SAFETY: as above.
unsafe impl<const N: usize> Sync for Mapping<N> {}

/// A mapping's address and length as locals. Behind a reference they are loaded again after every
/// atomic access.
pub struct BorrowedMapping<'a, const N: usize>(
    ManuallyDrop<Mapping<N>>,
    PhantomData<&'a Mapping<N>>,
);

impl<const N: usize> Deref for BorrowedMapping<'_, N> {
    type Target = Mapping<N>;

    #[inline(always)]
    fn deref(&self) -> &Mapping<N> {
        &self.0
    }
}

impl<const LEAST_BYTES: usize> Mapping<LEAST_BYTES> {
    /// Refuses a file that could shrink. With `MapFlags::PRIVATE`, writes stay in this process.
    pub fn new(file: impl AsFd, sharing: MapFlags) -> Result<Self> {
        Self::of_start(&file, fixed_size(file.as_fd())?, sharing)
    }

    /// Maps only the first `bytes` of a file.
    pub fn window(file: BorrowedFd<'_>, bytes: usize) -> Result<Self> {
        Self::of_start(file, bytes.min(fixed_size(file)?), MapFlags::SHARED)
    }

    /// A second, longer mapping of the same shared file, whose descriptor may have been closed. The
    /// file must be that long.
    pub fn widened(&self, bytes: usize) -> Result<Self> {
        let bytes = bytes.max(self.bytes);
        // SAFETY: with an old size of 0 this leaves the old mapping alone, and makes a new one.
        let start =
            unsafe { mm::mremap(self.start.as_ptr().cast(), 0, bytes, MremapFlags::MAYMOVE) };
        Self::adopt(start?, bytes)
    }

    fn of_start(file: impl AsFd, bytes: usize, sharing: MapFlags) -> Result<Self> {
        if bytes < LEAST_BYTES {
            return Err(Errno::PROTO);
        }
        // SAFETY: a new mapping at an address of the kernel's choice.
        let map =
            |bytes| unsafe { mm::mmap(null_mut(), bytes, ProtFlags::empty(), sharing, &file, 0) };
        let start = map_unlocked(bytes, map)?;
        let mapping = Self::adopt(start, bytes)?;
        // SAFETY: these change only the attributes of the new mapping. It opens for access last, so
        // that neither `mlockall` nor a core dump fills in a sparse file.
        unsafe {
            let _ = mm::madvise(start, bytes, Advice::LinuxDontDump);
            mm::mprotect(start, bytes, mm::MprotectFlags::READ | mm::MprotectFlags::WRITE)?;
        }
        Ok(mapping)
    }

    fn adopt(start: *mut c_void, bytes: usize) -> Result<Self> {
        let start = NonNull::new(start.cast()).ok_or(Errno::NOMEM)?;
        budget::note_mapped(bytes);
        Ok(Self { start, bytes })
    }

    /// Gives these bytes their memory now, when a lack of it is an error and not a signal.
    pub fn populate(&self, offset: usize, bytes: usize) -> Result<()> {
        let (first, bytes) = (offset - offset % PAGE_BYTES, bytes + offset % PAGE_BYTES);
        // SAFETY: in bounds, and no content changes.
        match unsafe {
            mm::madvise(self.at(first, bytes).cast(), bytes, Advice::LinuxPopulateWrite)
        } {
            Err(Errno::FAULT | Errno::NOMEM) => Err(Errno::NOMEM),
            // Linux before 5.14 cannot tell.
            _ => Ok(()),
        }
    }

    /// Leaves the mapping out of forked children.
    ///
    /// # Safety
    /// A child must neither use nor drop this value.
    pub unsafe fn keep_from_children(&self) -> Result<()> {
        // SAFETY: this changes only the attributes of the mapping.
        unsafe { mm::madvise(self.start.as_ptr().cast(), self.bytes, Advice::LinuxDontFork) }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline(always)]
    pub fn borrowed(&self) -> BorrowedMapping<'_, LEAST_BYTES> {
        BorrowedMapping(ManuallyDrop::new(Self { ..*self }), PhantomData)
    }

    /// `count` values at `offset`.
    #[inline(always)]
    pub fn slice<T: Atomics>(&self, offset: usize, count: usize) -> &[T] {
        assert!(offset.is_multiple_of(align_of::<T>()));
        // SAFETY: in bounds and aligned, and any bytes are a valid `T`.
        unsafe { std::slice::from_raw_parts(self.at(offset, count * size_of::<T>()).cast(), count) }
    }

    #[inline(always)]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: in bounds, and every reference into the mapping is to `Atomics`.
        unsafe { copy_nonoverlapping(bytes.as_ptr(), self.at(offset, bytes.len()), bytes.len()) }
    }

    /// Writes `line` and then `rest`. A line that is there already is left alone, and so stays in the
    /// caches of its readers. Returns whether it was.
    #[inline(always)]
    pub fn write_line_and_rest(&self, offset: usize, line: &[u8; LINE_BYTES], rest: &[u8]) -> bool {
        let start = self.at(offset, LINE_BYTES + rest.len());
        // SAFETY: as for `read` and `write`.
        unsafe {
            let is_same = is_same_line(start, line);
            if !is_same {
                copy_nonoverlapping(line.as_ptr(), start, LINE_BYTES);
            }
            copy_nonoverlapping(rest.as_ptr(), start.add(LINE_BYTES), rest.len());
            is_same
        }
    }

    /// Like `write`, but straight to memory, with no wait for lines that another processor holds.
    pub fn write_past_cache(&self, offset: usize, bytes: &[u8]) {
        use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
        let (head, rest) = bytes.split_at((offset.wrapping_neg() % LINE_BYTES).min(bytes.len()));
        let (lines, tail) = rest.as_chunks::<LINE_BYTES>();
        let start = self.at(offset + head.len(), size_of_val(lines)).cast::<__m128i>();
        self.write(offset, head);
        self.write(offset + bytes.len() - tail.len(), tail);
        // SAFETY: in bounds, and aligned since the mapping is. The fence orders the stores as usual.
        unsafe {
            for (index, part) in lines.as_flattened().as_chunks::<16>().0.iter().enumerate() {
                _mm_stream_si128(start.add(index), _mm_loadu_si128(part.as_ptr().cast()));
            }
            _mm_sfence();
        }
    }

    /// The copy may be torn. The caller checks afterwards that nobody was entitled to write.
    #[inline(always)]
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: in bounds, and any bytes will do.
        unsafe { copy_nonoverlapping(self.at(offset, into.len()), into.as_mut_ptr(), into.len()) }
    }

    /// Starts to fetch a cache line that is about to be read.
    #[inline(always)]
    pub fn prefetch(&self, offset: usize) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(self.start.as_ptr().wrapping_add(offset).cast()) }
    }

    /// Starts to take over a cache line that is about to be written.
    #[inline(always)]
    pub fn prefetch_for_write(&self, offset: usize) {
        let address = self.start.as_ptr().wrapping_add(offset);
        // SAFETY: a prefetch never faults, and processors without this one ignore it.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
        }
    }

    #[inline(always)]
    fn at(&self, offset: usize, bytes: usize) -> *mut u8 {
        // SAFETY: `new` checked this.
        unsafe { std::hint::assert_unchecked(self.bytes >= LEAST_BYTES) };
        assert!(offset.checked_add(bytes).is_some_and(|end| end <= self.bytes));
        self.start.as_ptr().wrapping_add(offset)
    }
}

/// Comparing arrays this long would call `memcmp`.
///
/// # Safety
/// A line's worth of bytes must be readable at `start`.
#[inline(always)]
unsafe fn is_same_line(start: *const u8, line: &[u8; LINE_BYTES]) -> bool {
    use std::arch::x86_64::{_mm_and_si128, _mm_cmpeq_epi8, _mm_loadu_si128, _mm_movemask_epi8};
    // SAFETY: the caller's contract, and every x86-64 processor has SSE2.
    unsafe {
        let part = |at: usize| {
            _mm_cmpeq_epi8(
                _mm_loadu_si128(start.add(at).cast()),
                _mm_loadu_si128(line.as_ptr().add(at).cast()),
            )
        };
        _mm_movemask_epi8(_mm_and_si128(
            _mm_and_si128(part(0), part(16)),
            _mm_and_si128(part(32), part(48)),
        )) == 0xffff
    }
}

impl<const N: usize> Drop for Mapping<N> {
    fn drop(&mut self) {
        // SAFETY: every reference into the mapping borrows `self`.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.bytes) };
        budget::note_unmapped(self.bytes);
    }
}
