//! Runs qperf's RDS tests in spite of its own race.

use crate::{Command, Output};

/// Its server names a TCP port before it listens there, so a quick client is refused, with or
/// without the library.
const ATTEMPTS: usize = 50;

/// Starts `server`, and returns the output of `client`, which must succeed.
#[track_caller]
pub fn run_qperf(server: &Command, client: &Command) -> Output {
    let attempt = |_| {
        let _server = server.clone().spawn().listening("tcp", 19765);
        client.clone().run()
    };
    let was_refused =
        |output: &Output| output.stdout.contains("connect failed: Connection refused");
    let output = (0..ATTEMPTS).map(attempt).find(|output| !was_refused(output));
    let output = output.expect("qperf's server always refused its client");
    assert!(output.status.success(), "{output}");
    output
}
