//! The hosts of the task that this process is in.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, mpsc};

use anyhow::{Context, Result};
use apollo_process_node::runner::environment::{GANG, STEP_THREADS, THREAD_COUNTS};
use apollo_process_node::runner::gang::Description;
use apollo_shared::codec::WIRE;
use apollo_shared::transport::Tcp;
use futures_util::future::try_join_all;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::{Builder, Handle};

use super::protocol::{Reader, Request, Writer, halves};
use super::{Process, in_background, mirror};
use crate::client::local::{machine_name, own_umask};

/// The limits that go with a process to another host, since scripts set them for their programs.
pub(super) const LIMITS: [Resource; 4] = [Resource::Nofile, Resource::Stack, Resource::Core, Resource::Memlock];
/// Each stream of a process on another host may block a thread.
const MOST_THREADS: usize = 16_384;

/// The first is this process's own. In a task of one host it is the only one, and so it is on a gang's further hosts.
pub struct Hosts {
    pub(super) gang: Option<Arc<Description>>,
    pub names: Vec<String>,
    /// The variables that the task has on each further host that has been [prepared](Self::prepare).
    variables: BTreeMap<usize, Vec<(OsString, OsString)>>,
    pub(super) umask: u32,
    pub(super) limits: Vec<Option<u64>>,
    network: OnceLock<(Handle, Tcp)>,
}

pub(super) fn description() -> Result<Option<Description>> {
    let read = |path: OsString| anyhow::Ok(WIRE.decode(&std::fs::read(path)?)?);
    std::env::var_os(GANG).map(read).transpose().context("cannot read which hosts this task has; has it ended?")
}

/// Raises this process's limit on open files, of which it needs several for each process that it starts.
pub(super) fn allow_many_files() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// Gives this process the soft values of [`LIMITS`], as far as its hard ones allow. It is safe between `fork` and `exec`.
pub(super) fn set_limits(values: &[Option<u64>]) {
    for (resource, &wanted) in LIMITS.into_iter().zip(values) {
        let maximum = getrlimit(resource).maximum;
        let _ = setrlimit(resource, Rlimit { current: wanted.into_iter().chain(maximum).min(), maximum });
    }
}

/// A line to one host's agent.
pub(super) struct Line {
    tcp: Tcp,
    pub gang: Arc<Description>,
    pub host: usize,
}

impl Line {
    pub async fn ask(&self, request: &Request) -> Result<(Reader, Writer)> {
        let (name, address) = &self.gang.hosts[self.host];
        let dialled =
            self.tcp.dial(*address).await.with_context(|| format!("cannot reach host `{name}` at TCP port {address}"));
        let (reader, mut writer) = halves(dialled?);
        writer.send(request).await.map(|()| (reader, writer))
    }
}

impl Hosts {
    /// Call it before this process has threads.
    pub fn of_this_task() -> Result<Self> {
        let gang = description()?.map(Arc::new);
        let own = || vec![std::env::var("APOLLO_HOST").unwrap_or_else(|_| machine_name())];
        let names = gang.as_ref().map_or_else(own, |gang| gang.hosts.iter().map(|host| host.0.clone()).collect());
        let limits = LIMITS.map(|resource| getrlimit(resource).current).into();
        allow_many_files();
        Ok(Self { gang, names, variables: BTreeMap::new(), umask: own_umask(), limits, network: OnceLock::new() })
    }

    /// Whether this process is in a task that has `hosts`.
    pub fn are_known() -> bool {
        std::env::var_os(GANG).is_some()
    }

    pub(super) fn has_sandboxes(&self) -> bool {
        self.gang.as_ref().is_some_and(|gang| gang.sandbox.is_some())
    }

    /// The task's folder of Apollo's own commands.
    pub fn tools() -> Option<PathBuf> {
        Some(Path::new(&std::env::var_os(GANG)?).parent()?.into())
    }

    /// The position of the host that has this name or address.
    pub fn find(&self, word: &str) -> Option<usize> {
        let by_address = || {
            let ip = word.parse::<IpAddr>().ok()?;
            self.gang.as_ref()?.hosts.iter().position(|host| host.1.ip() == ip)
        };
        let is_this_machine = || word == machine_name() || machine_name().split('.').next() == Some(word);
        self.names.iter().position(|name| name == word).or_else(by_address).or_else(|| is_this_machine().then_some(0))
    }

    /// A variable as the task has it on a host.
    pub fn variable(&self, host: usize, name: &str) -> Option<String> {
        let Some(all) = self.variables.get(&host) else { return std::env::var(name).ok() };
        all.iter().find(|it| it.0 == OsStr::new(name)).map(|it| it.1.to_string_lossy().into_owned())
    }

    /// Lowers a process's thread counts to its `cpus`, or else to its share among so many on its host. Otherwise each would
    /// start as many threads as the task has CPUs there. A count that the user has chosen stays.
    pub fn share_threads(&self, process: &mut Process, cpus: Option<u32>, neighbours: u32) {
        let whole_on = |host| {
            [STEP_THREADS, "APOLLO_CPUS"].into_iter().find_map(|name| self.variable(host, name)?.parse::<u32>().ok())
        };
        let (Some(own), Some(whole)) = (whole_on(0), whole_on(process.host)) else { return };
        let lowered = THREAD_COUNTS.into_iter().filter(|name| self.variable(0, name) == Some(own.to_string()));
        lowered
            .chain([STEP_THREADS])
            .for_each(|name| process.set(name, cpus.unwrap_or(whole / neighbours).clamp(1, whole.max(1))));
    }

    /// The thread that talks to other hosts, with a line to one of them.
    pub(super) fn line(&self, host: usize) -> Result<(&Handle, Line)> {
        let gang = self.gang.clone().context("the task has no other hosts")?;
        let (runtime, tcp) = match self.network.get() {
            Some(network) => network,
            None => {
                let mut builder = Builder::new_current_thread();
                let runtime = builder.enable_all().max_blocking_threads(MOST_THREADS).build()?;
                let network = (runtime.handle().clone(), Tcp::new(&gang.secret)?);
                in_background(move || runtime.block_on(std::future::pending()))?;
                self.network.get_or_init(|| network)
            }
        };
        Ok((runtime, Line { tcp: tcp.clone(), gang, host }))
    }

    /// Does `work` on that thread, with lines to those of `hosts` that are not this one, and waits for it.
    fn over_lines<T, F>(&self, hosts: impl Iterator<Item = usize>, work: impl FnOnce(Vec<Line>) -> F) -> Result<T>
    where
        T: Default + Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let (runtimes, lines): (Vec<_>, _) =
            hosts.filter(|&host| host > 0).map(|host| self.line(host)).collect::<Result<_>>()?;
        let Some(runtime) = runtimes.first() else { return Ok(T::default()) };
        let ((done, outcome), work) = (mpsc::sync_channel(1), work(lines));
        runtime.spawn(async move { done.send(work.await).is_ok() });
        outcome.recv()?
    }

    /// Launchers may run at once. While one copies files into this sandbox, no other copies any in or out.
    fn turn(&self, lock: impl Fn(&File) -> std::io::Result<()>) -> Result<Option<File>> {
        let Some(path) = std::env::var_os(GANG).filter(|_| self.has_sandboxes()) else { return Ok(None) };
        // NFS locks only a file that is open for writing.
        let file = File::options().read(true).write(true).open(path)?;
        lock(&file).map(|()| Some(file)).context("cannot lock the task's list of hosts")
    }

    /// Brings these hosts' sandboxes up to date, and learns their variables.
    pub fn prepare(&mut self, hosts: impl Iterator<Item = usize>) -> Result<()> {
        let _turn = self.turn(File::lock_shared)?;
        let prepared: Vec<_> = self.over_lines(hosts, async |lines| {
            let prepare = async |line: &Line| {
                let (mut reader, mut writer) = line.ask(&Request::Prepare).await?;
                if line.gang.sandbox.is_some() {
                    mirror::lead(&line.gang, &mut reader, &mut writer).await?;
                }
                let variables: Result<Vec<_>, String> = reader.next().await?;
                anyhow::Ok((line.host, variables.map_err(anyhow::Error::msg)?))
            };
            try_join_all(Vec::from_iter(lines.iter().map(prepare))).await
        })?;
        self.variables.extend(prepared);
        Ok(())
    }

    /// Copies what has been written in these hosts' sandboxes into this one, after processes that have ended with `status`.
    /// Their failure counts before one of the copying.
    pub(super) fn gather_after(&self, status: u8, hosts: impl Iterator<Item = usize>) -> Result<u8> {
        match self.gather(hosts) {
            Err(error) if status == 0 => Err(error),
            _ => Ok(status),
        }
    }

    fn gather(&self, hosts: impl Iterator<Item = usize>) -> Result<()> {
        let _turn = self.turn(File::lock)?;
        self.over_lines(hosts.filter(|_| self.has_sandboxes()), async |lines| {
            for line in lines {
                let (mut reader, mut writer) = line.ask(&Request::Gather).await?;
                let gathered = mirror::gather(&line.gang, &mut reader, &mut writer).await;
                gathered.with_context(|| {
                    format!("cannot take over what host `{}` has written", line.gang.hosts[line.host].0)
                })?;
            }
            Ok(())
        })
    }
}
