//! The front end for Go, which makes its system calls without libc.
//!
//! Before any Go code runs, the few places that make them are diverted (`patch`) to a routine that
//! changes stacks (`switch`) and hands each call to the hook of the same name (`calls`). Go without
//! cgo is given glibc's threads (`threads`), and a static program is mapped into a process that has
//! the library (`exec`, `launch`). Nothing here depends on the layout of the runtime's structures.

mod calls;
pub mod exec;
mod launch;
mod own_file;
mod patch;
mod switch;
mod threads;

use std::ffi::{c_int, c_void};
use std::fmt::Display;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use keelgram_executable::Image;
use keelgram_executable::go::{self, Sites};
use keelgram_ops::settings;

use crate::process::lifecycle;

static IS_DIVERTED: AtomicBool = AtomicBool::new(false);

/// Whether this is a Go program whose calls come here.
pub fn is_diverted() -> bool {
    IS_DIVERTED.load(Relaxed)
}

/// Call from the constructor, inside a section.
pub fn load() {
    if !is_wanted() {
        return;
    }
    exec::note_launcher(false);
    // Go keeps its goroutine in that word, so most other programs are told apart by this alone.
    let Some(image) = main_program().filter(Image::has_thread_word) else { return };
    match go::inspect(&image) {
        None => {}
        Some(Err(why)) => warn_unrouted(why),
        Some(Ok(_)) if !lifecycle::is_preloaded() => {
            warn_unrouted("it has started without the library")
        }
        Some(Ok(sites)) => _ = divert(&image, &sites),
    }
}

fn is_wanted() -> bool {
    lifecycle::start() && settings::get().go
}

/// Returns whether the program's calls now come here. If not, it is as it was.
fn divert(image: &Image<'_>, sites: &Sites) -> bool {
    let result = switch::prepare().and_then(|entry| patch::apply(image, sites, entry));
    match result {
        Ok(()) => tracing::debug!("diverted {} system call sites of Go", sites.all.len()),
        Err(error) => warn_unrouted(format_args!("its code may not be changed here: {error}")),
    }
    IS_DIVERTED.store(result.is_ok(), Relaxed);
    result.is_ok()
}

fn warn_unrouted(why: impl Display) {
    tracing::warn!("this Go program runs unrouted, because {why}");
}

fn main_program() -> Option<Image<'static>> {
    unsafe extern "C" fn first(info: *mut libc::dl_phdr_info, _: usize, out: *mut c_void) -> c_int {
        // SAFETY: the loader describes the program that it mapped, and `out` is `image` below.
        unsafe {
            let libc::dl_phdr_info { dlpi_addr, dlpi_phdr, dlpi_phnum, .. } = *info;
            *out.cast() = Some(Image::new(dlpi_addr as usize, dlpi_phdr.cast(), dlpi_phnum.into()));
        }
        1
    }
    let mut image = None::<Image<'static>>;
    // SAFETY: the callback writes only to `image`.
    unsafe { libc::dl_iterate_phdr(Some(first), (&raw mut image).cast()) };
    image
}
