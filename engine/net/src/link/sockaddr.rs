//! Socket addresses that C libraries hand out.

use std::net::SocketAddr;

use rustix::net::SocketAddrAny;

/// The IP address and port at `address`, unless it is null or of another family.
///
/// # Safety
/// `address` is null, or points to a socket address of the full size for its family.
pub unsafe fn read(address: *const libc::sockaddr) -> Option<SocketAddr> {
    // SAFETY: every socket address starts with its family.
    let length = match i32::from(unsafe { address.as_ref() }?.sa_family) {
        libc::AF_INET => size_of::<libc::sockaddr_in>(),
        libc::AF_INET6 => size_of::<libc::sockaddr_in6>(),
        _ => return None,
    };
    // SAFETY: the caller vouches for that many bytes.
    unsafe { SocketAddrAny::read(address.cast(), length as u32) }.try_into().ok()
}
