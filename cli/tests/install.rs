//! The three ways to install, each used away from the checkout by a plain user.

mod common;

use std::env;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use common::{KEELGRAM, keelgram};
use harness::{
    Host, NOBODY, example, installed, knob, other_users, profile_dir, repository, require,
};

/// Runs a script as a plain user whose home is `home` in the scratch directory.
fn as_plain_user(host: &Host, script: &str) -> String {
    host.sh(&format!("chmod +t .; install -d -o {NOBODY} home"));
    host.shell(script).user(NOBODY).env("HOME", host.scratch().join("home")).succeed().stdout
}

/// Routes a stream under `keelgram`, and returns the library that it used.
fn route_with(host: &Host, keelgram: &str) -> String {
    host.stage(&example("numbered_stream"));
    let script = format!(
        "stream() {{ {keelgram} run --udp-ports 5000 -- ./numbered_stream \"$@\"; }}
         exec 3< <(stream receive --bind 127.0.0.1:5000); read -ru 3
         stream send --to 127.0.0.1:5000 --count 100 >/dev/null
         grep -q 'received=100\\b' <&3
         {keelgram} lib"
    );
    let library = as_plain_user(host, &script);
    assert_eq!(host.kernel_udp().sent, 0);
    library.trim().replace(host.scratch().to_str().unwrap(), ".")
}

#[test]
fn the_command_alone_unpacks_its_library_and_repairs_it() {
    require!(other_users());
    let host = require!(Host::new());
    host.stage(Path::new(KEELGRAM));
    let library = route_with(&host, "./keelgram");
    assert!(library.starts_with("./home/.local/share/keelgram/"), "{library}");
    host.sh(&format!("truncate --size 100 {library}"));
    assert_eq!(route_with(&host, "./keelgram"), library);
}

#[test]
fn the_library_is_never_taken_from_where_another_user_can_write() {
    require!(other_users());
    let host = require!(Host::new());
    host.stage(Path::new(KEELGRAM));
    host.sh(
        "mkdir -m 777 open 'a space'; mkdir -m 1777 tmp; install -o 1234 /dev/null libkeelgram.so",
    );
    for data in ["open", "a space"] {
        let script = format!("XDG_DATA_HOME=\"$PWD/{data}\" TMPDIR=$PWD/tmp ./keelgram lib");
        let library = as_plain_user(&host, &script);
        assert!(library.contains(&format!("/tmp/keelgram-{NOBODY}/")), "{library}");
    }
    host.sh(&format!("chown 1234 tmp/keelgram-{NOBODY}"));
    let refusal = as_plain_user(&host, "! HOME=$PWD/open TMPDIR=$PWD/tmp ./keelgram lib 2>&1");
    assert!(refusal.contains("another user can change"), "{refusal}");
}

#[test]
fn the_package_and_the_tarball_work() {
    require!(other_users().and(installed(&["dpkg", "objdump"])));
    let host = require!(Host::new());
    let package = host.command(repository("scripts/package")).words("--out . --from");
    // Compressing well would take most of this test's time.
    let package = package.env("DPKG_DEB_COMPRESSOR_LEVEL", "0");
    package.arg(profile_dir()).deadline(Duration::from_secs(120)).succeed();

    as_plain_user(&host, "tar -xf keelgram-*.tar.gz -C home --strip-components 1");
    assert_eq!(route_with(&host, "home/bin/keelgram"), "./home/lib/keelgram/libkeelgram.so");

    // The real list of installed packages, so that the dependencies are checked.
    host.sh("install -D -t system/var/lib/dpkg /var/lib/dpkg/status
             sed -i '/^Package: keelgram$/,/^$/d' system/var/lib/dpkg/status
             dpkg --root system --log /dev/null --path-include '*' --install keelgram_*.deb
             zgrep -q 'udp\\\\-ports' system/usr/share/man/man1/keelgram-run.1.gz");
    let library = route_with(&host, "system/usr/bin/keelgram");
    assert_eq!(library, "./system/usr/lib/keelgram/libkeelgram.so");
}

/// Compiles the committed tree from nothing, so it runs only with `CARGO_INSTALL_TEST=1`.
#[test]
fn cargo_install_gives_a_working_command() {
    if knob("CARGO_INSTALL_TEST", 0) == 0 {
        // Unlike `eprintln!`, this escapes the test runner's capture.
        let _ = writeln!(
            std::io::stderr(),
            "\n*** NOT RUN: cargo install, without CARGO_INSTALL_TEST=1 ***"
        );
        return;
    }
    require!(other_users());
    let host = require!(Host::new());
    let status = std::process::Command::new(env::var_os("CARGO").unwrap())
        .args(["install", "--locked", "keelgram", "--root"])
        .arg(host.scratch())
        .arg(format!("--git=file://{}", repository("").display()))
        .status();
    assert!(status.unwrap().success());
    assert!(route_with(&host, "bin/keelgram").starts_with("./home/"));
}

#[test]
fn bash_completes_flags() {
    let host = Host::current();
    host.write("completions", keelgram(&host, "completions bash").succeed().stdout);
    let offered = host
        .sh("set +u; source completions; COMP_WORDS=(keelgram run --udp) COMP_CWORD=2
                           _keelgram keelgram --udp run; echo \"${COMPREPLY[*]}\"");
    assert_eq!(offered, "--udp-ports\n");
}
