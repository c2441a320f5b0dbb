use harness::{Command, Host};

pub const KEELGRAM: &str = env!("CARGO_BIN_EXE_keelgram");

pub fn keelgram(host: &Host, arguments: &str) -> Command {
    host.command(KEELGRAM).words(arguments)
}
