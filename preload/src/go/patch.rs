//! Writes the jumps that divert Go's system calls.
//!
//! The instructions before each `syscall` move to a trampoline, which runs them and then jumps to
//! the entry with the address of the `syscall` in `rcx`. That instruction stays where it is, so a
//! call that is none of Keelgram's business is made by Go's own code, and profiles show it there.

use std::ffi::c_void;
use std::ptr;

use keelgram_executable::Image;
use keelgram_executable::go::{Site, Sites};
use keelgram_sys::{Errno, Result};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect, munmap};

pub const PAGE: usize = 4096;
const TRAMPOLINE_BYTES: usize = 32;
const JUMP: &[u8] = b"\xe9";
const LOAD_RCX: &[u8] = b"\x48\x8d\x0d";
const JUMP_TO_NEXT_WORD: &[u8] = b"\xff\x25\0\0\0\0";
const BREAKPOINT: u8 = 0xcc;
const RUNNABLE: MprotectFlags = MprotectFlags::READ.union(MprotectFlags::EXEC);

/// Patches every site or none: Go takes an epoll event's data for a pointer, so one wait that missed
/// the hook would crash it. Whatever can fail comes before the first write.
pub fn apply(image: &Image<'_>, sites: &Sites, entry: usize) -> Result<()> {
    let page = map_below(image.lowest_address())?;
    // SAFETY: the page is new, and no Go code has run yet.
    unsafe { write_all(page, sites, entry).inspect_err(|_| _ = munmap(page, PAGE)) }
}

unsafe fn write_all(page: *mut c_void, sites: &Sites, entry: usize) -> Result<()> {
    let mut jumps = Vec::new();
    for (site, place) in sites.all.iter().zip((page as usize..).step_by(TRAMPOLINE_BYTES)) {
        // SAFETY: a page has room for ten times the trampolines that there are.
        unsafe { trampoline(site, place, entry)?.write() };
        jumps.push(jump(site, place)?);
    }
    let start = sites.code.start & !(PAGE - 1);
    let (code, bytes) = (start as *mut c_void, sites.code.end - start);
    // SAFETY: each jump replaces whole instructions with ones that have the same effect.
    unsafe {
        mprotect(page, PAGE, RUNNABLE)?;
        // It never stops being executable, since a policy might not let it become so again.
        mprotect(code, bytes, RUNNABLE | MprotectFlags::WRITE)?;
        jumps.iter().for_each(|jump| jump.write());
        let _ = mprotect(code, bytes, RUNNABLE);
    }
    Ok(())
}

/// A page that a 32-bit jump can reach. Below the program it is not in the way of `brk`.
fn map_below(address: usize) -> Result<*mut c_void> {
    let (access, flags) =
        (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE);
    let mut places = (0..18).filter_map(|step| (address & !(PAGE - 1)).checked_sub(PAGE << step));
    // SAFETY: it replaces nothing.
    let map = |place| unsafe { mmap_anonymous(place as *mut c_void, PAGE, access, flags) }.ok();
    places.find_map(map).ok_or(Errno::NOMEM)
}

fn trampoline(site: &Site, place: usize, entry: usize) -> Result<Code> {
    let mut code = Code { place, bytes: site.lead_in.to_vec() };
    code.push_relative(LOAD_RCX, site.call)?;
    code.bytes.extend(JUMP_TO_NEXT_WORD.iter().chain(&entry.to_le_bytes()));
    Ok(code)
}

fn jump(site: &Site, trampoline: usize) -> Result<Code> {
    let mut code = Code { place: site.call - site.lead_in.len(), bytes: Vec::new() };
    code.push_relative(JUMP, trampoline)?;
    code.bytes.resize(site.lead_in.len(), BREAKPOINT);
    Ok(code)
}

/// Instructions, and the address that they are meant for.
struct Code {
    place: usize,
    bytes: Vec<u8>,
}

impl Code {
    /// Adds an instruction that names `target` by its distance from the next one.
    fn push_relative(&mut self, opcode: &[u8], target: usize) -> Result<()> {
        let next = self.place + self.bytes.len() + opcode.len() + size_of::<i32>();
        let distance = i32::try_from(target.wrapping_sub(next) as isize).or(Err(Errno::RANGE))?;
        self.bytes.extend(opcode.iter().chain(&distance.to_le_bytes()));
        Ok(())
    }

    unsafe fn write(&self) {
        // SAFETY: the caller has made the place writable.
        unsafe { ptr::copy(self.bytes.as_ptr(), self.place as *mut u8, self.bytes.len()) };
    }
}
