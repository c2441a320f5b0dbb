//! Real servers, with clients that are not Go.

use harness::{Host, installed, require, wait_until};

use crate::builds::Linking::Static;
use crate::builds::{LIBRARIES, each_build};

#[test]
fn a_static_name_server_answers_dig() {
    require!(installed(&["dig", &format!("{LIBRARIES}/src/github.com/miekg/dns")]));
    each_build(&[Static], |host, build| {
        let _server = build.routed(host, &build.program("name_server")).spawn().ready();
        for address in ["@127.0.0.1", "@127.0.0.2", "@::1"] {
            let dig = host.command("dig").routed(5353).arg(address);
            let answer = dig.words("-r -p 5353 +short +tries=1 +timeout=30 gopher.test").succeed();
            assert_eq!(answer.stdout, "192.0.2.7\n");
        }
        host.assert_kernel_bypassed();
    });
}

#[test]
fn caddy_serves_a_file_over_quic() {
    require!(installed(&["caddy", "gtlsclient", "openssl"]));
    let host = require!(Host::new());
    host.sh("mkdir downloads; head -c 5000000 /dev/urandom >served
        openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost \
            -addext subjectAltName=DNS:localhost -keyout key.pem -out certificate.pem");
    let site = "https://localhost:5000 {\ntls certificate.pem key.pem\nfile_server\n}";
    host.write("Caddyfile", format!("{{\nadmin off\nauto_https off\n}}\n{site}\n"));
    let caddy = host.command("caddy").arg("run").env("HOME", host.scratch()).routed(5000).spawn();
    caddy.wait_for("serving initial configuration");
    let client = host.command("gtlsclient").routed(5000).words("-q --exit-on-all-streams-close");
    client.words("--download downloads 127.0.0.1 5000 https://localhost:5000/served").succeed();
    host.sh("cmp served downloads/served");
    host.assert_kernel_bypassed();
}

#[test]
fn mtail_counts_what_logger_sends() {
    require!(installed(&["mtail", "logger"]));
    let host = require!(Host::new());
    host.write("count.mtail", "counter numbered\n/numbered/ {\nnumbered++\n}\n");
    let mtail = host.command("mtail").routed(5000).words("-logtostderr -progs count.mtail");
    let mtail = mtail.words("-logs udp://127.0.0.1:5000 -address 127.0.0.1 -port 3903").spawn();
    let _mtail = mtail.listening("udp", 5000).listening("tcp", 3903);
    for _ in 0..10 {
        let logger = host.command("logger").routed(5000).words("--udp -n 127.0.0.1 -P 5000");
        logger.arg("numbered\n").succeed();
    }
    let fetch = r"exec 3<>/dev/tcp/127.0.0.1/3903; printf 'GET /metrics HTTP/1.0\n\n' >&3; cat <&3";
    wait_until("all are counted", || host.sh(fetch).contains("count.mtail\"} 10\n"));
    host.assert_kernel_bypassed();
}
