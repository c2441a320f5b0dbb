//! Checks of what the kernel must provide.

use keelgram_sys::diag::{NO_MODULE, UDP_MODULE, UNIX_MODULE};

use super::{Report, Status};

pub fn check(report: &mut Report) {
    for module in [&UDP_MODULE, &UNIX_MODULE] {
        let (name, loss) = (module.name, module.loss);
        let (detail, remedy) = match module.probe() {
            Ok(()) => {
                report.ok("kernel", format!("{name} answers"));
                continue;
            }
            Err(NO_MODULE) => {
                (format!("{name} is missing, so {loss}"), format!("run `modprobe {name}` as root"))
            }
            Err(error) => (
                format!("cannot ask {name}, so {loss}: {error}"),
                "allow AF_NETLINK sockets".into(),
            ),
        };
        report.fault(Status::Problem, "kernel", detail, &remedy);
    }
}
