//! Runs real programs, with and without the library, on hosts made of namespaces.
//!
//! ```no_run
//! use harness::{Host, example, require};
//!
//! let host = require!(Host::new());
//! let stream = || host.command(example("numbered_stream")).routed("5000");
//! let receiver = stream().words("receive --bind 127.0.0.1:5000").spawn().ready();
//! let sent = stream().words("send --to 127.0.0.1:5000 --count 100").succeed();
//! assert_eq!(receiver.succeed().field("received"), 100);
//! assert_eq!(sent.counter("tx_shm"), 101);
//! host.assert_kernel_bypassed();
//! ```
//!
//! Every wait has a deadline and panics with what the program printed. Dropping a [`Process`]
//! kills it, and dropping a [`Host`] kills whatever still runs there, daemons included.

mod artifacts;
pub mod cases;
mod command;
mod first_release;
mod host;
mod output;
mod process;
mod qperf;
mod skip;
mod wait;

pub use artifacts::{
    build_c, cargo_example, example, library, profile_dir, repository, test_program,
};
pub use command::{Command, NOBODY, PYTHON};
pub use first_release::first_release;
pub use host::{Host, KernelUdp};
pub use output::Output;
pub use process::Process;
pub use qperf::run_qperf;
pub use rustix::process::Signal;
pub use skip::{Skip, installed, other_users};
pub use wait::{MachineDelay, PATIENCE, eventually, knob, wait_until};
