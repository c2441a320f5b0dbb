//! An echo server and its client on the engine's own sockets, with no preloading.
//!
//! ```sh
//! cargo run -p keelgram-engine --example echo -- 127.0.0.1:4000
//! cargo run -p keelgram-engine --example echo -- 127.0.0.1:0 127.0.0.1:4000 hello
//! ```

use std::error::Error;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use keelgram_engine::RdsSocket;

const BUFFER_BYTES: usize = 1 << 17;

fn main() -> Result<(), Box<dyn Error>> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [local] => serve(&RdsSocket::bind(local.parse()?)?)?,
        [local, server, text] => ask(&RdsSocket::bind(local.parse()?)?, server.parse()?, text)?,
        _ => return Err("usage: echo LOCAL_ADDRESS [SERVER_ADDRESS TEXT]".into()),
    }
    Ok(())
}

fn serve(socket: &RdsSocket) -> io::Result<()> {
    println!("ready on {}", socket.local_addr()?);
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        let (length, client) = socket.recv_from(&mut buffer)?;
        socket.send_to(&buffer[..length], client)?;
    }
}

fn ask(socket: &RdsSocket, server: SocketAddr, text: &str) -> io::Result<()> {
    socket.set_read_timeout(Some(Duration::from_secs(30)))?;
    socket.send_to(text.as_bytes(), server)?;
    let mut buffer = vec![0; BUFFER_BYTES];
    let (length, source) = socket.recv_from(&mut buffer)?;
    println!("{source} says {}", String::from_utf8_lossy(&buffer[..length]));
    keelgram_engine::flush();
    Ok(())
}
