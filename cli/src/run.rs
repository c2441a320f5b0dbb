//! `keelgram run`: becomes the program, so that its signals and exit status are its own.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::{env, path};

use anyhow::Result;
use clap::ValueHint;
use keelgram_executable::launcher;

use crate::executable::Obstacle;
use crate::flags::Flags;
use crate::{executable, library, network, sigpipe};

#[derive(clap::Args)]
pub struct Options {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
    #[command(flatten)]
    flags: Flags,
}

pub fn run(Options { command: words, flags }: Options) -> Result<ExitCode> {
    let settings = flags.checked()?;
    for rail in network::absent_rails(&settings).unwrap_or_default() {
        eprintln!("keelgram: warning: {rail}");
    }
    let program = &words[0];
    let launcher = env::current_exe().ok().filter(|_| settings.go);
    let mut can_load = true;
    let mut command = match launcher.as_ref().zip(executable::static_go(program)) {
        Some((launcher, file)) => {
            let mut command = Command::new(launcher);
            command.arg0(program).env(launcher::PROGRAM, file);
            command
        }
        None => {
            if let Some((file, obstacle)) = executable::obstacle(program) {
                eprintln!("keelgram: warning: {file:?} {obstacle}");
                // Where glibc's loader passes over a library that it cannot load, musl's gives up.
                can_load = obstacle != Obstacle::Musl;
            }
            Command::new(program)
        }
    };
    command.envs(launcher.map(|path| (launcher::PATH, path)));
    command.args(&words[1..]).envs(flags.variables());
    let preload = if can_load { library::added_to_preload } else { library::removed_from_preload };
    command.env("LD_PRELOAD", preload(&library::path()?));
    // The program's children may start in other directories.
    for (name, file) in [
        ("KEELGRAM_LOG_FILE", settings.log_file),
        ("KEELGRAM_STATS_FILE", settings.stats_file),
        ("KEELGRAM_SHARED_DIR", settings.shared_dir),
        ("KEELGRAM_KEY_FILE", settings.key_file),
    ] {
        if let Some(file) = file {
            command.env(name, path::absolute(file)?);
        }
    }

    sigpipe::pass_on(&mut command);
    let error = command.exec();
    eprintln!("keelgram: cannot run {program:?}: {error}");
    if words.iter().any(|word| word == "--") {
        eprintln!("keelgram: if it belongs to a flag's list, join the list with commas");
    }
    // As a shell would.
    Ok(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }.into())
}
