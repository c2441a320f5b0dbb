//! What the TCP link does with connections that are not from an engine.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use keelgram_net::link::{ChannelId, Ending, GREETING_BYTES};

use crate::lab::Site;
use crate::side::Pair;
use crate::{Case, cases};

pub const CASES: &[Case<Site>] = cases![
    another_protocol_is_turned_away,
    a_bad_frame_ends_only_its_channel,
    silent_connections_do_not_pile_up,
];

fn dial(pair: &Pair) -> TcpStream {
    let stream = TcpStream::connect(pair.b.listener()).unwrap();
    stream.set_nonblocking(true).unwrap();
    stream
}

fn is_closed(mut stream: &TcpStream) -> bool {
    !stream.read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

fn another_protocol_is_turned_away(site: Site) {
    let (mut pair, near, far) = Pair::joined(site);
    let mut browser = dial(&pair);
    browser.write_all(b"GET / HTTP/1.1\r\n").unwrap();
    pair.spin_until("it is closed", |_| is_closed(&browser));
    assert!(pair.b.requests.is_empty());
    pair.exchange(near, far);
}

fn a_bad_frame_ends_only_its_channel(site: Site) {
    let (mut pair, near, far) = Pair::joined(site);
    let mut stranger = dial(&pair);
    stranger.write_all(&[&b"KEELTC\x01\x01"[..], &[0; GREETING_BYTES]].concat()).unwrap();
    pair.until("the request arrives", |pair| !pair.b.requests.is_empty());
    let channel: ChannelId = pair.b.requests[0].0;
    pair.b.link.accept(channel, b"");
    stranger.write_all(b"\x02\0\0\x01ok\xff\xff\xff\x01").unwrap();
    pair.until("the channel ends", |pair| pair.b.log(channel).ending.is_some());
    assert_eq!(pair.b.log(channel).ending, Some(Ending::PathFailed));
    assert_eq!(pair.b.log(channel).packets, [b"ok"]);
    pair.exchange(near, far);
}

fn silent_connections_do_not_pile_up(site: Site) {
    let mut pair = Pair::new(site);
    let silent: Vec<_> = (0..300).map(|_| dial(&pair)).collect();
    let (near, far) = pair.join();
    pair.exchange(near, far);
    assert!(silent.iter().filter(|stream| !is_closed(stream)).count() <= 256);
}
