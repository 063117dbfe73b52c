//! Runs a command in an image, with `bwrap`.
//!
//! Only the mounts are the container's own. It has the host's processes, network and user, so the reaper watches, signals
//! and limits it like any other task.

use std::ffi::OsString;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use apollo_shared::model::named::{GPUS, NamedResource};
use apollo_shared::wire::peer::message::Work;

use super::archive::resolve;
use super::on_path;
use crate::runner::checkpoint;
use crate::runner::reaper::protocol::Launch;

const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The host's own files, by which a task finds other machines.
const NETWORK_FILES: [&str; 2] = ["/etc/resolv.conf", "/etc/hosts"];
/// Where the host's GPU driver is in the container.
const DRIVER: &str = "/.apollo";

static RUNTIME: LazyLock<Option<PathBuf>> = LazyLock::new(|| on_path("bwrap").next());

/// The libraries and the tool of NVIDIA's driver, which must be of the version that the kernel has.
static DRIVER_FILES: LazyLock<Vec<(PathBuf, String)>> = LazyLock::new(|| {
    let listed = Command::new("/sbin/ldconfig").arg("-p").output().map(|ran| ran.stdout).unwrap_or_default();
    let library = |line: &str| {
        let (name, path) = (line.split_whitespace().next()?, line.split_once(" => ")?.1);
        let is_driver = ["libcuda.", "libcudadebugger.", "libnvidia-", "libnvcuvid.", "libnvoptix."]
            .iter()
            .any(|start| name.starts_with(start));
        (is_driver && line.contains("64)")).then(|| (path.into(), format!("{DRIVER}/lib/{name}")))
    };
    let tool = on_path("nvidia-smi").next().map(|path| (path, format!("{DRIVER}/bin/nvidia-smi")));
    String::from_utf8_lossy(&listed).lines().filter_map(library).chain(tool).collect()
});

/// `None` if this machine can run images.
pub fn why_no_images() -> Option<String> {
    let Some(runtime) = &*RUNTIME else { return Some("`bwrap` is not on the PATH".into()) };
    match Command::new(runtime).args(["--bind", "/", "/", "--dev", "/dev", "true"]).stdin(Stdio::null()).output() {
        Ok(ran) if ran.status.success() => None,
        Ok(ran) => Some(String::from_utf8_lossy(&ran.stderr).trim().chars().take(500).collect()),
        Err(error) => Some(format!("cannot run {}: {error}", runtime.display())),
    }
}

/// Whether a variable stays outside an image. Those that describe the host's files always do.
pub(super) fn is_of_the_host(name: &str, is_exported: bool) -> bool {
    let name = name.to_uppercase();
    let is_neutral =
        name.starts_with("APOLLO_") || name.ends_with("_PROXY") || ["USER", "LOGNAME", "TERM", "TZ"].contains(&&*name);
    let is_about_files =
        name.starts_with("LD_") || name.ends_with("PATH") || name.ends_with("HOME") || name == "TMPDIR";
    is_about_files || !(is_neutral || is_exported)
}

/// Gives an image what a runtime is expected to add, and gives all its variables.
pub(super) fn furnish(root: &Path, own: Vec<(String, String)>) -> io::Result<Vec<(String, String)>> {
    let etc = root.join(resolve(root, "etc".as_ref())?);
    fs::create_dir_all(&etc)?;
    let (user, group) = (rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw());
    let name = std::env::var("USER").ok().filter(|name| !name.contains([':', '\n'])).unwrap_or("apollo".into());
    let accounts = [
        ("passwd", user, format!("{name}:x:{user}:{group}::/tmp:/bin/sh")),
        ("group", group, format!("{name}:x:{group}:")),
    ];
    let mut files = vec![(etc.join("resolv.conf"), String::new()), (etc.join("hosts"), String::new())];
    for (file, id, line) in accounts {
        let listed = fs::read_to_string(root.join(resolve(root, &Path::new("etc").join(file))?)).unwrap_or_default();
        let is_listed = listed.lines().any(|line| line.split(':').nth(2) == Some(&id.to_string()));
        files.extend((!is_listed).then(|| (etc.join(file), format!("{}\n{line}\n", listed.trim_end()))));
    }
    for (path, text) in files {
        // It may be a link, which leads anywhere.
        let _ = fs::remove_file(&path);
        fs::write(path, text)?;
    }
    let usual =
        [("PATH", USUAL_PATH), ("HOME", "/tmp")].into_iter().filter(|(name, _)| own.iter().all(|it| it.0 != *name));
    Ok([Vec::from_iter(usual.map(|(name, value)| (name.into(), value.into()))), own].concat())
}

pub(super) fn has_program(root: &Path, variables: &[(String, String)], name: &str) -> bool {
    let mut folders = variables.iter().filter(|it| it.0 == "PATH").flat_map(|it| it.1.split(':'));
    folders.any(|folder| resolve(root, &Path::new(folder).join(name)).is_ok_and(|path| root.join(path).is_file()))
}

/// What a task sees of its host, each at the path that it has there.
pub(crate) struct Mounts {
    pub writable: Vec<PathBuf>,
    pub read_only: Vec<PathBuf>,
    /// A folder for the task's own `/tmp`.
    pub scratch: PathBuf,
    pub has_gpus: bool,
    /// Files to be read at another path than the host has them at.
    pub moved: Vec<(PathBuf, PathBuf)>,
}

impl Mounts {
    /// `top` is the task's sandbox or its directory, and `files` are its scripts. The caller must make `scratch`.
    pub fn of(work: &Work, granted: &[NamedResource], stem: &Path, top: &Path, files: Vec<PathBuf>) -> Self {
        let checkpoint = work.has_checkpoint.then(|| checkpoint::dir_of(stem));
        Self {
            writable: [top.to_owned()].into_iter().chain(checkpoint).collect(),
            read_only: work.host_inputs.iter().map(Into::into).chain(files).collect(),
            scratch: Self::scratch_of(stem),
            has_gpus: granted.iter().any(|stock| stock.name == GPUS && !stock.ids.is_empty()),
            moved: Vec::new(),
        }
    }

    pub fn scratch_of(stem: &Path) -> PathBuf {
        stem.with_extension("tmp")
    }
}

/// One of `bwrap`'s flags, the path on the host if the flag takes one, and the path in the container.
type Mount = (&'static str, Option<PathBuf>, PathBuf);

pub(super) fn wrap(root: &Path, launch: &mut Launch, mounts: Mounts) -> io::Result<()> {
    let runtime = RUNTIME.as_ref().ok_or_else(|| io::Error::other("`bwrap` is not on its daemon's PATH"))?;
    let same = |flag, path: PathBuf| (flag, Some(path.clone()), path);
    let mut all: Vec<Mount> =
        vec![("--dev", None, "/dev".into()), same("--bind", "/proc".into()), same("--ro-bind-try", "/sys".into())];
    all.extend(["/tmp", "/var/tmp"].map(|path| ("--bind", Some(mounts.scratch.clone()), path.into())));
    all.extend(NETWORK_FILES.map(|path| same("--ro-bind-try", path.into())));
    if mounts.has_gpus {
        let is_gpu = |name: &str| name.starts_with("nvidia") || name == "kfd" || name == "dri";
        let devices = fs::read_dir("/dev")?.flatten().filter(|entry| entry.file_name().to_str().is_some_and(is_gpu));
        all.extend(devices.map(|entry| same("--dev-bind", entry.path())));
        all.extend(DRIVER_FILES.iter().map(|(from, to)| ("--ro-bind-try", Some(from.clone()), to.into())));
        for (name, folder) in [("LD_LIBRARY_PATH", "lib"), ("PATH", "bin")] {
            let own = launch.env.iter().rfind(|it| it.0 == name).map(|it| format!(":{}", it.1.to_string_lossy()));
            launch.env.push((name.into(), format!("{DRIVER}/{folder}{}", own.unwrap_or_default()).into()));
        }
    }
    all.extend(mounts.read_only.into_iter().map(|path| same("--ro-bind", path)));
    all.extend(mounts.moved.into_iter().map(|(outside, inside)| ("--ro-bind", Some(outside), inside)));
    all.extend(mounts.writable.into_iter().map(|path| same("--bind", path)));
    for (.., inside) in &mut all {
        *inside = Path::new("/").join(resolve(root, inside)?);
    }
    // A mount hides the earlier ones below it.
    all.sort_by_key(|(.., inside)| inside.components().count());

    let mut argv = vec![OsString::from(runtime)];
    underlay(root, Path::new("/"), &all, &mut argv)?;
    for (flag, outside, inside) in all {
        argv.extend([flag.into()].into_iter().chain(outside).chain([inside]).map(PathBuf::into_os_string));
    }
    // These would make `bwrap` itself load the image's libraries.
    for (name, value) in launch.env.extract_if(.., |(name, _)| name.starts_with("LD_")) {
        argv.extend(["--setenv".into(), name.into(), value]);
    }
    argv.extend(["--remount-ro".into(), "/".into(), "--chdir".into(), launch.dir.clone(), "--".into()]);
    launch.argv.splice(..0, argv);
    Ok(())
}

/// Mounts the entries of the image's `dir` one by one. The image is read-only, so a directory that lacks the place for
/// one of `mounts` is made anew, and filled in the same way.
fn underlay(root: &Path, dir: &Path, mounts: &[Mount], argv: &mut Vec<OsString>) -> io::Result<()> {
    let on_host = |inside: &Path| root.join(inside.strip_prefix("/").unwrap_or(inside));
    for entry in fs::read_dir(on_host(dir))? {
        let entry = entry?;
        let (inside, kind) = (dir.join(entry.file_name()), entry.file_type()?);
        let below = || mounts.iter().map(|mount| &mount.2).filter(|path| path.starts_with(&inside));
        if below().any(|path| *path == inside) {
            continue;
        } else if kind.is_symlink() {
            argv.extend(["--symlink".into(), fs::read_link(entry.path())?.into(), inside.into()]);
        } else if kind.is_dir()
            && (below().any(|path| !on_host(path).exists()) || entry.path().read_dir()?.next().is_none())
        {
            argv.extend(["--dir".into(), inside.clone().into()]);
            underlay(root, &inside, mounts, argv)?;
        } else {
            argv.extend(["--ro-bind".into(), entry.path().into(), inside.into()]);
        }
    }
    Ok(())
}
