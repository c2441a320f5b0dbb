//! What the host offers for verbs, found without loading rdma-core.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::raw::{Library, SLOT_BYTES};

const DEVICES: &str = "/sys/class/infiniband";
const CONNECTION_MANAGER: &str = "/dev/infiniband/rdma_cm";

/// Buffers in each direction, for each device.
const MOST_SLOTS: usize = 128;
/// What the usual limit allows.
pub(super) const USUAL_SLOTS: usize = 64;
pub(super) const FEWEST_SLOTS: usize = 4;
/// The limit that a slot in each direction calls for. Pools take half of the limit, and leave the
/// rest to queues, mailboxes and the program.
const LIMIT_PER_SLOT: u64 = 4 * SLOT_BYTES as u64;

/// One port of an RDMA device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    pub name: String,
    pub port: u8,
    pub is_active: bool,
    /// `InfiniBand` or `Ethernet`.
    pub link_layer: String,
    /// The network interface under it, for RoCE.
    pub interface: Option<String>,
}

fn children(directory: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()))
}

/// Every port of every RDMA device, by name.
pub fn devices() -> Vec<Device> {
    let mut found = Vec::new();
    for (name, directory) in children(Path::new(DEVICES)) {
        for (port, directory) in children(&directory.join("ports")) {
            let read =
                |file| Some(fs::read_to_string(directory.join(file)).ok()?.trim().to_owned());
            found.push(Device {
                name: name.clone(),
                port: port.parse().unwrap_or(0),
                is_active: read("state").is_some_and(|state| state.ends_with(": ACTIVE")),
                link_layer: read("link_layer").unwrap_or_default(),
                interface: read("gid_attrs/ndevs/0"),
            });
        }
    }
    found.sort_by(|a, b| (&a.name, a.port).cmp(&(&b.name, b.port)));
    found
}

pub(super) fn has_devices() -> bool {
    children(Path::new(DEVICES)).next().is_some()
}

/// Loads rdma-core, or says why that is not possible.
pub fn check_rdma_core() -> Result<(), String> {
    Library::get().map(drop).map_err(str::to_owned)
}

/// rdma-core, if it can work here. It would print a warning about a tiny limit, and wait for
/// seconds for a missing device file, so both are checked first.
pub(super) fn usable_library() -> Result<&'static Library, String> {
    let memory = locked_memory();
    if let Some(limit) = memory.limit.filter(|limit| *limit < memory.needed) {
        let (limit, needed) = (limit >> 10, memory.needed >> 10);
        return Err(format!(
            "the locked-memory limit (ulimit -l) is {limit} KiB, and verbs need {needed} KiB"
        ));
    }
    access(CONNECTION_MANAGER, Access::READ_OK | Access::WRITE_OK)
        .map_err(|error| format!("cannot use {CONNECTION_MANAGER}: {error}"))?;
    Ok(Library::get()?)
}

/// How much memory this process may lock, and how much verbs call for. All in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LockedMemory {
    /// `None` if there is none, or it does not bind this process.
    pub limit: Option<u64>,
    /// Below this, verbs are not used.
    pub needed: u64,
    /// Below this for each device, pools shrink.
    pub wanted: u64,
}

pub fn locked_memory() -> LockedMemory {
    let is_exempt =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    LockedMemory {
        limit: getrlimit(Resource::Memlock).current.filter(|_| !is_exempt),
        needed: FEWEST_SLOTS as u64 * LIMIT_PER_SLOT,
        wanted: USUAL_SLOTS as u64 * LIMIT_PER_SLOT,
    }
}

/// The buffers in each direction for one of `devices`.
pub(super) fn slots_within(limit: Option<u64>, devices: usize) -> usize {
    let share = limit.unwrap_or(u64::MAX) / devices.max(1) as u64 / LIMIT_PER_SLOT;
    (share as usize).clamp(FEWEST_SLOTS, MOST_SLOTS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_share_half_of_the_limit() {
        assert_eq!(slots_within(None, 4), MOST_SLOTS);
        assert_eq!(slots_within(Some(8 << 20), 1), USUAL_SLOTS);
        assert_eq!(4 * 2 * slots_within(Some(8 << 20), 4) * SLOT_BYTES, 4 << 20);
        assert_eq!(slots_within(Some(512 << 10), 2), FEWEST_SLOTS);
    }
}
