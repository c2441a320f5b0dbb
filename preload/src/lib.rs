//! `libkeelgram.so`: libc's entry points, the descriptor table and waiting.
//!
//! A hook first looks its descriptor up, with no lock and no allocation, and hands anything foreign
//! to the real function. For a routed socket it enters a section (see `call`), turns the C arguments
//! into slices (`abi`) and calls the engine.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64", target_env = "gnu")))]
compile_error!("Keelgram needs x86-64 Linux with glibc");

mod abi;
mod call;
mod clock;
mod deep_binding;
mod fd;
mod go;
mod hooks;
mod process;
mod real;
mod sandbox;
mod sanitizers;
mod uring;
mod wait;
