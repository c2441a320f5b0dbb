//! The way from Go's code into the library and back.
//!
//! A goroutine's stack may have almost no room, so nothing is written to it. The registers go into a
//! thread-local record, and the call runs on a stack that the thread keeps for the purpose. Go's
//! signal handlers have a stack of their own too, and leave alone a thread that is not in Go's code.
//! Like a system call, the switch may use `rcx` and `r11`.

use std::arch::{asm, naked_asm};
use std::cell::Cell;
use std::ffi::{c_long, c_void};
use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};

use keelgram_sys::{Errno, Result};
use rustix::mm::{MprotectFlags, mprotect, munmap};

use super::calls::{self, Child, Outcome};
use super::patch::PAGE;

pub const STACK_BYTES: usize = 256 << 10;
const SYSCALL_BYTES: usize = 2;

/// The assembly below lists these in the same order.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Registers {
    /// `rax`: the call's number, and then its result.
    value: c_long,
    /// `rdi`, `rsi`, `rdx`, `r10`, `r8` and `r9`.
    arguments: [usize; 6],
    /// `rbx`, `rbp`, and `r12` to `r15`.
    preserved: [usize; 6],
    stack_pointer: usize,
    /// `rcx`: the site's `syscall` instruction, and then where to go on.
    next: usize,
}

impl Registers {
    pub fn number(&self) -> c_long {
        self.value
    }

    pub fn arguments(&self) -> [usize; 6] {
        self.arguments
    }

    /// As they are once the call has returned `value`.
    fn returning(self, value: c_long) -> Self {
        Self { value, next: self.next + SYSCALL_BYTES, ..self }
    }

    /// As the child of this `clone` finds them.
    pub fn of_new_thread(self) -> Self {
        Self { stack_pointer: self.arguments[1], ..self.returning(0) }
    }
}

#[repr(C)]
struct Thread {
    registers: Cell<Registers>,
    /// The top of the stack for calls, or 0.
    stack: Cell<usize>,
    /// Where `fork` goes on.
    after_fork: Cell<usize>,
    /// The record and the stack are in use, so a signal handler's calls go straight to the kernel.
    is_busy: Cell<bool>,
    /// Set only in a child process, which may share this record with its suspended parent.
    child: Cell<Child>,
    owner: Cell<StackOwner>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
enum StackOwner {
    Nobody,
    /// It is a mapping, which the key's destructor removes.
    Key,
    /// It is the rest of the stack that glibc gave the thread, below the frame of `host`.
    Host,
}

thread_local! {
    // SAFETY: zeros are valid for every field.
    static THREAD: Thread = const { unsafe { std::mem::zeroed() } };
}

/// From the thread pointer to `THREAD`. In a preloaded library it is the same for every thread.
static OFFSET: AtomicUsize = AtomicUsize::new(0);
static STACK_KEY: AtomicU32 = AtomicU32::new(0);

/// Returns the address that trampolines jump to.
pub fn prepare() -> Result<usize> {
    let thread_pointer: usize;
    let mut key = 0;
    // SAFETY: the first word of glibc's thread block is its own address.
    let error = unsafe {
        asm!("mov {}, fs:[0]", out(reg) thread_pointer, options(nostack, readonly));
        libc::pthread_key_create(&raw mut key, Some(free_stack))
    };
    if error != 0 {
        return Err(Errno::from_raw_os_error(error));
    }
    STACK_KEY.store(key, Relaxed);
    let record = THREAD.with(|thread| std::ptr::from_ref(thread) as usize);
    OFFSET.store(record.wrapping_sub(thread_pointer), Relaxed);
    Ok(enter as *const () as usize)
}

/// Runs Go's code on this thread, from `registers` until it asks for the thread to end.
///
/// # Safety
/// They must be those of a new thread of Go's.
pub unsafe fn run_as_go_thread(registers: Registers) {
    THREAD.with(|thread| {
        thread.registers.set(registers);
        thread.owner.set(StackOwner::Host);
        // SAFETY: the caller's contract.
        unsafe { host(thread) }
    });
}

extern "C" fn on_call(thread: &Thread) {
    if thread.owner.get() == StackOwner::Nobody {
        adopt_stack(thread);
    }
    let registers = thread.registers.get();
    // SAFETY: the program promises of the arguments what the kernel asks.
    thread.registers.set(match unsafe { calls::make(&registers, thread.child.get()) } {
        Outcome::Returned(value) => registers.returning(value),
        Outcome::Fork(child) => {
            thread.child.set(child);
            thread.after_fork.set(registers.next + SYSCALL_BYTES);
            Registers { next: fork as *const () as usize, ..registers }
        }
        Outcome::EndThread if thread.owner.get() == StackOwner::Host => {
            let next = leave_host as *const () as usize;
            Registers { stack_pointer: thread.stack.get(), next, ..registers }
        }
        Outcome::EndThread | Outcome::ForKernel => return,
    });
}

#[cold]
fn adopt_stack(thread: &Thread) {
    let bottom = (thread.stack.get() - STACK_BYTES) as *mut c_void;
    thread.owner.set(StackOwner::Key);
    // SAFETY: `enter` has just mapped it, and its lowest page is not in use.
    unsafe {
        let _ = mprotect(bottom, PAGE, MprotectFlags::empty());
        libc::pthread_setspecific(STACK_KEY.load(Relaxed), bottom);
    }
}

unsafe extern "C" fn free_stack(bottom: *mut c_void) {
    THREAD.with(|thread| {
        thread.stack.set(0);
        thread.owner.set(StackOwner::Nobody);
    });
    // SAFETY: the thread is ending, on its own stack.
    let _ = unsafe { munmap(bottom, STACK_BYTES) };
}

/// Repeats a line for each of `Registers`, with `\r` as its name and `.Lplace` as its offset.
macro_rules! for_each_register {
    ($line:literal) => {
        concat!(
            ".set .Lplace, 0\n",
            ".irp r, rax, rdi, rsi, rdx, r10, r8, r9, rbx, rbp, r12, r13, r14, r15, rsp, rcx\n",
            $line,
            "\n.set .Lplace, .Lplace + 8\n.endr",
        )
    };
}

#[unsafe(naked)]
unsafe extern "C" fn enter() {
    naked_asm!(
        "mov r11, fs:[0]",
        "add r11, [rip + {offset}]",
        "cmp byte ptr [r11 + {is_busy}], 0",
        "je 2f",
        "jmp rcx",
        "2:",
        "mov byte ptr [r11 + {is_busy}], 1",
        for_each_register!(r"mov [r11 + .Lplace], \r"),
        "mov rbx, r11",
        "mov rax, [rbx + {stack}]",
        "test rax, rax",
        "jz 5f",
        "3:",
        "mov rsp, rax",
        "mov rdi, rbx",
        "call {on_call}",
        "4:",
        "mov r11, rbx",
        "jmp {resume}",

        // The thread's first call.
        "5:",
        "mov eax, {mmap}",
        "xor edi, edi",
        "mov esi, {bytes}",
        "mov edx, {access}",
        "mov r10d, {flags}",
        "mov r8, -1",
        "xor r9d, r9d",
        "syscall",
        "test rax, rax",
        "js 6f",
        "add rax, {bytes}",
        "mov [rbx + {stack}], rax",
        "jmp 3b",
        // With no stack the call fails as `mmap` did, unless it is the one that cannot fail.
        "6:",
        "cmp qword ptr [rbx], {exit_group}",
        "je 4b",
        "mov [rbx], rax",
        "add qword ptr [rbx + {next}], {syscall_bytes}",
        "jmp 4b",
        offset = sym OFFSET,
        on_call = sym on_call,
        resume = sym resume,
        is_busy = const offset_of!(Thread, is_busy),
        stack = const offset_of!(Thread, stack),
        next = const offset_of!(Registers, next),
        mmap = const libc::SYS_mmap,
        exit_group = const libc::SYS_exit_group,
        bytes = const STACK_BYTES,
        access = const libc::PROT_READ | libc::PROT_WRITE,
        flags = const libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_STACK,
        syscall_bytes = const SYSCALL_BYTES,
    )
}

/// Returns to Go with the registers of the record in `r11`.
#[unsafe(naked)]
unsafe extern "C" fn resume() {
    naked_asm!(
        for_each_register!(r"mov \r, [r11 + .Lplace]"),
        // Go keeps zero there, and nothing in the other vector registers across a call.
        "xorps xmm15, xmm15",
        "mov byte ptr [r11 + {is_busy}], 0",
        "jmp rcx",
        is_busy = const offset_of!(Thread, is_busy),
    )
}

/// Makes a child with Go's registers and stack. One that shares the record may end in the middle of
/// a call, so the parent puts the record right.
#[unsafe(naked)]
unsafe extern "C" fn fork() {
    naked_asm!(
        "syscall",
        "mov r11, fs:[0]",
        "add r11, [rip + {offset}]",
        "test rax, rax",
        "jz 2f",
        "mov byte ptr [r11 + {child}], {none}",
        "mov byte ptr [r11 + {is_busy}], 0",
        "2:",
        "jmp [r11 + {after_fork}]",
        offset = sym OFFSET,
        child = const offset_of!(Thread, child),
        none = const Child::No as u8,
        is_busy = const offset_of!(Thread, is_busy),
        after_fork = const offset_of!(Thread, after_fork),
    )
}

/// Returns by way of `leave_host`.
#[unsafe(naked)]
unsafe extern "C" fn host(thread: &Thread) {
    naked_asm!(
        // The last one only aligns the stack.
        ".irp r, rbx, rbp, r12, r13, r14, r15, rax",
        r"push \r",
        ".endr",
        "mov [rdi + {stack}], rsp",
        "mov r11, rdi",
        "jmp {resume}",
        stack = const offset_of!(Thread, stack),
        resume = sym resume,
    )
}

#[unsafe(naked)]
unsafe extern "C" fn leave_host() {
    naked_asm!(".irp r, rax, r15, r14, r13, r12, rbp, rbx", r"pop \r", ".endr", "ret")
}
