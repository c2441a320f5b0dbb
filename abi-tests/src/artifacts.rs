//! Finds the library and builds the small programs that tests run.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;
use std::{env, fs, process};

/// A path inside the checkout.
pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}

/// The directory of the Cargo profile that the running test was built with.
pub fn profile_dir() -> PathBuf {
    let test = env::current_exe().expect("the test's own path");
    test.ancestors().nth(2).expect("tests run from PROFILE/deps").to_owned()
}

/// The library under test: `$ABI_LIBRARY`, or the one of the current profile.
pub fn library() -> PathBuf {
    let path =
        env::var_os("ABI_LIBRARY").map_or(profile_dir().join("libkeelgram.so"), PathBuf::from);
    path.canonicalize().unwrap_or_else(|error| {
        panic!("{}: {error}; run `cargo build` with this profile first", path.display())
    })
}

/// Builds `examples/NAME.c`.
pub fn example(name: &str) -> PathBuf {
    build_c(&format!("examples/{name}.c"), name, &[])
}

/// Builds `abi-tests/programs/NAME.c`.
pub fn test_program(name: &str) -> PathBuf {
    build_c(&format!("abi-tests/programs/{name}.c"), name, &[])
}

/// A Rust example, which `cargo build --all-targets` builds.
pub fn cargo_example(name: &str) -> PathBuf {
    let path = profile_dir().join("examples").join(name);
    assert!(path.exists(), "{} is missing; build with --all-targets first", path.display());
    path
}

/// Compiles `source`, a path in the checkout, into a program called `name`, unless it is newer
/// than every file beside the source.
pub fn build_c(source: &str, name: &str, flags: &[&str]) -> PathBuf {
    static BUILDING: Mutex<()> = Mutex::new(());
    let _one_at_a_time = BUILDING.lock().unwrap_or_else(PoisonError::into_inner);

    let source = repository(source);
    let directory = profile_dir().join("abi-programs");
    let program = directory.join(name);
    let neighbours = fs::read_dir(source.with_file_name("")).expect("the source's directory");
    if modified(&program) > neighbours.flatten().filter_map(|file| modified(&file.path())).max() {
        return program;
    }
    fs::create_dir_all(&directory).expect("a directory for programs");
    let unfinished = directory.join(format!("{name}.{}", process::id()));
    let compiler = process::Command::new("cc")
        .args(["-O2", "-g", "-Wall", "-Wextra", "-pthread", "-o"])
        .args([&unfinished, &source])
        .args(flags)
        .output()
        .expect("a C compiler");
    assert!(compiler.status.success(), "{}", String::from_utf8_lossy(&compiler.stderr));
    fs::rename(unfinished, &program).expect("the program's final name");
    program
}

fn modified(path: &Path) -> Option<SystemTime> {
    fs::metadata(path).and_then(|file| file.modified()).ok()
}
