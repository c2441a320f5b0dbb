//! Servers that daemonise, confine themselves and change user. They end with their host.

use std::fs;

use harness::{PYTHON, other_users, require, wait_until};

use crate::{Stage, every_way, every_way_by_any_path};

const ANSWER: &str = "192.0.2.7";

fn start_dnsmasq(stage: &Stage, port: u16) {
    let options =
        "--conf-file=/dev/null --no-resolv --no-hosts --pid-file --log-facility=/dev/null";
    stage
        .serve(&format!("dnsmasq {options} --port={port} --address=/keel.test/{ANSWER}"))
        .succeed();
}

fn dig_gets_answers(stage: &Stage, servers: &[&str]) {
    for server in servers {
        let line =
            format!("dig -r @{server} -p 5000 +short +tries=1 +timeout=30 keel.test keel.test");
        assert_eq!(stage.ask(&line).succeed().stdout, format!("{ANSWER}\n{ANSWER}\n"));
    }
}

/// Writes `size` bytes that do not repeat soon, and returns them.
fn payload(stage: &Stage, name: &str, size: u32) -> Vec<u8> {
    let bytes: Vec<u8> =
        (0..size).map(|index| (index.wrapping_mul(0x9E37_79B1) >> 13) as u8).collect();
    stage.host.write(name, &bytes);
    bytes
}

fn read(stage: &Stage, name: &str) -> Vec<u8> {
    fs::read(stage.host.scratch().join(name)).unwrap_or_default()
}

#[test]
fn dnsmasq_and_dig() {
    require!(other_users());
    every_way(&["dnsmasq", "dig"], "5000", |stage| {
        let refused = stage.ask("dig -r @127.0.0.1 -p 5000 +tries=1 +timeout=30 keel.test").run();
        refused.assert_printed("connection refused");
        start_dnsmasq(stage, 5000);
        dig_gets_answers(stage, &["127.0.0.1", "127.0.0.2", "::1"]);
    });
}

#[test]
fn the_resolver_of_glibc_reaches_a_routed_server_through_the_kernel() {
    require!(other_users());
    every_way_by_any_path(&["dnsmasq"], "53", |stage| {
        start_dnsmasq(stage, 53);
        stage.host.write("resolv.conf", "nameserver 127.0.0.1\noptions timeout:30\n");
        stage.host.write("nsswitch.conf", "hosts: dns\n");
        // Only in this host's mount namespace.
        stage
            .host
            .sh("for file in resolv.conf nsswitch.conf; do mount --bind $file /etc/$file; done");
        let lookup = "import socket; print(socket.getaddrinfo('keel.test', 0, socket.AF_INET))";
        stage
            .client(stage.host.command(PYTHON))
            .args(["-Sc", lookup])
            .succeed()
            .assert_printed(ANSWER);
        assert_eq!(stage.host.kernel_udp().received, 2);
    });
}

#[test]
fn unbound() {
    require!(other_users());
    every_way(&["unbound", "dig"], "5000", |stage| {
        let directory = stage.host.scratch().display();
        let settings = format!(
            "server:\n port: 5000\n interface: 127.0.0.1\n interface: ::1\n num-threads: 2
             so-reuseport: yes\n username: nobody\n chroot: {directory}\n directory: {directory}
             pidfile: \"\"\n use-syslog: no\n module-config: iterator
             local-zone: test. static\n local-data: \"keel.test. A {ANSWER}\"\n"
        );
        let file = stage.host.write("unbound.conf", settings);
        stage.serve("unbound -c").arg(file).succeed();
        dig_gets_answers(stage, &["127.0.0.1", "::1", "127.0.0.1"]);
    });
}

#[test]
fn chronyd_under_its_seccomp_filter() {
    require!(other_users());
    every_way_by_any_path(&["chronyd"], "5000", |stage| {
        // With -x and -Q, neither side touches the clock.
        let chronyd = "chronyd -d -x -F 1 -u nobody -f /dev/null";
        let settings = ["port 5000", "allow 127.0.0.1", "local stratum 8"];
        let alone =
            |name| ["cmdport 0".into(), "bindcmdaddress /".into(), format!("pidfile {name}.pid")];
        let server = stage.serve(chronyd).args(settings).args(alone("server")).spawn();
        let _server = server.listening("udp", 5000);
        let client = stage.ask(chronyd).words("-Q -t 30").args(alone("client"));
        let output = client.arg("server 127.0.0.1 port 5000 iburst maxsamples 1").succeed();
        output.assert_printed("System clock wrong by");
        assert_eq!(output.stderr.contains("a seccomp filter refuses"), stage.client_routed);
        assert!(stage.host.kernel_udp().received >= 2);
    });
}

#[test]
fn memcached() {
    require!(other_users());
    every_way(&["memcached"], "5000", |stage| {
        let server = stage.serve("memcached -u nobody -l 127.0.0.1 -p 0 -U 5000 -t 4").spawn();
        let _server = server.listening("udp", 5000);
        let client = stage.client(stage.host.python("abi-tests/programs/memcached_client.py"));
        assert_eq!(client.arg("5000").succeed().field("fetched"), 50);
    });
}

#[test]
fn nginx_proxies_while_its_workers_are_replaced() {
    const STREAM_MODULE: &str = "/usr/lib/nginx/modules/ngx_stream_module.so";
    require!(other_users());
    every_way(&["nginx", STREAM_MODULE], "5000-5001", |stage| {
        let echo = || stage.host.python("examples/udp_echo.py");
        let _upstream = stage.server(echo()).words("serve 5001").spawn().ready();
        let settings = format!(
            "load_module {STREAM_MODULE}; user nobody nogroup; worker_processes 2; pid nginx.pid;
             worker_shutdown_timeout 100ms; error_log stderr; events {{}}
             stream {{ server {{ listen 5000 udp; proxy_pass 127.0.0.1:5001; proxy_responses 1; }} }}"
        );
        stage.host.write("nginx.conf", settings);
        stage.serve("nginx -e stderr -c nginx.conf -p").arg(stage.host.scratch()).succeed();
        wait_until("nginx writes its id", || !read(stage, "nginx.pid").is_empty());
        let workers = || stage.host.sh("ps -o pid= --ppid $(cat nginx.pid) || true");
        for _ in 0..3 {
            assert_eq!(stage.client(echo()).words("ask 5000 50").succeed().field("echoed"), 50);
            let old = workers();
            stage.host.sh("kill -HUP $(cat nginx.pid)");
            wait_until("the workers are replaced", || {
                workers().lines().all(|id| !old.contains(id))
            });
        }
    });
}

#[test]
fn rsyslog_and_logger() {
    every_way(&["rsyslogd", "logger"], "5000", |stage| {
        let directory = stage.host.scratch().display();
        let settings = format!(
            "module(load=\"imudp\" threads=\"2\")\ninput(type=\"imudp\" port=\"5000\")
             global(net.enableDNS=\"off\" processInternalMessages=\"on\")
             action(type=\"omfile\" file=\"{directory}/messages\")\n"
        );
        stage.host.write("rsyslog.conf", settings);
        stage.serve(&format!("rsyslogd -i NONE -f {directory}/rsyslog.conf")).succeed();
        wait_until("rsyslog listens", || stage.host.listens("udp", 5000));
        for number in 0..10 {
            stage.ask(&format!("logger --udp -n 127.0.0.1 -P 5000 numbered-{number}")).succeed();
        }
        let logged =
            || String::from_utf8_lossy(&read(stage, "messages")).matches("numbered-").count();
        wait_until("every message is logged", || logged() == 10);
    });
}

#[test]
fn tftp() {
    require!(other_users());
    // A transfer runs between two ephemeral ports.
    every_way(&["in.tftpd", "tftp"], "all", |stage| {
        let bytes = payload(stage, "served", 100_000);
        // Both programs refuse IPv4 on a host whose only address is 127.0.0.1.
        stage.host.sh("ip address add 10.77.0.1/32 dev lo");
        let server = stage
            .serve("in.tftpd --listen --address 127.0.0.1:5000 --user nobody --create --secure");
        server.arg(stage.host.scratch()).succeed();
        stage.ask("tftp -m binary 127.0.0.1 5000 -c get served fetched").succeed();
        stage.ask("tftp -m binary 127.0.0.1 5000 -c put fetched returned").succeed();
        wait_until("the file is back", || read(stage, "returned") == bytes);
    });
}

#[test]
fn ngtcp2_downloads_over_quic() {
    every_way(&["gtlsserver", "gtlsclient", "openssl"], "5000", |stage| {
        let bytes = payload(stage, "served", 2_000_000);
        stage.host.sh("mkdir downloads
            openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost \
                -keyout key.pem -out certificate.pem");
        let server = stage.serve("gtlsserver -q -d . 127.0.0.1 5000 key.pem certificate.pem");
        let _server = server.spawn().listening("udp", 5000);
        let client = stage.ask("gtlsclient -q --exit-on-all-streams-close --download downloads");
        client.words("127.0.0.1 5000 https://localhost/served").succeed();
        assert!(read(stage, "downloads/served") == bytes, "the download differs");
    });
}
