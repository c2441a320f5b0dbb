#![allow(dead_code, reason = "each test program uses a part")]

use std::fs;

use harness::{Command, Host, PYTHON, Process};
use serde_json::Value;

pub const KEELGRAM: &str = env!("CARGO_BIN_EXE_keelgram");

pub fn keelgram(host: &Host, arguments: &str) -> Command {
    host.command(KEELGRAM).words(arguments)
}

/// The id that the host's own programs know a process by.
pub fn inner_pid(process: &Process) -> String {
    let status = fs::read_to_string(format!("/proc/{}/status", process.pid())).unwrap();
    let ids = status.lines().find(|line| line.starts_with("NSpid")).unwrap();
    ids.split_whitespace().last().unwrap().into()
}

pub fn json_of(command: Command) -> Value {
    let output = command.arg("--json").run();
    serde_json::from_str(&output.stdout).unwrap_or_else(|error| panic!("{error}: {output}"))
}

/// Python with a UDP socket `s`, without the library.
pub fn plain_script(host: &Host, script: &str) -> Command {
    let start = "import socket, sys; s = socket.socket(type=socket.SOCK_DGRAM)";
    host.command(PYTHON).args(["-Suc", &format!("{start}\n{script}")])
}

/// The same, with ports 5000 and 5001 routed.
pub fn udp_script(host: &Host, script: &str) -> Command {
    plain_script(host, script).routed("5000-5001")
}
