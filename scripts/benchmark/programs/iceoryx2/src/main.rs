//! `iceoryx2-pair echo|ask|count|flood NAME BYTES`: one end of a ping-pong or of a stream.
//!
//! It does the work of a socket program: the sender copies from its own buffer, the receiver copies
//! into its own, and a full queue makes the sender wait. Both ends poll, and never sleep.

use std::error::Error;
use std::hint::{black_box, spin_loop};
use std::time::{Duration, Instant};

use iceoryx2::port::publisher::Publisher;
use iceoryx2::port::subscriber::Subscriber;
use iceoryx2::prelude::*;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const WARM_UP: Duration = Duration::from_millis(100);
const RUN: Duration = Duration::from_secs(1);
/// As much as a Keelgram socket queues.
const QUEUE_BYTES: usize = 1 << 20;
const MAX_QUEUED: usize = 1024;
const SENDS_PER_CLOCK: usize = 64;

/// An empty message ends the run.
struct End {
    publisher: Publisher<ipc::Service, [u8], ()>,
    subscriber: Subscriber<ipc::Service, [u8], ()>,
    buffer: Vec<u8>,
}

impl End {
    fn open(
        node: &Node<ipc::Service>,
        names: [String; 2],
        bytes: usize,
        depth: usize,
    ) -> Result<Self> {
        let service = |name: &str| -> Result<_> {
            let builder = node.service_builder(&name.try_into()?).publish_subscribe::<[u8]>();
            let builder = builder.max_publishers(1).max_subscribers(1).history_size(0);
            Ok(builder
                .subscriber_max_buffer_size(depth)
                .enable_safe_overflow(false)
                .open_or_create()?)
        };
        let publisher =
            service(&names[0])?.publisher_builder().initial_max_slice_len(bytes).create()?;
        let subscriber = service(&names[1])?.subscriber_builder().create()?;
        Ok(Self { publisher, subscriber, buffer: vec![1; bytes] })
    }

    fn send(&self, bytes: usize) -> Result<()> {
        self.publisher.loan_slice_uninit(bytes)?.write_from_slice(&self.buffer[..bytes]).send()?;
        Ok(())
    }

    fn receive(&mut self) -> Result<usize> {
        loop {
            if let Some(sample) = self.subscriber.receive()? {
                black_box(&mut self.buffer[..sample.len()]).copy_from_slice(&sample);
                return Ok(sample.len());
            }
            spin_loop();
        }
    }

    fn echo(&mut self) -> Result<()> {
        while let bytes @ 1.. = self.receive()? {
            self.send(bytes)?;
        }
        Ok(())
    }

    fn round_trips(&mut self, length: Duration) -> Result<Vec<Duration>> {
        let (mut samples, began) = (Vec::with_capacity(1 << 23), Instant::now());
        let mut sent = began;
        while sent - began < length {
            self.send(self.buffer.len())?;
            self.receive()?;
            let answered = Instant::now();
            samples.push(answered - std::mem::replace(&mut sent, answered));
        }
        Ok(samples)
    }

    fn ask(&mut self) -> Result<()> {
        self.round_trips(WARM_UP)?;
        let mut samples = self.round_trips(RUN)?;
        samples.sort_unstable();
        let [median, p99, p999] = [500, 990, 999]
            .map(|rank| samples[samples.len() * rank / 1000].as_secs_f64() * 1e6 / 2.0);
        println!(r#"{{"median_us": {median}, "p99_us": {p99}, "p999_us": {p999}}}"#);
        self.send(0)
    }

    fn count(&mut self) -> Result<()> {
        let bytes = self.receive()? as f64;
        let (began, mut count) = (Instant::now(), 0_u64);
        while self.receive()? != 0 {
            count += 1;
        }
        let rate = count as f64 / began.elapsed().as_secs_f64();
        println!(r#"{{"per_second": {rate}, "mb_per_second": {}}}"#, rate * bytes / 1e6);
        Ok(())
    }

    fn flood(&self) -> Result<()> {
        let began = Instant::now();
        while began.elapsed() < RUN {
            (0..SENDS_PER_CLOCK).try_for_each(|_| self.send(self.buffer.len()))?;
        }
        self.send(0)
    }
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().collect();
    let [_, role, name, bytes] = &arguments[..] else {
        return Err("usage: iceoryx2-pair echo|ask|count|flood NAME BYTES".into());
    };
    set_log_level(LogLevel::Error);
    let (bytes, is_server) = (bytes.parse::<usize>()?, role == "echo" || role == "count");
    let is_stream = role == "count" || role == "flood";
    let depth = if is_stream { (QUEUE_BYTES / bytes.max(1)).clamp(1, MAX_QUEUED) } else { 2 };
    let mut names = ["requests", "replies"].map(|way| format!("{name}/{way}"));
    if is_server {
        names.reverse();
    }
    let node = NodeBuilder::new().create::<ipc::Service>()?;
    let mut end = End::open(&node, names, bytes, depth)?;
    println!("ready");
    match role.as_str() {
        "echo" => return end.echo(),
        "count" => return end.count().and_then(|()| end.send(0)),
        "ask" => end.ask(),
        // What is queued would go with the publisher.
        "flood" => end.flood().and_then(|()| end.receive().map(drop)),
        _ => Err(format!("no such role: {role}").into()),
    }
}
