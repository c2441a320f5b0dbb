//! The ways to install, each used away from the checkout by a plain user.

mod common;

use std::env;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use common::{KEELGRAM, keelgram};
use harness::{
    Host, NOBODY, Signal, Skip, build_c, example, installed, knob, other_users, profile_dir,
    repository, require,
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

/// Puts the three packages into the scratch directory: those in `$ABI_PACKAGES`, or this profile's.
fn fetch_packages(host: &Host) {
    if let Some(directory) = env::var_os("ABI_PACKAGES") {
        host.shell("cp \"$FROM\"/keelgram* .").env("FROM", directory).succeed();
        return;
    }
    let package = host.command(repository("scripts/package")).words("--out . --from");
    // Compressing well would take most of this test's time.
    let package = package.env("DPKG_DEB_COMPRESSOR_LEVEL", "0");
    package.arg(profile_dir()).deadline(Duration::from_secs(240)).succeed();
}

#[test]
fn each_package_works_here_and_on_the_oldest_glibc() {
    require!(other_users().and(installed(&["dpkg", "objdump", "rpm"])));
    let host = require!(Host::new());
    fetch_packages(&host);

    as_plain_user(&host, "tar -xf keelgram-*.tar.gz -C home --strip-components 1");
    assert_eq!(route_with(&host, "home/bin/keelgram"), "./home/lib/keelgram/libkeelgram.so");

    // The real list of installed packages, so that the dependencies are checked.
    host.sh("install -D -t system/var/lib/dpkg /var/lib/dpkg/status
             sed -i '/^Package: keelgram$/,/^$/d' system/var/lib/dpkg/status
             dpkg --root system --log /dev/null --path-include '*' --install keelgram_*.deb
             zgrep -q 'udp\\\\-ports' system/usr/share/man/man1/keelgram-run.1.gz");
    let library = route_with(&host, "system/usr/bin/keelgram");
    assert_eq!(library, "./system/usr/lib/keelgram/libkeelgram.so");

    // No RPM of this machine provides glibc, so the requirements are checked below.
    host.sh("rpm --root \"$PWD/old\" --install --nodeps keelgram-*.rpm");
    assert_eq!(route_with(&host, "old/usr/bin/keelgram"), "./old/usr/lib/keelgram/libkeelgram.so");

    let skip =
        Skip("this build is not for glibc 2.28 (scripts/test's is, given micromamba)".into());
    let sysroot = require!(option_env!("GLIBC_SYSROOT").filter(|it| !it.is_empty()).ok_or(skip));
    assert_nothing_newer_is_needed(&host);
    route_in_a_root_with(&host, sysroot);
}

fn assert_nothing_newer_is_needed(host: &Host) {
    let files = "{home,system/usr,old/usr}/{bin/keelgram,lib/keelgram/libkeelgram.so}";
    for (command, marker) in [
        (format!("objdump -p {files}"), "GLIBC_2."),
        ("rpm --root \"$PWD/old\" --query --requires keelgram".into(), "GLIBC_2."),
        ("dpkg-deb --field keelgram_*.deb Depends".into(), "libc6 (>= 2."),
    ] {
        let text = host.sh(&command);
        let minor = |rest: &str| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok();
        let newest = text.split(marker).skip(1).filter_map(minor).max();
        assert!(matches!(newest, Some(0..=28_u32)), "{command}: {text}");
    }
}

/// Runs the RPM's files in a root that has no other library than those of `sysroot`.
fn route_in_a_root_with(host: &Host, sysroot: &str) {
    let flags = ["--sysroot=", "-B", "-L"].into_iter().zip(["", "/usr/lib64", "/usr/lib64"]);
    let flags: Vec<_> = flags.map(|(flag, place)| format!("{flag}{sysroot}{place}")).collect();
    let flags: Vec<_> = flags.iter().map(String::as_str).collect();
    let stream = build_c("examples/numbered_stream.c", "numbered_stream_for_old_glibc", &flags);
    let furnish = "cp -a \"$SYSROOT/lib64\" old; cp \"$STREAM\" old/stream
                   mkdir old/proc; mount -t proc proc old/proc; chroot old /lib64/libc.so.6";
    let banner = host.shell(furnish).env("SYSROOT", sysroot).env("STREAM", stream).succeed();
    banner.assert_printed("version 2.28");

    let inside = |line: &str| host.command("chroot").words("old /usr/bin/keelgram").words(line);
    for link in ["shm", "tcp"] {
        let stream =
            |line| inside(&format!("run --udp-ports 5000 --links {link} -- /stream {line}"));
        let receiver = stream("receive --bind 127.0.0.1:5000").spawn().ready();
        let sender = stream("send --to 127.0.0.1:5000 --rate 500 --seconds 60").spawn();
        receiver.wait_for("flowing");
        inside("stat").succeed().assert_printed(&format!("received  {link} "));
        let (sent, received) = (sender.stop(Signal::INT), receiver.succeed());
        assert_eq!(received.field("received"), sent.field("sent"));
        assert_eq!(sent.stderr + &received.stderr, "");
    }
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
        .env_remove("GLIBC_SYSROOT")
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
