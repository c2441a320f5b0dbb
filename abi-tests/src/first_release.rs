//! Builds the library of the first release, which every later one must talk to.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{FlockOperation, flock};

use crate::{Skip, installed, profile_dir, repository};

const COMMIT: &str = "83f1a8e03d37e4b5886e6065a50b0c3dc7fcec1c";

/// Arguments: the clone, the commit, the target directory, and the library to make. The commit gets
/// a target directory of its own, since Cargo would take its crates for the checkout's. That starts
/// as a copy of what the two have in common.
const BUILD: &str = r#"
    work=$4.build
    rm -rf "$work"
    mkdir -p "$work/target/quick"
    git -C "$1" archive "$2" | tar -x -C "$work"
    if [[ -d $3/quick ]]; then
        (cd "$3/quick" && tar -c --exclude '*keelgram*' .fingerprint build deps/lib* deps/*.d) |
            tar -x -C "$work/target/quick" || true
    fi
    cd "$work"
    CARGO_INCREMENTAL=0 cargo build --locked --profile quick --workspace --lib --target-dir target
    mv target/quick/libkeelgram.so "$4"
    rm -rf "$work"
"#;

/// The first release's `libkeelgram.so`, built once from the clone's own history.
pub fn first_release() -> Result<PathBuf, Skip> {
    let target = profile_dir().with_file_name("");
    let library = target.join(format!("libkeelgram-{COMMIT:.7}.so"));
    let clone = File::open(repository("Cargo.toml")).expect("the workspace's manifest");
    flock(&clone, FlockOperation::LockExclusive).expect("one build at a time");
    if library.exists() {
        return Ok(library);
    }
    installed(&["git"])?;
    let root = repository("");
    let lookup =
        as_owner_of(&root, "git").arg("-C").arg(&root).args(["cat-file", "-e", COMMIT]).output();
    if !lookup.is_ok_and(|lookup| lookup.status.success()) {
        return Err(Skip(format!(
            "this clone lacks commit {COMMIT:.7}, the first release, so NOTHING shows that this \
             build can talk to it; `git fetch --unshallow` brings it"
        )));
    }
    let mut build = as_owner_of(&target, "bash");
    build.args(["-euo", "pipefail", "-c", BUILD, "bash"]).arg(&root).arg(COMMIT);
    let built = build.args([&target, &library]).output().expect("bash");
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    Ok(library)
}

/// Under `sudo`, the clone, the toolchain and its caches are still the user's.
fn as_owner_of(path: &Path, program: &str) -> Command {
    let owner = fs::metadata(path).expect("a directory of the checkout");
    let mut command = Command::new("setpriv");
    if owner.uid() != rustix::process::geteuid().as_raw() {
        command.args(
            format!("--reuid {} --regid {} --clear-groups", owner.uid(), owner.gid()).split(' '),
        );
    }
    command.arg(program);
    command
}
