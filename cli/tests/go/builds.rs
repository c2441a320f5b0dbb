//! The ways to build a Go program, with each toolchain under test.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::{env, process};

use harness::{Command, Host, installed, profile_dir, repository, require};

use crate::launched;

/// Where Debian installs the sources of Go libraries.
pub const LIBRARIES: &str = "/usr/share/gocode";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Linking {
    /// Stripped, with no cgo.
    Static,
    /// With cgo, by Go's own linker.
    Dynamic,
    /// With no cgo, but with the system's loader.
    PositionIndependent,
    /// With cgo, by the system's linker, stripped even of its build id.
    External,
    StaticWithCgo,
}

pub struct Build {
    go: String,
    pub linking: Linking,
}

/// Runs `test` for each way of linking and each toolchain in `ABI_GO`, on a new host each time.
pub fn each_build(linkings: &[Linking], test: impl Fn(&Host, &Build)) {
    for go in env::var("ABI_GO").unwrap_or("go".into()).split_whitespace() {
        require!(installed(&[go]));
        for &linking in linkings {
            println!("{go}, {linking:?}");
            test(&require!(Host::new()), &Build { go: go.into(), linking });
        }
    }
}

impl Build {
    /// A program of `abi-tests/programs/go`.
    pub fn program(&self, name: &str) -> PathBuf {
        self.compile(name, &["build"], &repository(&format!("abi-tests/programs/go/{name}")))
    }

    /// The tests of a package of the standard library.
    pub fn tests_of(&self, package: &str) -> PathBuf {
        self.compile(package, &["test", "-c", "-vet=off"], Path::new(package))
    }

    /// A static program needs the command. The others need only the library.
    pub fn routed(&self, host: &Host, program: &Path) -> Command {
        match self.linking {
            Linking::Static => launched(host, program),
            _ => host.command(program).routed("5000-5999"),
        }
    }

    fn compile(&self, name: &str, action: &[&str], package: &Path) -> PathBuf {
        static BUILT: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
        let directory = profile_dir().join("abi-programs/go");
        let build = format!("{}-{:?}", self.go.replace('/', "_"), self.linking);
        let program = directory.join(build).join(name);
        let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
        if built.contains(&program) {
            return program;
        }
        let (cgo, flag) = match self.linking {
            Linking::Static => ("0", "-ldflags=-s -w"),
            Linking::Dynamic => ("1", "-buildmode=exe"),
            Linking::PositionIndependent => ("0", "-buildmode=pie"),
            Linking::External => ("1", "-ldflags=-s -w -buildid= -linkmode=external"),
            Linking::StaticWithCgo => ("1", "-ldflags=-linkmode=external -extldflags=-static"),
        };
        let mut go = process::Command::new(&self.go);
        go.args(action).arg(flag).arg("-o").arg(&program);
        if package.is_absolute() {
            go.current_dir(package);
        } else {
            go.arg(package);
        }
        go.envs([
            ("CGO_ENABLED", cgo),
            ("CC", "cc"),
            ("GO111MODULE", "off"),
            ("GOPATH", LIBRARIES),
        ]);
        let output = go.env("GOCACHE", directory.join("cache")).output().expect("a Go toolchain");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        built.insert(program.clone());
        program
    }
}
