//! The engine as a plain Rust library.

use std::process::Command;
use std::{env, fs};

use harness::{Host, cargo_example, example, profile_dir, repository, require};

#[test]
fn the_example_echoes_on_one_host_and_between_two() {
    let (a, b) = require!(Host::pair(1));
    let echo = |host: &Host| host.command(cargo_example("echo"));
    let _server = echo(&b).arg("10.77.1.2:4000").spawn().ready();
    for (host, local) in [(&b, "10.77.1.2:0"), (&a, "10.77.1.1:0")] {
        let asked = echo(host).args([local, "10.77.1.2:4000", "hello"]).succeed();
        assert_eq!((&*asked.stdout, &*asked.stderr), ("10.77.1.2:4000 says hello\n", ""));
    }
}

#[test]
fn its_sockets_share_their_ports_with_preloaded_programs() {
    let host = require!(Host::new());
    let server = host.command(example("rds_echo")).preload().words("serve 127.0.0.1:4000");
    let _server = server.spawn().ready();
    let echo = |arguments| host.command(cargo_example("echo")).words(arguments);
    echo("127.0.0.1:0 127.0.0.1:4000 hello").succeed().assert_printed("says hello");
    echo("127.0.0.1:4000").run().assert_printed("AddrInUse");
}

/// Nothing of this workspace's own manifest, such as a `[patch]`, reaches such a crate.
#[test]
fn a_crate_outside_the_workspace_builds_without_libclang_or_rdma_headers() {
    let root = profile_dir().with_file_name("dependent");
    fs::create_dir_all(root.join("src")).unwrap();
    let manifest = format!(
        "[package]\nname = 'dependent'\nedition = '2024'\n[workspace]\n\
         [dependencies]\nkeelgram-engine.path = {:?}\n",
        repository("engine")
    );
    fs::write(root.join("Cargo.toml"), manifest).unwrap();
    fs::copy(repository("engine/examples/echo.rs"), root.join("src/main.rs")).unwrap();
    // These versions are the ones that have been downloaded.
    fs::copy(repository("Cargo.lock"), root.join("Cargo.lock")).unwrap();
    let mut check = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    check.args(["check", "--offline", "--target-dir", "target"]).current_dir(root);
    let output = check.envs(["LIBCLANG_PATH", "PKG_CONFIG_LIBDIR"].map(|name| (name, "/nowhere")));
    let output = output.output().expect("cargo");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
