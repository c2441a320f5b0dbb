//! Go programs, which make their system calls without libc.

mod builds;
#[path = "../common/mod.rs"]
mod common;
mod processes;
mod refusals;
mod servers;
mod traffic;

use std::path::Path;

use harness::{Command, Host};

/// The program under `keelgram run`. The command hands on the variables that collect its counters.
fn launched(host: &Host, program: &Path) -> Command {
    let command = common::keelgram(host, "run --").arg(program);
    command.routed("5000-5999").env("LD_PRELOAD", "")
}
