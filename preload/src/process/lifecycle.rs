//! The library's part in the life of a process: load, `fork` and exit.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8};

use keelgram_ops::stats::{self, Counter};
use keelgram_ops::{log, settings};
use keelgram_socket::{Frozen, Runtime, lifecycle as engine};
use keelgram_sys::fork_lock::{self, Guard};
use keelgram_sys::lock::Freeze;
use keelgram_sys::section::{Recall, Section};
use keelgram_sys::{background, process};

use crate::fd::files::{File, STRUCTURE};
use crate::fd::{files, select_limit, table};
use crate::process::{allocator, inherit};
use crate::real::{Handler, hooks};
use crate::{call, go, real, sandbox, sanitizers};

const NEW: u8 = 0;
const ACTIVE: u8 = 1;
/// Another copy of the library comes first in this process, the settings route nothing, or a
/// seccomp filter forbids it.
const IDLE: u8 = 2;

static STATE: AtomicU8 = AtomicU8::new(NEW);

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn load() {
        log::abort_on_panic();
        Section::enter().inspect(|_| real::find_all());
        call::inside(|| {
            start();
            go::load();
        });
    }
    load
};

#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = before_exit;

unsafe extern "C" {
    safe fn __cxa_at_quick_exit(handler: extern "C" fn(), library: *mut c_void) -> c_int;
}

hooks! {
    /// What `pthread_atfork` calls, perhaps from a constructor that runs before this library's.
    fn __register_atfork(prepare: Handler, parent: Handler, child: Handler, library: *mut c_void) -> c_int {
        watch_forks();
        // SAFETY: the program's own arguments.
        unsafe { real::__register_atfork(prepare, parent, child, library) }
    }

    /// Lets a second copy of the library find the first.
    fn keelgram_instance() -> *const AtomicU8 {
        &raw const STATE
    }
}

/// Returns whether the library has work in this process. Another library's constructor may get here
/// before this one's has run.
#[inline]
pub fn start() -> bool {
    match STATE.load(Acquire) {
        NEW => start_once(),
        state => state == ACTIVE,
    }
}

#[cold]
fn start_once() -> bool {
    static ONCE: std::sync::Once = std::sync::Once::new();
    ONCE.call_once(|| {
        let is_active = is_first_copy() && sandbox::admits_library() && {
            log::init();
            !settings::get().udp_ports.is_empty() || settings::get().family.is_some()
        };
        STATE.store(if is_active { ACTIVE } else { IDLE }, Release);
        if is_active {
            process::id();
            background::prepare();
            sanitizers::look_for_race_detector();
            if !settings::get().udp_ports.is_empty() {
                files::expect_sockets();
            }
            watch_forks();
            // The first handler registered runs last, after the program's have sent what they will.
            __cxa_at_quick_exit(before_exit, std::ptr::null_mut());
            select_limit::measure_inherited_table();
            inherit::take_up_sockets();
        }
    });
    STATE.load(Acquire) == ACTIVE
}

/// The first handlers registered run closest to the fork. Were another library's to run inside these,
/// it could wait for a thread that is waiting for a lock of ours.
fn watch_forks() {
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    if !IS_WATCHING.swap(true, Relaxed) {
        let [prepare, parent, child] = [before_fork, in_parent, in_child].map(Some);
        // SAFETY: the handlers are this library's, which is never unloaded.
        unsafe { real::__register_atfork(prepare, parent, child, std::ptr::null_mut()) };
    }
}

fn is_first_copy() -> bool {
    is_first_in(libc::RTLD_DEFAULT).unwrap_or(true)
}

/// Call from the constructor. Until that has run, the program's scope lacks a library that `dlopen`
/// brought.
pub fn is_preloaded() -> bool {
    // SAFETY: the program itself is open already.
    is_first_in(unsafe { libc::dlopen(std::ptr::null(), libc::RTLD_LAZY) }) == Some(true)
}

/// `None` if no copy is there.
fn is_first_in(scope: *mut c_void) -> Option<bool> {
    type Instance = Option<extern "C" fn() -> *const AtomicU8>;
    // SAFETY: whatever has this name is `keelgram_instance`.
    unsafe {
        let first = libc::dlsym(scope, c"keelgram_instance".as_ptr());
        let first = std::mem::transmute::<*mut c_void, Instance>(first);
        first.map(|instance| instance() == &raw const STATE)
    }
}

/// Call inside a section, before the process ends or executes another program.
pub fn leave() {
    engine::finish(Runtime::get());
    engine::set_leaving(Runtime::get(), true);
}

/// The process has failed to leave.
pub fn stay() {
    call::with_table(|| engine::set_leaving(Runtime::get(), false));
}

pub extern "C" fn before_exit() {
    if stats::exists() {
        call::with_table(|| {
            engine::count_late_arrivals(Runtime::get(), leave);
            write_report();
        });
    }
}

pub fn write_report() {
    if stats::exists() {
        stats::set(Counter::Allocations, allocator::allocations());
        stats::report::write_at_exit();
    }
}

/// No socket is routed from now on.
pub fn become_idle() {
    STATE.store(IDLE, Release);
}

/// Everything that the forking thread holds, so that the child finds no lock taken and nothing half
/// changed.
struct Forking {
    engine: Frozen,
    epolls: Vec<Arc<File>>,
    structure: Guard<'static, ()>,
    section: Section,
}

thread_local! {
    static FORKING: Cell<Option<ManuallyDrop<Forking>>> = const { Cell::new(None) };
}

pub extern "C" fn before_fork() {
    let is_active = STATE.load(Acquire) == ACTIVE;
    let Some(section) = is_active.then(Section::enter).flatten() else { return };
    FORKING.set(Some(ManuallyDrop::new(fork_lock::for_fork(|| freeze(section)))));
}

fn freeze(section: Section) -> Forking {
    let structure = STRUCTURE.lock();
    let mut epolls = Vec::new();
    for (fd, file) in files::all() {
        files::note_shared(&file);
        if let Some(epoll) = file.epoll.as_ref().filter(|_| file.record.lock().descriptors[0] == fd)
        {
            // SAFETY: `epolls` keeps it in place until `after_fork` thaws it.
            unsafe { epoll.before_fork().freeze() };
            epolls.push(file);
        }
    }
    let engine = Runtime::get().freeze();
    // SAFETY: a static, which `after_fork` thaws.
    unsafe { allocator::fork_lock().freeze() };
    Forking { engine, epolls, structure, section }
}

pub extern "C" fn in_parent() {
    after_fork(false);
}

pub extern "C" fn in_child() {
    after_fork(true);
}

fn after_fork(is_child: bool) {
    let Some(forking) = FORKING.take() else { return };
    let Forking { engine, epolls, structure, section } = ManuallyDrop::into_inner(forking);
    // SAFETY: `before_fork` froze these on this thread.
    unsafe {
        allocator::fork_lock().thaw();
        epolls.iter().flat_map(|file| &file.epoll).for_each(|epoll| epoll.fork_lock().thaw());
    }
    if is_child {
        fork_lock::begin_child();
        Recall::forget_in_child();
        engine.resume_in_child();
        select_limit::begin_in_child();
        table::known(0, i32::MAX).for_each(table::forget_plain_waiters);
        table::known(0, i32::MAX).for_each(table::reset_lane);
        epolls.iter().flat_map(|file| &file.epoll).for_each(|epoll| epoll.begin_in_child());
    } else {
        drop(engine);
    }
    drop(structure);
    drop(epolls);
    drop(section);
}
