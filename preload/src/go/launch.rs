//! Does for a static Go program what the kernel's `exec` would, inside the launcher's process.
//!
//! The launcher's own code never runs again, so Go can have its thread-local word. After a failure
//! the launcher executes the program, which also clears away whatever was mapped here.

use std::arch::asm;
use std::ffi::{CStr, c_char, c_void};
use std::os::fd::AsFd;

use keelgram_executable::abi::{PF_R, PF_W, PF_X, PT_LOAD};
use keelgram_executable::{Executable, Image, ProgramHeader, go, is_privileged, launcher};
use keelgram_sys::fd::{Fork, PrivateFd};
use keelgram_sys::{Errno, Result};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};

use super::patch::PAGE;
use super::{divert, exec, is_wanted, main_program, own_file, warn_unrouted};
use crate::call;
use crate::real::{Strings, hooks};

hooks! {
    /// The launcher's `launcher::Entry`.
    fn keelgram_launch(program: *const c_char, arguments: Strings) {
        // SAFETY: the launcher passes a C string.
        let program = unsafe { CStr::from_ptr(program) };
        let prepare = || {
            let loaded = is_wanted().then(|| load(program)).flatten()?;
            // SAFETY: the launcher passes its own `argv`.
            Some((unsafe { first_stack(&loaded, program, arguments) }, loaded.entry))
        };
        if let Some((stack, entry)) = call::inside(prepare).flatten() {
            // SAFETY: the stack was made for the program that has just been loaded.
            unsafe { jump(&stack, entry) };
        }
    }
}

struct Loaded {
    entry: usize,
    /// The address and the number of the program headers.
    table: (usize, usize),
}

fn load(path: &CStr) -> Option<Loaded> {
    let file = Executable::open(path).filter(Executable::is_pure_static_go)?;
    if is_privileged(path) {
        warn_unrouted("its file is setuid, setgid or has capabilities");
        return None;
    }
    main_program().filter(Image::has_thread_word)?;
    let mapped = map(&file).and_then(|()| {
        Ok((
            file.loaded_table().ok_or(Errno::NOEXEC)?,
            PrivateFd::duplicate(file.as_fd(), Fork::Keep)?,
        ))
    });
    let (table, kept) = mapped
        .inspect_err(|error| warn_unrouted(format_args!("it cannot be mapped: {error}")))
        .ok()?;
    // SAFETY: its segments have just been mapped, the table among them.
    let image = unsafe { Image::new(0, table.0 as *const u8, table.1) };
    let sites = go::inspect(&image)?.inspect_err(|why| warn_unrouted(why)).ok()?;
    divert(&image, &sites).then_some(())?;

    own_file::set(kept);
    exec::note_launcher(true);
    let slash = path.to_bytes().iter().rposition(|&byte| byte == b'/');
    let _ = rustix::thread::set_name(&path[slash.map_or(0, |slash| slash + 1)..]);
    Some(Loaded { entry: file.entry(), table })
}

fn map(file: &Executable) -> Result<()> {
    let bytes = rustix::fs::fstat(file)?.st_size as u64;
    file.segments().filter(|segment| segment.p_type == PT_LOAD).try_for_each(|segment| {
        let is_whole = segment.p_offset.saturating_add(segment.p_filesz) <= bytes
            && segment.p_vaddr.saturating_add(segment.p_memsz) <= isize::MAX as u64
            && (segment.p_filesz == segment.p_memsz
                || segment.p_filesz < segment.p_memsz && segment.p_flags & PF_W != 0);
        if is_whole { map_segment(file, &segment) } else { Err(Errno::NOEXEC) }
    })
}

fn map_segment(file: &Executable, segment: &ProgramHeader) -> Result<()> {
    let rights = [(PF_R, ProtFlags::READ), (PF_W, ProtFlags::WRITE), (PF_X, ProtFlags::EXEC)];
    let access = rights.iter().filter(|it| segment.p_flags & it.0 != 0).map(|it| it.1).collect();
    let flags = MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE;
    let address = segment.p_vaddr as usize;
    let (start, offset) = (address & !(PAGE - 1), segment.p_offset & !(PAGE as u64 - 1));
    let (filled, end) = (address + segment.p_filesz as usize, address + segment.p_memsz as usize);
    let blank_pages = filled.next_multiple_of(PAGE);
    // SAFETY: the mappings replace nothing, and the bytes cleared are in the first, writable one.
    unsafe {
        mmap(start as *mut c_void, blank_pages - start, access, flags, file, offset)?;
        if end > filled {
            (filled as *mut u8).write_bytes(0, blank_pages - filled);
        }
        if end > blank_pages {
            mmap_anonymous(blank_pages as *mut c_void, end - blank_pages, access, flags)?;
        }
    }
    Ok(())
}

/// The words with which a process starts: the arguments, the environment and the auxiliary vector.
/// They are a copy, since glibc goes on using the launcher's.
unsafe fn first_stack(loaded: &Loaded, program: &CStr, arguments: Strings) -> Vec<usize> {
    // SAFETY: the kernel puts the three lists one after the other.
    unsafe {
        let arguments = exec::strings(arguments);
        let environment = exec::strings(arguments.as_ptr_range().end.add(1));
        let is_programs =
            |entry: &&_| launcher::value_of(launcher::PROGRAM, CStr::from_ptr(**entry)).is_none();
        let mut words = vec![arguments.len()];
        words.extend(arguments.iter().map(|&argument| argument as usize).chain([0]));
        words
            .extend(environment.iter().filter(is_programs).map(|&entry| entry as usize).chain([0]));

        let mut vector = environment.as_ptr_range().end.cast::<usize>();
        // Each `unsetenv` by a constructor has left one more null pointer.
        while *vector == 0 {
            vector = vector.add(1);
        }
        let pairs = (0..).map(|index| *vector.cast::<[usize; 2]>().add(index));
        for [kind, value] in pairs.take_while(|pair| pair[0] != 0) {
            let value = match kind as u64 {
                libc::AT_PHDR => loaded.table.0,
                libc::AT_PHNUM => loaded.table.1,
                libc::AT_ENTRY => loaded.entry,
                libc::AT_BASE => 0,
                libc::AT_EXECFN => program.as_ptr() as usize,
                _ => value,
            };
            words.extend([kind, value]);
        }
        words.extend([0, 0]);
        words
    }
}

unsafe fn jump(stack: &[usize], entry: usize) -> ! {
    // SAFETY: the caller has mapped the program, and nothing returns to the frames above.
    unsafe {
        asm!(
            "sub rsp, rcx",
            "and rsp, -16",
            "mov rdi, rsp",
            "rep movsb",
            "xor edx, edx",
            "jmp rax",
            in("rsi") stack.as_ptr(),
            in("rcx") size_of_val(stack),
            in("rax") entry,
            options(noreturn),
        )
    }
}
