//! Serves the Prometheus page over HTTP.

use std::convert::Infallible;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::header::{ALLOW, CONTENT_TYPE};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;

use super::prometheus;
use super::snapshot::Snapshot;

/// `accept` fails while descriptors run short, until idle connections time out.
const RETRY: Duration = Duration::from_millis(100);

/// `HOST:PORT`, or a port alone for loopback.
pub fn address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    if let Ok(port) = text.strip_prefix(':').unwrap_or(text).parse() {
        return Ok(([127, 0, 0, 1], port).into());
    }
    let expected = "expected a port, or an address and a port such as 0.0.0.0:9556";
    let mut found = text.to_socket_addrs().map_err(|error| format!("{error}; {expected}"))?;
    found.next().ok_or(expected.into())
}

pub fn serve(address: SocketAddr, pids: Arc<[u32]>) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let listener = TcpListener::bind(address).await;
        let listener = listener.with_context(|| format!("cannot listen on {address}"))?;
        eprintln!("keelgram: serving http://{}/metrics", listener.local_addr()?);
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(RETRY).await;
                continue;
            };
            let pids = Arc::clone(&pids);
            let service = service_fn(move |request| {
                std::future::ready(Ok::<_, Infallible>(answer(&request, &pids)))
            });
            let mut http = http1::Builder::new();
            tokio::spawn(
                http.timer(TokioTimer::new()).serve_connection(TokioIo::new(stream), service),
            );
        }
    })
}

fn answer<Body>(request: &Request<Body>, pids: &[u32]) -> Response<String> {
    let (status, page) = match (request.method(), request.uri().path()) {
        (&Method::GET | &Method::HEAD, "/" | "/metrics") => {
            (StatusCode::OK, prometheus::render(&Snapshot::take(pids)))
        }
        (_, "/" | "/metrics") => (StatusCode::METHOD_NOT_ALLOWED, "Use GET.\n".into()),
        _ => (StatusCode::NOT_FOUND, "The page is /metrics.\n".into()),
    };
    let response = Response::builder().status(status).header(ALLOW, "GET, HEAD");
    let response = response.header(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8");
    response.body(page).expect("the headers are valid")
}
