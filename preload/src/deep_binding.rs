//! A plug-in loaded with `RTLD_DEEPBIND` looks in libc before it looks here, and would use its host's
//! sockets behind the library's back. So before the first one loads, libc's own symbols are pointed at
//! the hooks. Nothing that is already bound changes.

use std::arch::naked_asm;
use std::ffi::{CStr, CString, c_int, c_void};
use std::mem::zeroed;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use libc::{Dl_info, Elf64_Sym, RTLD_LAZY, RTLD_NEXT, RTLD_NOLOAD};
use rustix::mm::{MprotectFlags, mprotect};

use crate::{call, real};

const PAGE_BYTES: usize = 4096;

/// `dlopen` searches by its caller's address, so this jumps to it and leaves no frame.
#[unsafe(naked)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlopen() {
    naked_asm!(
        "push rdi", "push rsi", "push rax",
        "call {prepare}",
        "pop rsi", "pop rsi", "pop rdi",
        "jmp rax",
        prepare = sym prepare,
    )
}

extern "C" fn prepare(_file: *const c_void, flags: c_int) -> *const u8 {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    if flags & libc::RTLD_DEEPBIND != 0 && !IS_DONE.load(Relaxed) {
        IS_DONE.store(call::with_table(redirect_libc).is_some(), Relaxed);
    }
    real::dlopen_address()
}

fn redirect_libc() {
    // SAFETY: the handles are of loaded libraries, and the names are C strings.
    unsafe {
        let Some((own, _)) = describe(prepare as *const c_void) else { return };
        let own = real::dlopen(own.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
        let libc = real::dlopen(c"libc.so.6".as_ptr(), RTLD_LAZY | RTLD_NOLOAD);
        let names = include_str!("../exports.txt").lines().flat_map(CString::new);
        // Another interposer after this one may yet ask for libc's function, and must get it.
        let pair = |name: CString| {
            let [hook, next, real] = [own, RTLD_NEXT, libc].map(|it| find(it, &name));
            Some((real.filter(|_| next == real)?, hook?))
        };
        let pairs: Vec<_> = names.filter_map(pair).collect();
        if !own.is_null() && !libc.is_null() {
            pairs.into_iter().for_each(|(real, hook)| _ = redirect(real, hook));
        }
        libc::dlerror();
    }
}

unsafe fn find(library: *mut c_void, name: &CStr) -> Option<*mut c_void> {
    // SAFETY: the caller's contract.
    Some(unsafe { libc::dlsym(library, name.as_ptr()) }).filter(|found| !found.is_null())
}

/// The library at `address`, and one of the symbols that cover it, or null.
fn describe(address: *const c_void) -> Option<(Dl_info, *mut Elf64_Sym)> {
    const WITH_SYMBOL: c_int = 1;
    // SAFETY: zeros are valid for both, and the call only fills them in.
    unsafe {
        let (mut library, mut symbol): (Dl_info, *mut c_void) = zeroed();
        let is_found = libc::dladdr1(address, &raw mut library, &raw mut symbol, WITH_SYMBOL) != 0;
        is_found.then_some((library, symbol.cast()))
    }
}

/// Points every name that libc has for the function `real` at `hook`.
unsafe fn redirect(real: *mut c_void, hook: *mut c_void) -> Option<()> {
    loop {
        let (library, symbol) = describe(real).filter(|(library, _)| library.dli_saddr == real)?;
        // SAFETY: the symbol is in libc's table, which stays readable throughout.
        unsafe {
            let value = &raw mut (*symbol).st_value;
            let page = value.map_addr(|at| at & !(PAGE_BYTES - 1)).cast();
            let usual = first_segment_access(&library);
            mprotect(page, PAGE_BYTES, usual | MprotectFlags::WRITE).ok()?;
            value.write(hook.addr().wrapping_sub(library.dli_fbase.addr()) as u64);
            mprotect(page, PAGE_BYTES, usual).ok()?;
        }
    }
}

/// The symbols are in the first segment, which older linkers also put code in.
unsafe fn first_segment_access(library: &Dl_info) -> MprotectFlags {
    // SAFETY: a loaded library starts with its ELF header and program headers.
    let segments = unsafe {
        let header = &*library.dli_fbase.cast::<libc::Elf64_Ehdr>();
        let first = library.dli_fbase.add(header.e_phoff as usize).cast::<libc::Elf64_Phdr>();
        std::slice::from_raw_parts(first, header.e_phnum.into())
    };
    match segments.iter().find(|segment| segment.p_type == libc::PT_LOAD) {
        Some(first) if first.p_flags & libc::PF_X != 0 => MprotectFlags::READ | MprotectFlags::EXEC,
        _ => MprotectFlags::READ,
    }
}
