//! `posix_spawn`, called directly. The standard library falls back to `fork` for what is needed here: a new session,
//! and a program looked up in the task's own `PATH`.

use std::ffi::{CStr, CString, OsStr, OsString};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use apollo_shared::record::Ending;
use rustc_hash::FxHashSet;
use rustix::fs::Access;
use rustix::process::Pid;

use super::Launch;

const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

pub(super) struct Spawner {
    /// Each name, and its `NAME=value`.
    inherited: Vec<(OsString, CString)>,
    path: OsString,
}

fn assignment(name: &OsStr, value: &OsStr) -> io::Result<CString> {
    Ok(CString::new([name.as_bytes(), b"=", value.as_bytes()].concat())?)
}

impl Spawner {
    pub fn new() -> Self {
        let inherited =
            std::env::vars_os().filter_map(|(name, value)| assignment(&name, &value).ok().map(|both| (name, both)));
        Self { inherited: inherited.collect(), path: std::env::var_os("PATH").unwrap_or(DEFAULT_PATH.into()) }
    }

    /// Starts the command in a session of its own, with `streams` as its stdin, stdout and stderr.
    pub fn spawn(&self, launch: &Launch, streams: [BorrowedFd; 3]) -> Result<Pid, Ending> {
        let name = launch.argv.first().map(OsString::as_os_str).unwrap_or_default();
        self.try_spawn(name, launch, streams).map_err(|error| {
            let name: String = name.to_string_lossy().chars().take(200).collect();
            let (code, reason) = match error.raw_os_error() {
                Some(libc::ENOENT) if !Path::new(&launch.dir).is_dir() => {
                    (126, format!("{} is gone", launch.dir.display()))
                }
                Some(libc::ENOENT) => (127, format!("`{name}`: command not found")),
                Some(libc::E2BIG) => {
                    (126, format!("`{name}`: too many arguments or too long a value; pass a list as {{NAME_list}}"))
                }
                Some(libc::EAGAIN | libc::ENOMEM) => {
                    return Ending::Broken(format!("the host cannot start a process: {error}"));
                }
                _ => (126, format!("`{name}`: {error}")),
            };
            Ending::Unstartable { code, reason }
        })
    }

    fn try_spawn(&self, name: &OsStr, launch: &Launch, streams: [BorrowedFd; 3]) -> io::Result<Pid> {
        let mut set = FxHashSet::default();
        let own = launch.env.iter().rev().filter(|(name, _)| set.insert(OsStr::new(name)));
        let own = own.map(|(name, value)| assignment(name.as_ref(), value)).collect::<io::Result<Vec<_>>>()?;
        set.extend(launch.unset.iter().map(OsString::as_os_str));
        let inherited = self.inherited.iter().filter(|(name, _)| !set.contains(name.as_os_str())).map(|(_, both)| both);
        let env = pointers(inherited.chain(&own));

        let path = launch.env.iter().rfind(|(name, _)| name == "PATH").map_or(&self.path, |(_, path)| path);
        let program = CString::new(find(name, path, launch.dir.as_ref())?.into_os_string().into_vec())?;
        let dir = CString::new(launch.dir.as_bytes())?;
        let mut argv =
            launch.argv.iter().map(|argument| CString::new(argument.as_bytes())).collect::<Result<Vec<_>, _>>()?;
        match posix_spawn(&program, &pointers(&argv), &env, &dir, streams) {
            // A shell would run an executable file that has no `#!` line as a script.
            Err(error) if error.raw_os_error() == Some(libc::ENOEXEC) => {
                argv.splice(..1, [c"sh".into(), program]);
                posix_spawn(c"/bin/sh", &pointers(&argv), &env, &dir, streams)
            }
            result => result,
        }
    }
}

fn find(name: &OsStr, path: &OsStr, dir: &Path) -> io::Result<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return Ok(name.into());
    }
    let mut places = std::env::split_paths(path).map(|folder| dir.join(folder).join(name));
    let found = places.find(|place| rustix::fs::access(place, Access::EXEC_OK).is_ok() && place.is_file());
    found.ok_or_else(|| io::Error::from_raw_os_error(libc::ENOENT))
}

fn pointers<'a>(strings: impl IntoIterator<Item = &'a CString>) -> Vec<*mut libc::c_char> {
    strings.into_iter().map(|string| string.as_ptr().cast_mut()).chain([std::ptr::null_mut()]).collect()
}

fn posix_spawn(
    program: &CStr,
    argv: &[*mut libc::c_char],
    env: &[*mut libc::c_char],
    dir: &CStr,
    streams: [BorrowedFd; 3],
) -> io::Result<Pid> {
    let check = |code: libc::c_int| if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code)) };
    let (mut actions, mut attributes, mut signals) =
        (MaybeUninit::zeroed(), MaybeUninit::zeroed(), MaybeUninit::zeroed());
    let (actions, attributes, signals) = (actions.as_mut_ptr(), attributes.as_mut_ptr(), signals.as_mut_ptr());
    let mut pid = 0;
    // SAFETY: each object is initialised before its use and destroyed after it, and stays where it is meanwhile.
    // `argv` and `env` come from `pointers`, so they end in null, and their strings outlive the call.
    unsafe {
        check(libc::posix_spawnattr_init(attributes))?;
        check(libc::posix_spawn_file_actions_init(actions))?;
        let spawned = (|| {
            libc::sigemptyset(signals);
            check(libc::posix_spawnattr_setsigmask(attributes, signals))?;
            libc::sigfillset(signals);
            check(libc::posix_spawnattr_setsigdefault(attributes, signals))?;
            let flags = libc::POSIX_SPAWN_SETSIGMASK | libc::POSIX_SPAWN_SETSIGDEF;
            check(libc::posix_spawnattr_setflags(attributes, flags as libc::c_short | libc::POSIX_SPAWN_SETSID))?;
            for (target, stream) in (0..).zip(streams) {
                check(libc::posix_spawn_file_actions_adddup2(actions, stream.as_raw_fd(), target))?;
            }
            check(libc::posix_spawn_file_actions_addchdir_np(actions, dir.as_ptr()))?;
            check(libc::posix_spawn(&mut pid, program.as_ptr(), actions, attributes, argv.as_ptr(), env.as_ptr()))
        })();
        libc::posix_spawn_file_actions_destroy(actions);
        libc::posix_spawnattr_destroy(attributes);
        spawned?;
    }
    Pid::from_raw(pid).ok_or_else(|| io::Error::other("posix_spawn gave no process id"))
}
