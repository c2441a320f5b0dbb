//! Checks of what verbs need: a device, rdma-core and lockable memory.

use keelgram_engine::link::{self, Device, LockedMemory};
use keelgram_engine::settings::{self, LinkChoice};
use rustix::fs::{Access, access};

use super::{Report, Status};
use crate::text::bytes;

const CONNECTION_MANAGER: &str = "/dev/infiniband/rdma_cm";
const RAISE_LIMIT: &str = "raise it with `ulimit -l`, LimitMEMLOCK=infinity in a systemd unit, or \
                           --ulimit memlock=-1 for a container";

pub fn check(report: &mut Report) {
    let settings = settings::get();
    if !settings.allows(LinkChoice::Verbs) {
        return report.ok("devices", "not needed: KEELGRAM_LINKS leaves out verbs");
    }
    // Without TCP to fall back on, other hosts are out of reach.
    let without_verbs =
        if settings.allows(LinkChoice::Tcp) { Status::Warning } else { Status::Problem };

    let devices = link::devices();
    if devices.is_empty() {
        let remedy = "load the adapter's driver, or add Soft-RoCE with `rdma link add rxe0 type rxe \
                      netdev INTERFACE`; shared memory and TCP need neither";
        report.fault(without_verbs, "devices", "there is no RDMA device", remedy);
    } else if let Err(error) = access(CONNECTION_MANAGER, Access::READ_OK | Access::WRITE_OK) {
        let detail = format!("cannot use {CONNECTION_MANAGER}: {error}");
        let remedy = "run `modprobe rdma_ucm`, or pass /dev/infiniband into the container";
        report.fault(without_verbs, "devices", detail, remedy);
    }
    let is_any_active = devices.iter().any(|device| device.is_active);
    for Device { name, port, is_active, link_layer, interface } in &devices {
        let under = interface.as_ref().map(|name| format!(" on {name}")).unwrap_or_default();
        let detail = format!("{name} port {port} ({link_layer}{under})");
        if *is_active {
            report.ok("devices", detail + " is active");
        } else {
            let status = if is_any_active { Status::Warning } else { without_verbs };
            let remedy = "check its cable and interface and, on InfiniBand, the subnet manager";
            report.fault(status, "devices", detail + " is down", remedy);
        }
    }

    match link::check_rdma_core() {
        Ok(()) => report.ok("rdma-core", "libibverbs and librdmacm load"),
        Err(cause) => {
            let remedy = "install libibverbs1, librdmacm1 and ibverbs-providers";
            report.fault(without_verbs, "rdma-core", cause, remedy);
        }
    }

    let LockedMemory { limit, needed, wanted } = link::locked_memory();
    let topic = "locked memory";
    match limit {
        None => report.ok(topic, "no limit applies"),
        Some(limit) if limit < needed => {
            let detail = format!("the limit is {}, and verbs need {}", bytes(limit), bytes(needed));
            report.fault(without_verbs, topic, detail, RAISE_LIMIT);
        }
        Some(limit) if limit < wanted * devices.len().max(1) as u64 => {
            let (limit, wanted) = (bytes(limit), bytes(wanted));
            let detail =
                format!("the limit is {limit}; below {wanted} a device, buffer pools shrink");
            report.fault(Status::Warning, topic, detail, RAISE_LIMIT);
        }
        Some(limit) => report.ok(topic, format!("the limit is {}", bytes(limit))),
    }
}
