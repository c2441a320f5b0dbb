//! Works out, from outside, why a process has no routed socket.

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;

use keelgram_ops::settings;

use crate::{executable, procfs};

/// A clause that names the first thing in the way.
pub fn cause(pid: u32) -> String {
    let directory = procfs::directory(pid);
    let maps = match fs::read(directory.join("maps")) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            return "only root can tell, as it is another user's or has changed its user".into();
        }
        Ok(maps) if !maps.is_empty() => maps,
        _ => return "it is not running".into(),
    };
    if let Some(obstacle) = obstacle(pid) {
        return obstacle;
    }
    if !String::from_utf8_lossy(&maps).contains("libkeelgram") {
        return "it has not loaded the library; start it with `keelgram run`".into();
    }
    let (settings, problems) = settings::parse(procfs::environment(pid));
    if let Some(problem) = problems.iter().find(|it| it.is_fatal()) {
        return problem.to_string();
    }
    let sockets = procfs::udp_sockets(&directory);
    let held = procfs::sockets_of(pid).filter_map(|inode| sockets.get(&inode));
    let ports: BTreeSet<_> = held.map(procfs::UdpSocket::service_port).collect();
    if ports.is_empty() {
        return "it holds no bound UDP socket".into();
    }
    if ports.iter().any(|&port| settings.udp_ports.contains(port)) {
        return "its port is listed, so look for a warning in its log".into();
    }
    let ports: Vec<_> = ports.iter().map(u16::to_string).collect();
    let misspelt = problems.iter().map(|it| format!("; {it}")).collect::<String>();
    format!("its KEELGRAM_UDP_PORTS does not list {}{misspelt}", ports.join(" or "))
}

/// What keeps a process's program from being routed, however it is started.
pub fn obstacle(pid: u32) -> Option<String> {
    let program = procfs::directory(pid).join("exe").into_os_string();
    let (_, obstacle) = executable::obstacle(&program)?;
    executable::static_go(&program).is_none().then(|| format!("it {obstacle}"))
}
