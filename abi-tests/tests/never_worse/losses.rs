//! No loss is silent.

use harness::{Host, MachineDelay, cases, example, installed, profile_dir, require, test_program};

use crate::PORTS;
use crate::findings::{confirm, suspect};

#[test]
fn on_one_host() {
    require!(installed(&["strace"]));
    cases::check(|host| host.python("abi-tests/cases/losses.py"));
}

#[test]
fn the_flag_lists_ports_that_never_wait() {
    let host = require!(Host::new());
    let workload = test_program("workload");
    let server = host.command(&workload).words("serve read_rate=0").routed(PORTS).spawn().ready();
    let run = format!("run --udp-ports {PORTS} --no-wait-ports 5000 --stall-timeout never --");
    let client = host.command(profile_dir().join("keelgram")).words(run).arg(&workload);
    let client = client.words("ask size=1400 count=20000 rate=1000000");
    let sent = client.env("KEELGRAM_STATS_FILE", "sender.json").succeed().field("sent");
    let stats = std::fs::read(host.scratch().join("sender.json")).expect("the sender's counters");
    let stats: serde_json::Value = serde_json::from_slice(&stats).expect("JSON");
    let lost = stats["counters"]["lost_no_wait"].as_u64().expect("a counter");
    let server = server.succeed();
    assert!(lost > 0, "{stats}");
    assert_eq!(server.field("crowd_received") + lost + server.counter_sum("lost_"), sent);
}

/// What it acknowledged then, nobody would read and the sender would not count.
#[test]
fn a_receiver_that_is_exiting_takes_nothing_more() {
    const RATE: u64 = 4000;
    // Each life outlasts the second for which a sender that found nobody keeps to the kernel.
    const BRIEF: &str = "import ctypes, select, socket
s = socket.socket(type=socket.SOCK_DGRAM); s.bind(('10.77.1.2', 5000))
read = 0
while read < 6000 or select.select([s], [], [], 0)[0]: read += len(s.recv(1))
print(f'read={read}', flush=True)
ctypes.CDLL(None).exit(0)";
    let found = require!(confirm(|| {
        let (a, b) = Host::pair(1)?;
        let send = format!("send --to 10.77.1.2:5000 --rate {RATE}");
        let _sender = a.command(example("numbered_stream")).words(send).routed(PORTS).spawn();
        let machine = MachineDelay::watch();
        let lives = [(); 3]
            .map(|()| b.command(harness::PYTHON).args(["-Sc", BRIEF]).routed(PORTS).succeed());
        let unread = |life: &harness::Output| {
            (life.counter("rx_tcp") + life.counter("rx_kernel")).saturating_sub(life.field("read"))
        };
        // A few are always on their way when the program reads its last.
        let most = RATE * (25 + 4 * machine.longest_ms()) / 1000;
        let is_well = lives.iter().all(|life| {
            life.counter("rx_tcp") > 0
                && life.counter("sessions_opened") == 1
                && unread(life) <= most
        });
        let story = lives.map(|life| life.to_string()).join("\n");
        Ok((suspect(is_well, "a receiver took datagrams while it was exiting"), story))
    }));
    assert!(found.is_none(), "{}", found.unwrap_or_default());
}
