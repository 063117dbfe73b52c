//! Finds what this process may really use: the machine, less what CPU affinity and cgroups forbid.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use apollo_shared::resources::{Bytes, MilliCpus, Resources};

pub fn detect_capacity() -> io::Result<Resources> {
    let cpus = MilliCpus::whole(rustix::thread::sched_getaffinity(None)?.count());
    let memory = rustix::system::sysinfo();
    let machine = Resources { cpus, mem: Bytes((memory.totalram as u64).saturating_mul(memory.mem_unit.into())) };
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    Ok(within_cgroups(machine, &read("/proc/self/cgroup"), &read("/proc/self/mountinfo")))
}

/// A limit anywhere above a cgroup binds it too.
fn within_cgroups(mut capacity: Resources, membership: &str, mounts: &str) -> Resources {
    for (mount, group) in mounts.lines().filter_map(|mount| own_group(mount, membership)) {
        for dir in group.ancestors().take_while(|dir| dir.starts_with(&mount)) {
            let number = |file: &str, word: usize| -> Option<u64> {
                fs::read_to_string(dir.join(file)).ok()?.split_whitespace().nth(word)?.parse().ok()
            };
            let quota = number("cpu.max", 0).zip(number("cpu.max", 1));
            let quota = quota.or_else(|| number("cpu.cfs_quota_us", 0).zip(number("cpu.cfs_period_us", 0)));
            if let Some(milli) = quota.and_then(|(quota, period)| quota.saturating_mul(1_000).checked_div(period)) {
                capacity.cpus = capacity.cpus.min(MilliCpus(milli.max(1).try_into().unwrap_or(u32::MAX)));
            }
            if let Some(limit) = number("memory.max", 0).or_else(|| number("memory.limit_in_bytes", 0)) {
                capacity.mem = capacity.mem.min(Bytes(limit));
            }
        }
    }
    capacity
}

/// For a line of `mountinfo` that is a cgroup hierarchy: its mount point, and this process's directory under it.
fn own_group(mount: &str, membership: &str) -> Option<(PathBuf, PathBuf)> {
    let (place, kind) = mount.split_once(" - ")?;
    let mut place = place.split(' ').skip(3);
    let (root, point) = (place.next()?, Path::new(place.next()?));
    let mut kind = kind.split(' ');
    let (filesystem, options) = (kind.next()?, kind.nth(1)?);
    let group = membership.lines().find_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let mounted_here = match filesystem {
            "cgroup2" => controllers.is_empty(),
            "cgroup" => controllers.split(',').any(|controller| options.split(',').any(|option| option == controller)),
            _ => false,
        };
        mounted_here.then_some(group)
    })?;
    // A container may see only its own part of the hierarchy.
    Some((point.into(), point.join(Path::new(group).strip_prefix(root).unwrap_or(Path::new("")))))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MACHINE: Resources = Resources { cpus: MilliCpus::whole(64), mem: Bytes::mib(65_536) };

    fn limited(files: &[(&str, &str)], membership: &str, mounts: &str) -> Resources {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        within_cgroups(MACHINE, membership, &mounts.replace("ROOT", root.path().to_str().unwrap()))
    }

    #[test]
    fn the_tightest_limit_above_a_v2_cgroup_binds() {
        let files = [
            ("pod/cpu.max", "150000 100000\n"),
            ("pod/memory.max", "max\n"),
            ("pod/app/cpu.max", "max 100000\n"),
            ("pod/app/memory.max", "536870912\n"),
            ("other/memory.max", "1\n"),
        ];
        let found = limited(&files, "0::/pod/app\n", "30 24 0:26 / ROOT rw shared:4 - cgroup2 cgroup2 rw\n");
        assert_eq!(found, Resources { cpus: MilliCpus(1_500), mem: Bytes::mib(512) });
    }

    #[test]
    fn a_v1_container_sees_its_limits_at_the_mount_point() {
        let files = [
            ("cpu/cpu.cfs_quota_us", "200000\n"),
            ("cpu/cpu.cfs_period_us", "100000\n"),
            ("memory/memory.limit_in_bytes", "1073741824\n"),
        ];
        let mounts = "1 0 0:1 /box/a ROOT/cpu ro - cgroup cgroup rw,cpu,cpuacct\n\
                      2 0 0:2 /box/a ROOT/memory ro - cgroup cgroup rw,memory\n";
        let found = limited(&files, "4:memory:/box/a\n1:cpu,cpuacct:/box/a\n", mounts);
        assert_eq!(found, Resources { cpus: MilliCpus::whole(2), mem: Bytes::mib(1_024) });
    }

    #[test]
    fn without_limits_the_machine_is_offered() {
        let files = [("cpu.cfs_quota_us", "-1\n"), ("cpu.cfs_period_us", "100000\n")];
        assert_eq!(limited(&files, "1:cpu:/\n", "1 0 0:1 / ROOT rw - cgroup cgroup rw,cpu\n"), MACHINE);
    }
}
