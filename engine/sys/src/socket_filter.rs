//! A socket's classic BPF filter.

use std::os::fd::RawFd;

use crate::{Errno, Result, raw};

/// `struct sock_filter`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Instruction {
    pub code: u16,
    pub skip_if_true: u8,
    pub skip_if_false: u8,
    pub operand: u32,
}

/// Empty if the socket has none.
pub fn read(fd: RawFd) -> Result<Vec<Instruction>> {
    let ask = |room: &mut [Instruction]| {
        // This option alone counts instructions, and not bytes.
        let mut length = room.len() as u32;
        let (level, name) = (libc::SOL_SOCKET as usize, libc::SO_GET_FILTER as usize);
        let (room, length_at) = (room.as_mut_ptr() as usize, &raw mut length as usize);
        // SAFETY: the kernel writes at most `length` instructions.
        unsafe {
            raw::syscall(libc::SYS_getsockopt, [fd as usize, level, name, room, length_at, 0])
        }
        .map(|_| length as usize)
    };
    let mut program = vec![Instruction::default(); ask(&mut [])?];
    let length = ask(&mut program)?;
    program.get(..length).map(<[_]>::to_vec).ok_or(Errno::AGAIN)
}

/// An empty program removes the filter.
pub fn replace(fd: RawFd, program: &[Instruction]) -> Result<()> {
    if program.is_empty() {
        return raw::set_option(fd, libc::SOL_SOCKET, libc::SO_DETACH_FILTER, &0i32);
    }
    let len = program.len().try_into().or(Err(Errno::INVAL))?;
    let header = libc::sock_fprog { len, filter: program.as_ptr().cast_mut().cast() };
    let (level, name) = (libc::SOL_SOCKET as usize, libc::SO_ATTACH_FILTER as usize);
    let arguments = [fd as usize, level, name, &raw const header as usize, size_of_val(&header), 0];
    // SAFETY: the kernel only reads the header, and the instructions that it describes.
    unsafe { raw::syscall(libc::SYS_setsockopt, arguments) }.map(drop)
}
