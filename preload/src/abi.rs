//! The program's pointers as slices. A null pointer is `EFAULT`; any other bad one faults here, where
//! the kernel would have returned that.

use std::ffi::{c_int, c_void};
use std::io::{IoSlice, IoSliceMut};
use std::time::Duration;

use keelgram_sys::raw::Received;
use keelgram_sys::{Errno, Result};
use libc::{iovec, msghdr, sigset_t, socklen_t, timespec};
use smallvec::SmallVec;

pub const MAX_PARTS: usize = 1024;
pub const MAX_NAME_BYTES: usize = size_of::<libc::sockaddr_storage>();
/// The kernel's `MAX_RW_COUNT`.
const MAX_BYTES: usize = 0x7fff_f000;

/// The first page and the kernel's half are never the program's.
#[inline(always)]
pub fn is_bad<T>(pointer: *const T) -> bool {
    (pointer as isize) < 4096
}

/// # Safety
/// Here and below: a pointer that is not bad must be valid for the call, as libc asks.
#[inline(always)]
pub unsafe fn slice<'a, T>(start: *const T, count: usize) -> Result<&'a [T]> {
    match count {
        0 => Ok(&[]),
        _ if is_bad(start) => Err(Errno::FAULT),
        // SAFETY: the caller's contract.
        _ => Ok(unsafe { std::slice::from_raw_parts(start, count.min(MAX_BYTES)) }),
    }
}

#[inline(always)]
pub unsafe fn slice_mut<'a, T>(start: *mut T, count: usize) -> Result<&'a mut [T]> {
    match count {
        0 => Ok(&mut []),
        _ if is_bad(start) => Err(Errno::FAULT),
        // SAFETY: the caller's contract.
        _ => Ok(unsafe { std::slice::from_raw_parts_mut(start, count.min(MAX_BYTES)) }),
    }
}

#[inline(always)]
pub unsafe fn bytes<'a, T>(start: *const T, length: usize) -> Result<&'a [u8]> {
    // SAFETY: the caller's contract.
    unsafe { slice(start.cast(), length) }
}

/// Whether a buffer can be used as it is, with no error to find and no length to cut.
#[inline(always)]
pub fn is_plain<T>(start: *const T, length: usize) -> bool {
    !is_bad(start) && length <= MAX_BYTES
}

#[inline(always)]
pub unsafe fn read<T>(at: *const T) -> Result<T> {
    // SAFETY: the caller's contract.
    if is_bad(at) { Err(Errno::FAULT) } else { Ok(unsafe { at.read_unaligned() }) }
}

#[inline(always)]
pub unsafe fn write<T>(at: *mut T, value: T) -> Result<()> {
    if is_bad(at) {
        return Err(Errno::FAULT);
    }
    // SAFETY: the caller's contract.
    unsafe { at.write_unaligned(value) };
    Ok(())
}

/// A buffer whose size is passed by pointer.
#[inline(always)]
pub unsafe fn room<'a, T>(start: *mut T, length: *const socklen_t) -> Result<&'a mut [u8]> {
    // SAFETY: the caller's contract.
    unsafe {
        slice_mut(start.cast(), usize::try_from(read(length)? as c_int).or(Err(Errno::INVAL))?)
    }
}

pub unsafe fn vector<'a>(
    parts: *const iovec,
    count: usize,
    too_many: Errno,
) -> Result<&'a [iovec]> {
    if count > MAX_PARTS {
        return Err(too_many);
    }
    // SAFETY: the caller's contract.
    let parts = unsafe { slice(parts, count) }?;
    if parts.iter().any(|part| (part.iov_len as isize) < 0) { Err(Errno::INVAL) } else { Ok(parts) }
}

pub unsafe fn gather<'a>(parts: &[iovec]) -> Result<SmallVec<[IoSlice<'a>; 8]>> {
    // SAFETY: the caller's contract.
    parts
        .iter()
        .map(|part| unsafe { bytes(part.iov_base, part.iov_len) }.map(IoSlice::new))
        .collect()
}

/// The buffers of one receive, up to the first bad one.
pub struct Scatter<'a> {
    pub parts: SmallVec<[IoSliceMut<'a>; 8]>,
    pub has_bad_part: bool,
}

impl Scatter<'_> {
    /// # Safety
    /// The buffers must not [`overlap`].
    #[inline(always)]
    pub unsafe fn new(vector: &[iovec]) -> Self {
        let mut scatter = Self { parts: SmallVec::new(), has_bad_part: false };
        for part in vector {
            // SAFETY: the caller's contract.
            match unsafe { slice_mut(part.iov_base.cast(), part.iov_len) } {
                Ok(room) => scatter.parts.push(IoSliceMut::new(room)),
                Err(_) => return Self { has_bad_part: true, ..scatter },
            }
        }
        scatter
    }
}

/// Linux lets a program name the same bytes twice, to discard what it does not want.
#[inline(always)]
pub fn overlap(vector: &[iovec]) -> bool {
    fn is_ascending(vector: &[iovec]) -> bool {
        vector.is_sorted_by(|a, b| a.iov_base.addr().saturating_add(a.iov_len) <= b.iov_base.addr())
    }
    #[cold]
    fn overlap_once_sorted(vector: &[iovec]) -> bool {
        let mut sorted: SmallVec<[iovec; 8]> =
            vector.iter().filter(|part| part.iov_len != 0).copied().collect();
        sorted.sort_unstable_by_key(|part| part.iov_base);
        !is_ascending(&sorted)
    }
    !is_ascending(vector) && overlap_once_sorted(vector)
}

/// Fills the buffers in turn, as far as `data` goes.
pub unsafe fn spread(mut data: &[u8], vector: &[iovec]) -> Result<()> {
    for part in vector {
        let (now, later) = data.split_at(part.iov_len.min(data.len()));
        // SAFETY: the caller's contract.
        unsafe { slice_mut(part.iov_base.cast(), now.len()) }?.copy_from_slice(now);
        data = later;
    }
    Ok(())
}

/// As in the kernel, a bad buffer is a fault only if the datagram reaches it, and is then lost.
#[inline(always)]
pub fn check_reach(received: Received, has_bad_part: bool) -> Result<Received> {
    let is_reached = has_bad_part && received.flags & libc::MSG_TRUNC != 0;
    if is_reached { Err(Errno::FAULT) } else { Ok(received) }
}

/// The name in a message header, which the kernel ignores if empty and cuts if long.
#[inline(always)]
pub unsafe fn name_of<'a>(header: &msghdr) -> Result<Option<&'a [u8]>> {
    match name_length(header)? {
        0 => Ok(None),
        // SAFETY: the caller's contract.
        length => unsafe { bytes(header.msg_name, length) }.map(Some),
    }
}

#[inline(always)]
pub fn name_length(header: &msghdr) -> Result<usize> {
    let length = if header.msg_name.is_null() { 0 } else { header.msg_namelen as c_int };
    Ok(usize::try_from(length).or(Err(Errno::INVAL))?.min(MAX_NAME_BYTES))
}

/// The descriptors that a message passes with `SCM_RIGHTS`.
pub unsafe fn passed_descriptors<'a>(header: &msghdr) -> impl Iterator<Item = c_int> + use<'a> {
    // SAFETY: the caller's contract.
    let control =
        unsafe { bytes::<c_void>(header.msg_control, header.msg_controllen) }.unwrap_or_default();
    keelgram_sys::cmsg::control_messages(control)
        .flatten()
        .filter(|&(level, kind, _)| (level, kind) == (libc::SOL_SOCKET, libc::SCM_RIGHTS))
        .flat_map(|(_, _, data)| data.as_chunks().0.iter().map(|&fd| c_int::from_ne_bytes(fd)))
}

/// A null pointer means no limit.
pub unsafe fn timeout(time: *const timespec) -> Result<Option<Duration>> {
    // SAFETY: the caller's contract.
    let time = (!time.is_null()).then(|| unsafe { read(time) }).transpose()?;
    time.map(|time| match (u64::try_from(time.tv_sec), time.tv_nsec) {
        (Ok(seconds), nanoseconds @ 0..1_000_000_000) => {
            Ok(Duration::new(seconds, nanoseconds as u32))
        }
        _ => Err(Errno::INVAL),
    })
    .transpose()
}

pub fn milliseconds(timeout: c_int) -> Option<Duration> {
    u64::try_from(timeout).ok().map(Duration::from_millis)
}

/// The kernel's part of a signal set.
pub unsafe fn mask(set: *const sigset_t) -> Result<Option<u64>> {
    // SAFETY: the caller's contract.
    (!set.is_null()).then(|| unsafe { read(set.cast()) }).transpose()
}
