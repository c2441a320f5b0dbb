//! Unmodified programs, whose receiver is stopped for half a second in mid-feed. Over kernel multicast
//! that loses datagrams, and routed it must lose none.
//!
//! `--include-ignored` adds those that `scripts/test` does not install.

use std::thread::sleep;
use std::time::Duration;

use harness::{Command, Host, Output, PYTHON, Process, Signal, installed, require};

/// The sending and the receiving host, and whether their programs load the library.
struct Stage {
    a: Host,
    b: Host,
    is_routed: bool,
}

impl Stage {
    fn program(&self, host: &Host, line: &str) -> Command {
        let (program, arguments) = line.split_once(' ').expect("arguments");
        let command = host.command(program).words(arguments);
        match self.is_routed {
            true => command.routed("5000-7999").env("KEELGRAM_GROUPS", "239.0.0.0/8"),
            false => command,
        }
    }

    /// The receiver must have joined.
    fn send_past(&self, receiver: &Process, sender: Command) -> Output {
        let heard = || {
            self.b
                .sh("cat /sys/class/net/b1/statistics/rx_packets")
                .trim()
                .parse::<u64>()
                .expect("a count")
        };
        let (before, sender) = (heard(), sender.spawn());
        harness::wait_until("the feed flows", || heard() > before + 1000);
        receiver.signal(Signal::STOP);
        sleep(Duration::from_millis(500));
        receiver.signal(Signal::CONT);
        let sent = sender.succeed();
        assert!(!self.is_routed || sent.counter("group_copies") >= 400, "{sent}");
        sleep(Duration::from_millis(500));
        sent
    }

    fn await_member(&self, group: &str) {
        harness::wait_until("it has joined", || self.b.sh("ip maddress show b1").contains(group));
        sleep(Duration::from_millis(200));
    }
}

/// `run` returns how much was sent, and how much of that was lost.
fn compare(programs: &[&str], run: fn(&Stage) -> (u64, u64)) {
    require!(installed(programs));
    for is_routed in [false, true] {
        let (a, b) = require!(Host::pair(1));
        a.sh("ip route add 224.0.0.0/4 dev a1");
        b.sh("ip route add 224.0.0.0/4 dev b1");
        let (sent, lost) = run(&Stage { a, b, is_routed });
        println!("{}, routed: {is_routed}: lost {lost} of {sent}", programs[0]);
        assert!(sent > 0 && (lost == 0) == is_routed, "lost {lost} of {sent}");
    }
}

/// The number that is `offset` words from the last occurrence of `word`.
#[track_caller]
fn number_near(output: &Output, word: &str, offset: isize) -> u64 {
    let words: Vec<_> = output
        .stdout
        .split(|c: char| c.is_whitespace() || c == '/')
        .filter(|it| !it.is_empty())
        .collect();
    let place = words
        .iter()
        .rposition(|it| it.starts_with(word))
        .and_then(|at| at.checked_add_signed(offset));
    place
        .and_then(|at| words.get(at)?.parse().ok())
        .unwrap_or_else(|| panic!("no {word}: {output}"))
}

#[test]
fn sockperf() {
    compare(&["sockperf"], |stage| {
        let server = stage.program(&stage.b, "sockperf server -i 239.1.2.3 -p 5000").spawn();
        server.wait_for("to block on socket");
        let client = "sockperf throughput -i 239.1.2.3 -p 5000 -t 2 --mps 10000 --dontwarmup";
        let sent =
            number_near(&stage.send_past(&server, stage.program(&stage.a, client)), "Total", 2);
        // It counts a last send that its own timer interrupted.
        (sent, (sent - 1).saturating_sub(number_near(&server.stop(Signal::INT), "received", -2)))
    });
}

#[test]
fn iperf() {
    compare(&["iperf"], |stage| {
        let server = stage.program(&stage.b, "iperf -s -u -B 239.1.2.3 -p 5000").spawn();
        stage.await_member("239.1.2.3");
        stage.send_past(
            &server,
            stage.program(&stage.a, "iperf -c 239.1.2.3 -p 5000 -u -b 100M -t 2"),
        );
        server.wait_for("%)");
        let report = server.stop(Signal::KILL);
        (number_near(&report, "ms", 2), number_near(&report, "ms", 1))
    });
}

#[test]
#[ignore = "scripts/test does not install this program"]
fn ffmpeg() {
    compare(&["ffmpeg"], |stage| {
        let film = stage.a.scratch().join("film.ts");
        stage.a.sh(
            "ffmpeg -v error -f lavfi -i testsrc2=s=1280x720:d=4 -c:v mpeg2video -b:v 20M film.ts",
        );
        let copy = "ffmpeg -v error -f data -i udp://239.1.2.3:5000?timeout=3000000&fifo_size=0 -map 0 -c copy -f data got.ts";
        let receiver = stage.program(&stage.b, copy).spawn();
        stage.await_member("239.1.2.3");
        let play = format!(
            "ffmpeg -v error -re -i {} -c copy -f tee -map 0 [f=mpegts]udp://239.1.2.3:5000?pkt_size=1316|[f=mpegts]sent.ts",
            film.display()
        );
        stage.send_past(&receiver, stage.program(&stage.a, &play));
        receiver.finish();
        let [sent, got] = [(&stage.a, "sent.ts"), (&stage.b, "got.ts")]
            .map(|(host, name)| std::fs::read(host.scratch().join(name)).expect(name));
        assert!(sent.len() != got.len() || sent == got, "the film was changed");
        (sent.len() as u64, sent.len().abs_diff(got.len()) as u64)
    });
}

#[test]
#[ignore = "scripts/test does not install this program"]
fn lcm() {
    /// A log of 100 images of 200 kB, 40 ms apart. LCM itself drops once 30 events wait for a handler.
    const RECORD: &str = "import struct
open('sent.log', 'wb').writelines(
    struct.pack('>IqqII', 0xEDA1DA01, n, 40000 * n, 4, 200000) + b'FEED%200000d' % n for n in range(100))";
    const EVENT_BYTES: u64 = 28 + 4 + 200_000;
    compare(&["lcm-logger", "lcm-logplayer"], |stage| {
        let url = "--lcm-url=udpm://239.255.76.67:7667?ttl=1";
        stage.a.command(PYTHON).args(["-Sc", RECORD]).succeed();
        let logger =
            stage.program(&stage.b, &format!("lcm-logger -q -c FEED {url} got.log")).spawn();
        stage.await_member("239.255.76.67");
        stage.send_past(&logger, stage.program(&stage.a, &format!("lcm-logplayer {url} sent.log")));
        logger.stop(Signal::INT);
        let bytes = std::fs::metadata(stage.b.scratch().join("got.log")).expect("a log").len();
        (100, 100 - bytes / EVENT_BYTES)
    });
}

/// Best-effort samples, so that DDS repairs nothing itself. It multicasts once it has two readers.
#[test]
#[ignore = "scripts/test does not install this program"]
fn cyclone_dds() {
    compare(&["ddsperf"], |stage| {
        let readers = [(); 2].map(|()| stage.program(&stage.b, "ddsperf -u -D 9 sub").spawn());
        stage.await_member("239.255.0.1");
        stage.send_past(&readers[0], stage.program(&stage.a, "ddsperf -u -D 4 pub 10kHz size 1k"));
        let [stopped, _] = readers.map(Process::finish);
        let last = stopped
            .stdout
            .lines()
            .rfind(|line| line.contains(" total "))
            .unwrap_or_else(|| panic!("{stopped}"));
        let after = |word| {
            last.split_whitespace()
                .skip_while(|it| *it != word)
                .nth(1)
                .and_then(|it| it.parse::<u64>().ok())
                .expect(word)
        };
        (after("total") + after("lost"), after("lost"))
    });
}
