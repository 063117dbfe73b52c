//! What a member of a gang is told: its variables, the files by which MPI finds the hosts, and a [`Description`] for
//! Apollo's own launchers and agent.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, Metadata};
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use apollo_shared::codec::WIRE;
use apollo_shared::stored::launch::{ranks_per_host, slurm_names};
use apollo_shared::transport::Token;
use apollo_shared::wire::peer::message::{Dispatch, GangPlace};
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use super::environment::GANG;
pub use super::mpi::MPICH_HOSTS;
use super::mpi::{GLOO_INTERFACE, MPI_LAUNCHERS, OWN_INTERFACE, function_variable, mpi_variables};
use super::reaper::protocol::Launch;
use super::tools::{self, Tools};
use crate::store::stamp;

#[derive(Serialize, Deserialize)]
pub struct Description {
    pub rank: u32,
    /// Only this attempt's processes have it.
    pub secret: Token,
    /// The name of each host and its agent's address, the leader's first. A follower has only its own.
    pub hosts: Vec<(String, SocketAddr)>,
    /// Paths that are others on each host: the start of those of the attempt's own files, and that of its software.
    pub places: Vec<OsString>,
    pub sandbox: Option<SandboxStart>,
    /// The [`fingerprint`] of each variable that the task started with, and that each host has a value of its own for.
    pub given: BTreeMap<OsString, u64>,
}

/// A sandbox as it was when its task started. Its root is the first of [`Description::places`].
#[derive(Serialize, Deserialize)]
pub struct SandboxStart {
    /// The paths below the root that are kept when the task ends.
    pub outputs: Vec<PathBuf>,
    pub files: Listing,
}

/// The files below a sandbox's root.
pub type Listing = BTreeMap<OsString, Version>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Version {
    /// Its owner's permissions are always all, so that files can be copied into it.
    Directory {
        mode: u32,
    },
    /// With a `place`, the target lies below that one of [`Description::places`].
    Link {
        place: Option<usize>,
        target: OsString,
    },
    File {
        length: u64,
        modified: i64,
        mode: u32,
    },
}

impl Version {
    /// `None` for what is not there or cannot be copied, such as a socket.
    pub fn at(path: &Path, places: &[OsString]) -> Option<Self> {
        let meta = path.symlink_metadata().ok()?;
        if meta.is_symlink() {
            let target = fs::read_link(path).ok()?;
            let below = places.iter().enumerate().find_map(|(at, place)| Some((at, target.strip_prefix(place).ok()?)));
            return Some(Self::Link { place: below.map(|it| it.0), target: below.map_or(&*target, |it| it.1).into() });
        }
        Self::of_file(&meta).or(meta.is_dir().then(|| Self::Directory { mode: meta.mode() & 0o777 | 0o700 }))
    }

    pub fn of_file(meta: &Metadata) -> Option<Self> {
        let (length, modified, mode) = (meta.len(), stamp::modified(meta).0, meta.mode() & 0o777);
        meta.is_file().then_some(Self::File { length, modified, mode })
    }
}

/// The files below the first of `places`. Those that vanish meanwhile are left out.
pub fn list(places: &[OsString]) -> Listing {
    let Some(root) = places.first() else { return Listing::new() };
    let found =
        WalkDir::new(root).min_depth(1).into_iter().flatten().filter_map(|entry| {
            Some((entry.path().strip_prefix(root).ok()?.into(), Version::at(entry.path(), places)?))
        });
    found.collect()
}

pub fn fingerprint(value: &OsStr) -> u64 {
    blake3::hash(value.as_encoded_bytes()).as_bytes().first_chunk().map_or(0, |&bytes| u64::from_le_bytes(bytes))
}

/// An attempt of a gang on this host.
pub(super) struct Member<'a> {
    pub dispatch: &'a Dispatch,
    pub place: &'a GangPlace,
    pub tools: &'a Tools,
    pub stem: &'a Path,
}

impl Member<'_> {
    fn has_other_sandboxes(&self) -> bool {
        self.dispatch.work.in_place.is_none() && self.place.size > 1
    }

    /// Gives a follower its agent for a command, and has a leader gather the others' files when its own has ended.
    pub fn set_command(&self, launch: &mut Launch) {
        if self.place.rank > 0 {
            (launch.argv, launch.timeout, launch.warning) = Default::default();
            self.tools.wrap(launch, tools::AGENT);
            return;
        }
        if self.place.size > 1 && launch.argv.first().is_some_and(|it| MPI_LAUNCHERS.iter().any(|name| it == name)) {
            self.tools.wrap(launch, tools::MPIRUN);
        }
        if self.has_other_sandboxes() {
            self.tools.wrap(launch, tools::GATHER);
        }
    }

    /// `own` is this host's name, with a free port. `software` is where the task's is installed.
    pub fn describe(
        &self,
        launch: &mut Launch,
        own: (String, SocketAddr),
        secret: Token,
        software: Option<&Path>,
    ) -> io::Result<()> {
        let (Self { tools, place, stem, .. }, work) = (self, &self.dispatch.work);
        [("spread", "spread"), ("srun", tools::SRUN), ("apollo-rsh", tools::RSH)]
            .iter()
            .try_for_each(|it| tools.add(it.0, &[it.1]))?;
        for name in MPI_LAUNCHERS.into_iter().filter(|_| place.size > 1) {
            // A function is found first even after a script has put its MPI at the head of the `PATH`.
            let body = format!("() {{ \"${{{GANG}%/*}}/apollo\" {} {name} \"$@\"\n}}", tools::MPIRUN);
            launch.env.push((function_variable(name), body.into()));
            // This hides the real one from `which`, so it is only for where the task cannot do without.
            if self.has_other_sandboxes() {
                tools.add(name, &[tools::MPIRUN, name])?;
            }
        }
        // PyTorch would offer its peers the address of this machine's name, which is often a loopback address.
        let is_given = std::env::var_os(GLOO_INTERFACE).is_some() || launch.env.iter().any(|it| it.0 == GLOO_INTERFACE);
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
        let interface = interfaces.into_iter().find(|interface| interface.ip() == own.1.ip() && !is_given);
        if let Some(interface) = interface {
            launch.env.extend([GLOO_INTERFACE, OWN_INTERFACE].map(|name| (name.into(), (&interface.name).into())));
        }
        tools.put_on_path(launch);
        launch.env.push((GANG.into(), tools.dir.join("gang").into()));
        let mut given = BTreeMap::from_iter(std::env::vars_os().filter(|(name, _)| !launch.unset.contains(name)));
        given.extend(launch.env.iter().map(|(name, value)| (name.into(), value.clone())));
        slurm_names::HOSTS.iter().for_each(|name| _ = given.remove(OsStr::new(name)));
        let hosts = [std::slice::from_ref(&own), &place.agents].concat();
        if place.rank == 0 {
            self.list_hosts(&hosts, launch)?;
        }
        let inside = Path::new(&launch.dir).strip_prefix(stem).unwrap_or(Path::new(""));
        let kept =
            |path: &str| if work.keeps_undeclared { PathBuf::new() } else { inside.join(path).components().collect() };
        let places = Vec::from_iter([Some(*stem), software].into_iter().flatten().map(OsString::from));
        let start =
            || SandboxStart { outputs: work.outputs.iter().map(|it| kept(&it.path)).collect(), files: list(&places) };
        let description = Description {
            rank: place.rank,
            secret,
            hosts,
            sandbox: self.has_other_sandboxes().then(start),
            places,
            given: given.into_iter().map(|(name, value)| (name, fingerprint(&value))).collect(),
        };
        fs::write(tools.dir.join("gang"), WIRE.encode(&description))
    }

    fn list_hosts(&self, hosts: &[(String, SocketAddr)], launch: &mut Launch) -> io::Result<()> {
        let (work, size, dir) = (&self.dispatch.work, hosts.len() as u32, &self.tools.dir);
        let ranks = work.launch.as_ref().map(|options| options.ranks).filter(|&ranks| ranks > 0);
        let slots = ranks_per_host(ranks.unwrap_or(self.dispatch.need.cpus.0.div_ceil(1_000) * size), size);
        // A name need not resolve. But an address will not do for two daemons on one machine, nor one with colons.
        let addresses = BTreeSet::from_iter(hosts.iter().map(|host| host.1.ip()).filter(|ip| ip.is_ipv4()));
        let word = |(name, at): &(String, SocketAddr)| {
            if addresses.len() == hosts.len() { at.ip().to_string() } else { name.clone() }
        };
        for (file, between) in [(MPICH_HOSTS, ":"), ("hosts.openmpi", " slots=")] {
            let lines =
                hosts.iter().zip(slots.clone()).map(|(host, slots)| format!("{}{between}{slots}\n", word(host)));
            fs::write(dir.join(file), String::from_iter(lines))?;
        }
        let own = [
            ("APOLLO_HOSTS", Vec::from_iter(hosts.iter().map(|host| host.0.as_str())).join(",")),
            ("APOLLO_LEADER", hosts[0].1.ip().to_string()),
            ("APOLLO_PORT", hosts[0].1.port().to_string()),
        ];
        launch.env.extend(own.map(|(name, value)| (name.into(), value.into())));
        let is_users = |name: &str| work.program.env.iter().any(|(other, _)| other == name);
        launch.env.extend(mpi_variables(dir).into_iter().filter(|(name, _)| !is_users(name)));
        Ok(())
    }
}
