//! Gives each task a cgroup (v2), under one that has been delegated to the daemon. It touches no other cgroup.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use apollo_shared::model::ids::AttemptId;
use apollo_shared::model::resources::{Bytes, MilliCpus};
use apollo_shared::model::sharing::Class;
use apollo_shared::model::time::Micros;
use apollo_shared::stored::record::Ending;

use super::procfs::{Counters, number};
use super::protocol::Launch;

/// A cgroup that enables controllers for its children may hold no process, so the daemon moves to this child.
const LEAF: &str = "apollo-daemon";
const TASK: &str = "apollo-task-";
const WEIGHT_PER_CPU: u32 = 100;
const MOST_WEIGHT: u32 = 10_000;

fn read(dir: &Path, file: &str) -> String {
    fs::read_to_string(dir.join(file)).unwrap_or_default()
}

fn write(dir: &Path, file: &str, value: impl ToString) -> io::Result<()> {
    io::Write::write_all(&mut File::options().write(true).open(dir.join(file))?, value.to_string().as_bytes())
}

/// Takes over this process's cgroup and returns its directory, or else the reason why it cannot.
pub(crate) fn claim() -> Result<PathBuf, String> {
    let own = apollo_resource_monitor::own_cgroup().ok_or("cgroup v2 is not mounted")?;
    let base = own.parent().filter(|_| own.ends_with(LEAF)).unwrap_or(&own);
    let controllers = read(base, "cgroup.controllers");
    let has = |name: &&str| controllers.split_whitespace().any(|controller| controller == *name);
    if !has(&"memory") || !has(&"pids") {
        return Err("its cgroup has no memory and pids controllers".into());
    }
    if !base.join("cgroup.kill").exists() {
        return Err("it is in the root cgroup, or the kernel is older than 5.14".into());
    }
    let members = read(&own, "cgroup.procs");
    let is_apollo = |pid: &str| fs::read_link(format!("/proc/{pid}/exe")).ok() == std::env::current_exe().ok();
    // Being able to write proves no delegation: root may write to any cgroup, and users own those of all their terminals.
    let is_ours =
        fs::metadata(base).is_ok_and(|meta| meta.uid() != 0 && meta.uid() == rustix::process::geteuid().as_raw());
    let is_marked = ["user.delegate", "trusted.delegate"].iter().any(|&name| {
        let mut value = [0];
        rustix::fs::getxattr(base, name, &mut value).is_ok() && value == *b"1"
    });
    // The processes that started the daemon may be moved along with it, but not those of another service.
    let parent = |pid: &u64| {
        Some(number(&read(Path::new("/proc"), &format!("{pid}/status")), "PPid:")).filter(|&parent| parent > 0)
    };
    let starters: Vec<_> =
        std::iter::successors(Some(std::process::id().into()), parent).take(64).map(|pid| pid.to_string()).collect();
    let may_move = |pid: &str| is_apollo(pid) || (is_marked && starters.iter().any(|starter| starter == pid));
    // An earlier daemon has moved all that is in the leaf there. Its reaper may be of another build.
    if !(is_marked || is_ours) || !(own.ends_with(LEAF) || members.lines().all(may_move)) {
        return Err("its cgroup is not delegated to it alone".into());
    }
    if !super::spawn::can_start_in_cgroups() {
        return Err("clone3 is forbidden".into());
    }
    // The lock is held for as long as this daemon runs, so that no other daemon takes the same cgroup.
    let take_over = || -> io::Result<()> {
        let (lock, leaf) = (File::open(base)?, base.join(LEAF));
        lock.try_lock()?;
        fs::create_dir_all(&leaf)?;
        // Errors are ignored: a process may have ended meanwhile, and one that could not be moved fails the next write.
        members.lines().for_each(|pid| _ = write(&leaf, "cgroup.procs", pid));
        let wanted = ["memory", "pids", "cpu"].into_iter().filter(has).map(|name| format!("+{name} "));
        write(base, "cgroup.subtree_control", wanted.collect::<String>())?;
        let _ = write(&leaf, "cpu.weight", MOST_WEIGHT);
        std::mem::forget(lock);
        Ok(())
    };
    take_over().map(|()| base.into()).map_err(|error| format!("cannot take over {}: {error}", base.display()))
}

/// How many processes and threads all tasks together may have.
pub(crate) fn most_processes(base: &Path) -> Option<u64> {
    base.ancestors().filter_map(|dir| read(dir, "pids.max").trim().parse().ok()).min()
}

/// Kills the tasks that an earlier daemon left under `base`, and removes their cgroups.
pub(super) fn clear(base: &Path) {
    let left = fs::read_dir(base).into_iter().flatten().flatten();
    let left = left.filter(|entry| entry.file_name().to_string_lossy().starts_with(TASK));
    let left: Vec<_> = left.map(|entry| Cgroup { dir: entry.path() }).collect();
    left.iter().for_each(Cgroup::kill);
    // A cgroup is removed when it is dropped, which works only once it is empty.
    let is_populated = |cgroup: &Cgroup| number(&read(&cgroup.dir, "cgroup.events"), "populated ") > 0;
    (0..500).take_while(|_| left.iter().any(is_populated)).for_each(|_| std::thread::sleep(Duration::from_millis(10)));
}

/// One task's cgroup, which is removed when this is dropped.
pub(super) struct Cgroup {
    dir: PathBuf,
}

impl Cgroup {
    /// Also returns the cgroup's open directory, to start the task in.
    pub fn new(base: &Path, attempt: AttemptId, launch: &Launch, most_processes: u32) -> io::Result<(Self, File)> {
        let dir = base.join(format!("{TASK}{attempt}"));
        fs::create_dir(&dir)?;
        let cgroup = Self { dir };
        write(&cgroup.dir, "pids.max", most_processes)?;
        write(&cgroup.dir, "memory.oom.group", 1)?;
        if let Some(limit) = launch.mem_limit {
            write(&cgroup.dir, "memory.max", limit.0)?;
            // A kernel without swap accounting has no such file.
            let _ = write(&cgroup.dir, "memory.swap.max", 0);
        }
        // The `cpu` controller may not have been delegated.
        let _ = cgroup.weigh(Class::Regular, launch.cpus);
        File::open(&cgroup.dir).map(|opened| (cgroup, opened))
    }

    pub fn weigh(&self, class: Class, cpus: MilliCpus) -> io::Result<()> {
        let weight =
            if class == Class::Regular { (cpus.0 / (1_000 / WEIGHT_PER_CPU)).clamp(2, MOST_WEIGHT) } else { 1 };
        // An idle cgroup takes no weight. Before Linux 5.15 there are none, and the weight has to do.
        let _ = write(&self.dir, "cpu.idle", 0);
        write(&self.dir, "cpu.weight", weight)?;
        let _ = (class == Class::Opportunistic).then(|| write(&self.dir, "cpu.idle", 1));
        Ok(())
    }

    pub fn freeze(&self, is_frozen: bool) -> io::Result<()> {
        write(&self.dir, "cgroup.freeze", u8::from(is_frozen))
    }

    pub fn kill(&self) {
        let _ = write(&self.dir, "cgroup.kill", 1);
    }

    /// The memory leaves out the page cache, which the kernel can reclaim.
    pub fn count(&self) -> Counters {
        let stat = read(&self.dir, "memory.stat");
        let cpu = Micros(number(&read(&self.dir, "cpu.stat"), "usage_usec "));
        Counters { cpu, mem: Bytes(number(&stat, "anon ")) + Bytes(number(&stat, "shmem ")), threads: 0 }
    }

    /// The ending for a limit that the kernel has enforced on the task, if it has enforced any.
    pub fn breach(&self, mem_limit: Option<Bytes>, most_processes: u32) -> Option<Ending> {
        let memory = read(&self.dir, "memory.events");
        if number(&memory, "oom_kill ") > 0 {
            return Some(Ending::OutOfMemory(mem_limit.filter(|_| number(&memory, "oom ") > 0)));
        }
        // Older kernels also count forks that were refused by the limit of an ancestor cgroup, so the peak is checked too.
        let is_own = || read(&self.dir, "pids.peak").trim().parse().ok().is_none_or(|peak: u32| peak >= most_processes);
        (number(&read(&self.dir, "pids.events"), "max ") > 0 && is_own())
            .then_some(Ending::TooManyProcesses(most_processes))
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // The task may have made cgroups of its own.
        if fs::remove_dir(&self.dir).is_err() {
            let inside = walkdir::WalkDir::new(&self.dir).contents_first(true).into_iter().flatten();
            inside.filter(|entry| entry.file_type().is_dir()).for_each(|entry| _ = fs::remove_dir(entry.path()));
        }
    }
}
