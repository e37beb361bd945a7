//! The cores and the memory that this process may use.

use std::path::Path;
use std::{fs, thread};

use anyhow::{Context, bail};
use bytesize::ByteSize;
use hypergol_shards::ShardId;
use hypergol_tuning::CoreList;

const DEFAULT_MEMORY_PER_CORE: ByteSize = ByteSize::mib(512);

pub fn choose_cores(asked: Option<CoreList>) -> anyhow::Result<Vec<usize>> {
    let allowed = core_affinity::get_core_ids().context("cannot read this process's CPU affinity")?;
    let allowed: Vec<usize> = allowed.iter().map(|core| core.id).collect();
    let Some(CoreList(asked)) = asked else {
        // This counts the cgroup's CPU quota too. More threads than that would all be throttled.
        let quota = thread::available_parallelism()?.get();
        return Ok(allowed.into_iter().take(quota.min(ShardId::COUNT)).collect());
    };
    if let Some(core) = asked.iter().find(|core| !allowed.contains(core)) {
        bail!("--cores names core {core}, but this process may only run on {allowed:?}");
    }
    if asked.len() > ShardId::COUNT {
        bail!("--cores names {} cores, and one broker uses at most {}", asked.len(), ShardId::COUNT);
    }
    Ok(asked.into_iter().collect())
}

pub fn default_memory(cores: usize) -> ByteSize {
    let system = rustix::system::sysinfo();
    let installed = system.totalram * u64::from(system.mem_unit);
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limit = cgroup_memory_limit(Path::new("/sys/fs/cgroup"), &membership)
        .map_or(installed, |limit| limit.min(installed));
    ByteSize(limit / 4).min(DEFAULT_MEMORY_PER_CORE * cores as u64)
}

/// The lowest limit on our cgroup or any above it, under cgroup v2 or v1.
fn cgroup_memory_limit(root: &Path, membership: &str) -> Option<u64> {
    let hierarchies =
        membership.lines().filter_map(|line| match line.split_once(':')?.1.split_once(':')? {
            ("", path) => Some((root.to_owned(), path, "memory.max")),
            ("memory", path) => Some((root.join("memory"), path, "memory.limit_in_bytes")),
            _ => None,
        });
    let files = hierarchies.flat_map(|(mount, path, file)| {
        Path::new(path.trim_start_matches('/')).ancestors().map(move |group| mount.join(group).join(file))
    });
    files.filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_up_the_tree_counts_in_both_cgroup_versions() {
        let root = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("a/b/memory.max", "max\n"),
            ("a/memory.max", "700\n"),
            ("memory/memory.limit_in_bytes", "900\n"),
        ] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, limit).unwrap();
        }
        assert_eq!(cgroup_memory_limit(root.path(), "0::/a/b\n"), Some(700));
        assert_eq!(cgroup_memory_limit(root.path(), "5:cpu:/a\n4:memory:/docker/x\n"), Some(900));
        assert_eq!(cgroup_memory_limit(root.path(), "0::/other\n"), None);
    }
}
