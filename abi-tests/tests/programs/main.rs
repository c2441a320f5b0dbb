//! Real programs, unmodified: with the library on both sides, on either alone, and on neither.

mod benchmarks;
mod daemons;
mod rings;
mod runtimes;
mod shell_tools;

use std::thread;

use harness::{Command, Host, installed, require};

/// One run of a server and its client.
struct Stage {
    host: Host,
    ports: &'static str,
    server_routed: bool,
    client_routed: bool,
}

impl Stage {
    fn server(&self, command: Command) -> Command {
        if self.server_routed { command.routed(self.ports) } else { command }
    }

    fn client(&self, command: Command) -> Command {
        if self.client_routed { command.routed(self.ports) } else { command }
    }

    /// The program and arguments in `line`, on the server's side.
    fn serve(&self, line: &str) -> Command {
        self.server(self.command(line))
    }

    /// The program and arguments in `line`, on the client's side.
    fn ask(&self, line: &str) -> Command {
        self.client(self.command(line))
    }

    fn command(&self, line: &str) -> Command {
        let (program, arguments) = line.split_once(' ').expect("arguments");
        self.host.command(program).words(arguments)
    }

    fn both_routed(&self) -> bool {
        self.server_routed && self.client_routed
    }
}

/// Plays `scene` with the library in all four placements, and checks which path carried the data.
fn every_way(needed: &[&str], ports: &'static str, scene: impl Fn(&Stage) + Sync) {
    every_way_by_any_path(needed, ports, |stage| {
        scene(stage);
        if stage.both_routed() {
            stage.host.assert_kernel_bypassed();
        } else {
            assert!(
                stage.host.kernel_udp().received > 0,
                "a plain peer must be reached by plain UDP"
            );
        }
    });
}

fn every_way_by_any_path(needed: &[&str], ports: &'static str, scene: impl Fn(&Stage) + Sync) {
    require!(installed(needed));
    thread::scope(|scope| {
        for (name, server_routed, client_routed) in [
            ("no library", false, false),
            ("library in the server", true, false),
            ("library in the client", false, true),
            ("library on both sides", true, true),
        ] {
            let stage = Stage { host: require!(Host::new()), ports, server_routed, client_routed };
            let scene = &scene;
            let thread = thread::Builder::new().name(name.into());
            thread.spawn_scoped(scope, move || scene(&stage)).expect("a thread");
        }
    });
}
