//! Tells the command where `libkeelgram.so` will be, so that it can carry a copy: `cargo install`
//! installs nothing but programs.

#[path = "../preload/sysroot.rs"]
mod sysroot;

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

const LIBRARY: &str = "libkeelgram.so";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    sysroot::link();
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    // The library is a dependency, so Cargo finishes it before it compiles the command.
    let dependencies = out.ancestors().nth(3).map(|profile| profile.join("deps"));
    let directory = dependencies.filter(|path| path.is_dir()).unwrap_or_else(|| build_again(&out));
    let path = directory.join(LIBRARY);
    let path = path.to_str().expect("a build directory named in UTF-8");
    // Quoted for the assembler, inside a Rust format string.
    let quoted: String = path.bytes().map(|byte| format!("\\{byte:03o}")).collect();
    println!("cargo::rustc-env=LIBRARY_TO_EMBED=\"{quoted}\"");
}

/// For a Cargo that lays its build directory out in another way.
fn build_again(out: &Path) -> PathBuf {
    println!("cargo::rerun-if-changed=../engine\ncargo::rerun-if-changed=../preload");
    let status = Command::new(env::var_os("CARGO").expect("Cargo sets CARGO"))
        .args(["build", "--locked", "--release", "--package", "keelgram-preload"])
        .args(["--target", &env::var("TARGET").expect("Cargo sets TARGET")])
        .env("CARGO_TARGET_DIR", out)
        .env("CARGO_BUILD_BUILD_DIR", out)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status();
    assert!(status.is_ok_and(|status| status.success()), "could not build {LIBRARY}");
    out.join(env::var("TARGET").unwrap_or_default()).join("release")
}
