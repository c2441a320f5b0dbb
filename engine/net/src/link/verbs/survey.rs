//! What the host offers for verbs, found without loading rdma-core.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

use super::budget::locked_memory;
use super::raw::Library;

const DEVICES: &str = "/sys/class/infiniband";
const FILES: &str = "/sys/class/infiniband_verbs";
const CONNECTION_MANAGER: &str = "/dev/infiniband/rdma_cm";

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
    /// Why no process can use it for verbs, if that is so.
    pub unsuitable: Option<&'static str>,
    /// The file through which it is opened, if its driver offers one.
    pub file: Option<PathBuf>,
}

fn children(directory: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()))
}

fn read(directory: &Path, file: &str) -> Option<String> {
    Some(fs::read_to_string(directory.join(file)).ok()?.trim().to_owned())
}

/// `node_type` is the kernel's number and name, such as `1: CA`.
fn objection_to(node_type: &str) -> Option<&'static str> {
    match node_type.split(':').next()? {
        "1" => None,
        "4" => Some("it speaks iWARP, not RoCE or InfiniBand"),
        _ => Some("it has no reliable connections of the InfiniBand kind"),
    }
}

/// Every port of every RDMA device, by name.
pub fn devices() -> Vec<Device> {
    let mut found = Vec::new();
    for (name, directory) in children(Path::new(DEVICES)) {
        let unsuitable = read(&directory, "node_type").and_then(|kind| objection_to(&kind));
        let file = children(Path::new(FILES))
            .find(|(_, entry)| read(entry, "ibdev").as_ref() == Some(&name))
            .map(|(file, _)| Path::new(CONNECTION_MANAGER).with_file_name(file));
        for (port, directory) in children(&directory.join("ports")) {
            let read = |file| read(&directory, file);
            found.push(Device {
                name: name.clone(),
                port: port.parse().unwrap_or(0),
                is_active: read("state").is_some_and(|state| state.ends_with(": ACTIVE")),
                link_layer: read("link_layer").unwrap_or_default(),
                interface: read("gid_attrs/ndevs/0"),
                unsuitable,
                file: file.clone(),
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
    if !keelgram_sys::sandbox::admit_verbs() {
        return Err("a seccomp filter refuses calls that rdma-core makes".to_owned());
    }
    Ok(Library::get()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_channel_adapters_are_suitable() {
        let is_suitable = |kind| objection_to(kind).is_none();
        assert_eq!(["1: CA", "4: RNIC", "7: unspecified"].map(is_suitable), [true, false, false]);
    }
}
