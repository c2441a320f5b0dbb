//! The memory control groups that a process is in.

use std::path::Path;

use crate::procfs;

/// Version 1 shows the want of a limit as a number above this.
const NO_LIMIT: usize = 1 << 62;

pub struct Usage {
    pub limit: usize,
    /// Memory that cannot be had back by dropping a cache.
    pub used: usize,
}

struct Version {
    mount: &'static str,
    limit_file: &'static str,
    used_fields: [&'static str; 2],
}

const V1: Version = Version {
    mount: "/sys/fs/cgroup/memory",
    limit_file: "memory.limit_in_bytes",
    used_fields: ["total_rss", "total_shmem"],
};
const V2: Version =
    Version { mount: "/sys/fs/cgroup", limit_file: "memory.max", used_fields: ["anon", "shmem"] };

/// The process's own group and those above it, where they have a limit. A container may see only the
/// top of the path, which is then its own group.
pub fn limited() -> Vec<Usage> {
    let memberships = procfs::read("/proc/self/cgroup").unwrap_or_default();
    let Some((version, own)) = memory_group(&memberships) else { return Vec::new() };
    Path::new(own).ancestors().filter_map(|group| version.usage(group.to_str()?)).collect()
}

fn memory_group(memberships: &str) -> Option<(Version, &str)> {
    let group_of = |controller| {
        memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|it| it == controller).then_some(path)
        })
    };
    group_of("memory").map(|path| (V1, path)).or_else(|| Some((V2, group_of("")?)))
}

impl Version {
    fn usage(&self, group: &str) -> Option<Usage> {
        let file = |name| format!("{}{group}/{name}", self.mount);
        let limit = procfs::number(&file(self.limit_file)).filter(|&limit| limit < NO_LIMIT)?;
        let figures = procfs::read(&file("memory.stat"))?;
        let figures = figures.lines().filter_map(|line| line.split_once(' '));
        let used = figures.filter(|(name, _)| self.used_fields.contains(name));
        Some(Usage { limit, used: used.filter_map(|(_, it)| it.parse::<usize>().ok()).sum() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_version_has_the_controller_where_it_is_listed() {
        let found = |text| memory_group(text).map(|(version, path)| (version.mount, path));
        assert_eq!(found("2:cpu:/a\n4:pids,memory:/b:c\n0::/d\n"), Some((V1.mount, "/b:c")));
        assert_eq!(found("0::/d\n"), Some((V2.mount, "/d")));
        assert_eq!(found("2:cpu:/a\n"), None);
    }
}
