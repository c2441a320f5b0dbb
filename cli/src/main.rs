//! The `keelgram` command.

mod capture;
mod doctor;
mod executable;
mod flags;
mod launcher;
mod library;
mod network;
mod ping;
mod procfs;
mod run;
mod sigpipe;
mod stat;
mod text;
mod unrouted;

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::{error, fmt, fs};

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser, Subcommand};

/// Reliable, ordered datagrams at memory and RDMA speed, for unmodified programs
#[derive(Parser)]
#[command(name = "keelgram", version)]
struct Arguments {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Run a program with the library preloaded
    ///
    /// The settings are checked first, and a bad one ends the command with status 2. Otherwise the
    /// program takes this process's place, so signals and the exit status are its own.
    #[command(after_help = "Example: keelgram run --udp-ports 5000 -- nc -u -l 5000")]
    Run(run::Options),
    /// Show sockets, sessions, rates, fallbacks and losses
    ///
    /// Covers every process that the caller may inspect: its own user's, or all of them for root.
    /// The processes take no part in it.
    Stat(stat::Options),
    /// Write routed datagrams as pcapng, for tcpdump and Wireshark
    ///
    /// Attaches to running programs: the caller's own, or any for root. They never wait for it, and
    /// at its end it says how many datagrams it missed.
    #[command(after_help = "Example: keelgram capture --port 53 --write - | tcpdump -n -r -")]
    Capture(capture::Options),
    /// Time round trips to a host on each rail and link
    ///
    /// The status is 0 if the host answered on any of them.
    Ping(ping::Options),
    /// Check this host and the settings, and optionally a peer
    ///
    /// Each fault comes with its remedy. The status is 1 if there is a problem, and 0 if there are
    /// only warnings.
    Doctor(doctor::Options),
    /// Print the library's path, for LD_PRELOAD
    Lib,
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a directory
    Man { directory: PathBuf },
}

/// A mistake in what the user asked for, which ends the command with status 2.
#[derive(Debug)]
struct Misuse(String);

impl fmt::Display for Misuse {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl error::Error for Misuse {}

fn main() -> ExitCode {
    sigpipe::restore_default();
    let outcome = match ping::probe::assignment() {
        Some(plan) => ping::probe::run(&plan).map(|()| ExitCode::SUCCESS),
        None => perform(Arguments::parse().action),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("keelgram: {error:#}");
        if error.is::<Misuse>() { 2 } else { 1 }.into()
    })
}

fn perform(action: Action) -> Result<ExitCode> {
    match action {
        Action::Run(options) => return run::run(options),
        Action::Stat(options) => stat::run(&options)?,
        Action::Capture(options) => capture::run(&options)?,
        Action::Ping(options) => ping::run(&options)?,
        Action::Doctor(options) => return doctor::run(&options),
        Action::Lib => {
            io::stdout().write_all(&[library::path()?.as_os_str().as_bytes(), b"\n"].concat())?;
        }
        Action::Completions { shell } => {
            clap_complete::generate(
                shell,
                &mut Arguments::command(),
                "keelgram",
                &mut io::stdout(),
            );
        }
        Action::Man { directory } => {
            let command = Arguments::command().disable_help_subcommand(true);
            fs::create_dir_all(&directory)
                .and_then(|()| clap_mangen::generate_to(command, &directory))
                .with_context(|| format!("cannot write to {directory:?}"))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
