//! Checks of what verbs need: a device that connects, rdma-core and lockable memory.

use keelgram_net::link::rails::Interfaces;
use keelgram_net::link::{self, Checkup, Device, Granted, LockedMemory};
use keelgram_ops::settings::{self, LinkChoice};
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
    check_devices(report, &devices, without_verbs);

    match link::check_rdma_core() {
        Ok(()) => report.ok("rdma-core", "libibverbs and librdmacm load"),
        Err(cause) => {
            let remedy = "install libibverbs1, librdmacm1 and ibverbs-providers";
            report.fault(without_verbs, "rdma-core", cause, remedy);
        }
    }

    check_locked_memory(report, without_verbs);
}

/// Connects over each port that can be used, and says of each other one why it cannot.
fn check_devices(report: &mut Report, devices: &[Device], without_verbs: Status) {
    let rails = Interfaces::read().map(|interfaces| interfaces.rails()).unwrap_or_default();
    let addresses: Vec<_> = rails.iter().map(|rail| rail.address).collect();
    let (checkups, complaint) = link::check_ports(&addresses);
    let is_any_well = checkups.iter().any(|checkup| checkup.outcome.is_ok());
    let status = if is_any_well { Status::Warning } else { without_verbs };
    for device @ Device { name, port, link_layer, interface, .. } in devices {
        let under = interface.as_ref().map(|name| format!(" on {name}")).unwrap_or_default();
        let title = format!("{name} port {port} ({link_layer}{under})");
        match checkups.iter().find(|it| (&it.device, it.port) == (name, *port)) {
            Some(Checkup { address, outcome: Ok(Granted { mtu, inline_bytes }), .. }) => {
                let granted = format!("MTU {mtu}, {inline_bytes} bytes inline");
                report.ok(
                    "devices",
                    format!("{title} is active and connects at {address}: {granted}"),
                );
            }
            Some(Checkup { address, outcome: Err(cause), .. }) => {
                let detail = format!("{title} cannot connect to itself at {address}: {cause}");
                let remedy = "see the other findings and the kernel's log, and try `rping` on it";
                report.fault(status, "devices", detail, remedy);
            }
            None => {
                let is_rail = rails.iter().any(|rail| Some(&rail.interface) == interface.as_ref());
                let (cause, remedy) = why_untried(device, is_rail, complaint.as_deref());
                report.fault(status, "devices", format!("{title} {cause}"), remedy);
            }
        }
    }
}

/// What to say of a port that no listener came to be on, and the remedy.
fn why_untried(device: &Device, is_rail: bool, complaint: Option<&str>) -> (String, &'static str) {
    let denial = device.file.as_ref().and_then(|file| {
        Some((file.display(), access(file, Access::READ_OK | Access::WRITE_OK).err()?))
    });
    if let Some(reason) = device.unsuitable {
        let remedy = "switch it to RoCE if it has that mode; its interface still carries TCP";
        (format!("is not used: {reason}"), remedy)
    } else if !device.is_active {
        ("is down".into(), "check its cable and interface and, on InfiniBand, the subnet manager")
    } else if device.file.is_none() {
        ("has no device file".into(), "run `modprobe ib_uverbs`")
    } else if let Some((file, error)) = denial {
        let remedy = "let this user read and write it, or pass it into the container";
        (format!("cannot be opened: {file}: {error}"), remedy)
    } else if let Some(complaint) = complaint {
        (format!("is not used: {complaint}"), "put that right, and run this again")
    } else if is_rail {
        ("is unknown to rdma-core".into(), "install or update ibverbs-providers")
    } else {
        let remedy = "give its Ethernet or IPoIB interface an address that KEELGRAM_RAILS allows";
        ("has no rail".into(), remedy)
    }
}

fn check_locked_memory(report: &mut Report, without_verbs: Status) {
    let memory @ LockedMemory { limit, needed, wanted } = link::locked_memory();
    let topic = "locked memory";
    let Some((limit, sessions)) = limit.zip(memory.sessions()) else {
        return report.ok(topic, "no limit applies");
    };
    let detail = format!("the limit is {}", bytes(limit));
    let room = format!("room for about {sessions} sessions over verbs");
    if limit < needed {
        let detail = format!("{detail}, and verbs need {}", bytes(needed));
        report.fault(without_verbs, topic, detail, RAISE_LIMIT);
    } else if limit < wanted {
        let detail = format!("{detail}: {room}; below {}, buffer pools shrink", bytes(wanted));
        report.fault(Status::Warning, topic, detail, RAISE_LIMIT);
    } else {
        report.ok(topic, format!("{detail}: {room}"));
    }
}
