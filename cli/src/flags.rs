//! A flag for each `KEELGRAM_*` variable.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;

use clap::{Arg, ArgMatches, Args, Command, FromArgMatches, ValueHint, value_parser};
use keelgram_ops::settings::{self, Problem, Settings, VARIABLES, Variable};

use crate::Misuse;

/// The others appear only in `--help`.
const COMMON: [&str; 6] = ["udp-ports", "links", "rails", "peers", "log", "stats-file"];

/// The environment's settings, overridden by flags.
#[derive(Clone, Debug, Default)]
pub struct Flags(BTreeMap<OsString, OsString>);

impl Flags {
    /// What a child must find in its environment to have these settings.
    pub fn variables(&self) -> impl Iterator<Item = (&OsString, &OsString)> {
        self.0.iter()
    }

    /// Names that were meant as settings and are none.
    pub fn unknown_names(&self) -> impl Iterator<Item = &OsString> {
        self.0.keys().filter(|name| VARIABLES.iter().all(|variable| variable.name != *name))
    }

    pub fn load(&self) -> (Settings, Vec<Problem>) {
        settings::load(self.variables())
    }

    /// Makes these the settings of the engine in this process, unless a value is bad.
    pub fn install(&self) -> Result<(), Misuse> {
        settings::install(self.checked()?);
        keelgram_ops::log::init();
        self.load().1.iter().for_each(|problem| eprintln!("keelgram: warning: {problem}"));
        Ok(())
    }

    pub fn checked(&self) -> Result<Settings, Misuse> {
        let (settings, problems) = self.load();
        match problems.iter().find(|problem| problem.is_fatal()) {
            Some(problem) => Err(Misuse(problem.to_string())),
            None => Ok(settings),
        }
    }
}

fn flag_name(variable: &Variable) -> String {
    variable.name.trim_start_matches("KEELGRAM_").to_ascii_lowercase().replace('_', "-")
}

impl Args for Flags {
    fn augment_args(command: Command) -> Command {
        command.args(VARIABLES.iter().map(|variable| {
            let name = flag_name(variable);
            let is_file = name.ends_with("-file");
            Arg::new(variable.name)
                .hide_short_help(!COMMON.contains(&name.as_str()))
                .long(name)
                .value_name(if is_file { "FILE" } else { "VALUE" })
                .value_hint(if is_file { ValueHint::FilePath } else { ValueHint::Other })
                .value_parser(value_parser!(OsString))
                .overrides_with(variable.name)
                .help(format!("{}: {}", variable.name, variable.accepted))
                .help_heading("Settings")
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut flags = Self(env::vars_os().filter(|(name, _)| settings::is_ours(name)).collect());
        flags.update_from_arg_matches(matches)?;
        Ok(flags)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        for variable in VARIABLES {
            if let Some(value) = matches.get_one::<OsString>(variable.name) {
                self.0.insert(variable.name.into(), value.clone());
            }
        }
        Ok(())
    }
}
