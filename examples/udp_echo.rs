//! A UDP echo server on tokio, and a client on the standard library.
//!
//!     udp_echo serve PORT
//!     udp_echo ask PORT COUNT

use std::error::Error;
use std::net::{Ipv4Addr, UdpSocket};
use std::time::Duration;

type Outcome = Result<(), Box<dyn Error>>;

async fn serve(port: u16) -> Outcome {
    let socket = tokio::net::UdpSocket::bind((Ipv4Addr::LOCALHOST, port)).await?;
    println!("ready");
    let mut buffer = vec![0; 65536];
    loop {
        let (size, peer) = socket.recv_from(&mut buffer).await?;
        socket.send_to(&buffer[..size], peer).await?;
    }
}

fn ask(port: u16, count: u32) -> Outcome {
    let sender = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
    sender.connect((Ipv4Addr::LOCALHOST, port))?;
    sender.set_read_timeout(Some(Duration::from_secs(30)))?;
    let receiver = sender.try_clone()?;
    let mut reply = [0; 100];
    for number in 0..count {
        let message = format!("message {number}");
        sender.send(message.as_bytes())?;
        let size = receiver.peek(&mut reply)?;
        if receiver.recv(&mut reply)? != size || &reply[..size] != message.as_bytes() {
            return Err(format!("no faithful echo of {message:?}").into());
        }
    }
    println!("echoed={count}");
    Ok(())
}

fn main() -> Outcome {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match &arguments[..] {
        [role, port] if role == "serve" => {
            // A worker thread is already waiting in epoll while this one binds.
            let runtime = tokio::runtime::Builder::new_multi_thread().enable_io().build()?;
            runtime.block_on(serve(port.parse()?))
        }
        [role, port, count] if role == "ask" => ask(port.parse()?, count.parse()?),
        _ => Err("usage: udp_echo serve PORT | udp_echo ask PORT COUNT".into()),
    }
}
