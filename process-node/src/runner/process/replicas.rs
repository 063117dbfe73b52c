//! What a host does for a service's replica beyond running it: it gives it a port, and probes whether it is ready.

use std::collections::{HashMap, VecDeque};
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use apollo_shared::model::ids::{AttemptId, JobKey, TaskId};
use apollo_shared::model::named::NamedResource;
use apollo_shared::model::program::{Program, Run};
use apollo_shared::model::resources::Bytes;
use apollo_shared::model::sharing::Class;
use apollo_shared::stored::record::Ending;
use apollo_shared::stored::spec::Probe;
use apollo_shared::transport::random_u64;
use apollo_shared::wire::client::streams::LogStream;
use apollo_shared::wire::peer::message::{Dispatch, Probed, Variable, Work};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::ProcessRunner;
use crate::runner::reaper::protocol::{Launch, Order};
use crate::runner::reaper::{log_path, older};
use crate::runner::{Finished, RunMode};

/// Below those that the kernel hands out by itself.
const PORTS: Range<u16> = 20_000..30_000;
const FIRST_GAP: Duration = Duration::from_millis(20);
const USUAL_GAP: Duration = Duration::from_secs(1);
const PROBE_TIME: Duration = Duration::from_secs(5);
/// A replica that has been ready is so until this many probes in a row have failed.
const FAILURES: u32 = 3;
/// As many as a replica's record lists.
const LOGS_KEPT: usize = 20;
const SILENTLY: [&str; 4] = ["/bin/sh", "-c", r#"exec "$@" >/dev/null 2>&1"#, "sh"];

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Prober {
    port: u16,
    probe: Probe,
    /// How a script is run. `None` until the attempt has been prepared.
    launch: Option<Launch>,
}

pub(super) struct Replica {
    pub prober: Prober,
    /// `None` until the node has been told.
    pub is_ready: Option<bool>,
    pub is_adopted: bool,
}

/// The attempts of each replica that have had logs here, oldest first.
pub(super) type PastAttempts = Mutex<HashMap<(JobKey, TaskId), VecDeque<AttemptId>>>;

/// A port that nothing on the machine listens on: the `preferred` one if possible.
pub(super) fn free_port(ip: IpAddr, preferred: Option<u16>, is_given: impl Fn(u16) -> bool) -> u16 {
    let any = if ip.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() };
    let is_free = |&port: &u16| !is_given(port) && TcpListener::bind((any, port)).is_ok();
    let mut rng = fastrand::Rng::with_seed(random_u64().unwrap_or_default());
    preferred.into_iter().chain((0..1_000).map(|_| rng.u16(PORTS))).find(is_free).unwrap_or(PORTS.start)
}

impl Prober {
    /// As [`Work::replica`] has it.
    pub fn order(&self) -> Box<(Probe, Option<u16>)> {
        Box::new((self.probe.clone(), Some(self.port)))
    }
}

impl ProcessRunner {
    /// Gives the dispatch with the variables of a replica. One that starts again keeps its port if that is free.
    pub(super) fn open_replica(&self, dispatch: Arc<Dispatch>) -> Arc<Dispatch> {
        let Some((probe, last)) = dispatch.work.replica.as_deref().cloned() else { return dispatch };
        let (ip, mut active) = (self.host.address.ip(), self.active.lock());
        let is_given =
            |port| active.values().filter_map(|other| other.replica.as_ref()).any(|it| it.prober.port == port);
        let port = free_port(ip, last, is_given);
        let replica = Replica { prober: Prober { port, probe, launch: None }, is_ready: None, is_adopted: false };
        active.entry(dispatch.attempt).and_modify(|active| active.replica = Some(Box::new(replica)));
        drop(active);
        self.drop_old_logs(&dispatch);
        let mut work = dispatch.work.clone();
        let own = [("PORT", port.to_string()), ("APOLLO_IP", ip.to_string())];
        work.variables.extend(own.map(|(name, value)| (name.into(), Variable::One(value))));
        Arc::new(Dispatch { work, ..*dispatch })
    }

    /// Otherwise a replica that keeps ending would fill the disk.
    fn drop_old_logs(&self, dispatch: &Dispatch) {
        let mut all = self.past_attempts.lock();
        let past = all.entry((dispatch.work.key, dispatch.task)).or_default();
        past.push_back(dispatch.attempt);
        let Some(oldest) = (past.len() > LOGS_KEPT).then(|| past.pop_front()).flatten() else { return };
        let logs = [LogStream::Stdout, LogStream::Stderr].map(|stream| log_path(&self.logs, oldest, stream));
        for path in logs.into_iter().flat_map(|log| [older(&log), log]) {
            let size = path.metadata().and_then(|meta| fs::remove_file(&path).map(|()| Bytes(meta.len())));
            self.logged.lock().entry(oldest.job).and_modify(|logged| *logged = *logged - size.unwrap_or_default());
        }
    }

    /// Writes the script that probes a replica, if it has one.
    pub(super) fn prepare_probe(
        &self,
        dispatch: &Dispatch,
        granted: &[NamedResource],
        dir: &Path,
        finished: &mut Finished,
    ) -> Result<(), Ending> {
        let Some((Probe::Script(script), _)) = dispatch.work.replica.as_deref() else { return Ok(()) };
        let program = Arc::new(Program { run: Run::Script(script.clone()), ..Program::clone(&dispatch.work.program) });
        let work = Work { program, has_checkpoint: false, is_exclusive: false, replica: None, ..dispatch.work.clone() };
        let stem = self.stem(dispatch.attempt).with_extension("probe.stem");
        let mut launch = self.write_command(&Dispatch { work, ..*dispatch }, granted, (dir, &stem), finished)?;
        launch.argv.splice(..0, SILENTLY.map(Into::into));
        (launch.timeout, launch.mem_limit) = (Some(PROBE_TIME.into()), None);
        self.with_replica(dispatch.attempt, |replica| replica.prober.launch = Some(launch));
        Ok(())
    }

    pub(super) fn with_replica<T>(&self, attempt: AttemptId, change: impl FnOnce(&mut Replica) -> T) -> Option<T> {
        self.active.lock().get_mut(&attempt)?.replica.as_deref_mut().map(change)
    }

    /// How many of the replicas on this host are ready, and how many are not.
    pub fn replicas(&self) -> [usize; 2] {
        let active = self.active.lock();
        let states = || active.values().filter_map(|active| Some(active.replica.as_ref()?.is_ready == Some(true)));
        [true, false].map(|wanted| states().filter(|&is_ready| is_ready == wanted).count())
    }

    /// Probes a replica until there is news of it. `None` once it has ended.
    pub async fn next_probed(&self, attempt: AttemptId) -> Option<Probed> {
        let (mut gap, mut failures) = (FIRST_GAP, 0);
        loop {
            let (prober, told, is_adopted) =
                self.with_replica(attempt, |it| (it.prober.clone(), it.is_ready, it.is_adopted))?;
            sleep(if told == Some(true) { USUAL_GAP } else { gap }).await;
            gap = (gap * 5 / 4).min(USUAL_GAP);
            if !self.active.lock().get(&attempt)?.is_launched {
                continue;
            }
            let address = SocketAddr::new(self.host.address.ip(), prober.port);
            let is_ready = match (prober.probe, prober.launch) {
                (Probe::Script(_), None) => continue,
                (Probe::Script(_), Some(launch)) => self.succeeds(attempt, launch).await,
                (Probe::Tcp, _) => matches!(timeout(PROBE_TIME, TcpStream::connect(address)).await, Ok(Ok(_))),
                (Probe::Http(path), _) => timeout(PROBE_TIME, answers(address, &path)).await == Ok(Some(true)),
            };
            failures = if is_ready { 0 } else { failures + 1 };
            let is_sure = is_ready || failures >= FAILURES || (told.is_none() && !is_adopted);
            if is_sure && told != Some(is_ready) {
                self.with_replica(attempt, |replica| replica.is_ready = Some(is_ready))?;
                return Some(Probed { address, is_ready });
            }
        }
    }

    /// Runs a probe's script under the reaper, so that nothing is left of it.
    async fn succeeds(&self, replica: AttemptId, launch: Launch) -> bool {
        let attempt = AttemptId::worker(replica.job, random_u64().unwrap_or(replica.serial));
        let mode = RunMode { class: Class::Regular, is_frozen: false };
        let watched = self.watch_over(&Dispatch { attempt, ..Dispatch::default() }, mode, false);
        self.order(Order::Launch(attempt, launch, Default::default())).await;
        let end = watched.end.await;
        self.active.lock().remove(&attempt);
        self.order_soon(Order::Forget(vec![attempt]));
        end.is_ok_and(|end| end.ending.is_success())
    }
}

/// Whether a GET has a status from 200 to 399.
async fn answers(address: SocketAddr, path: &str) -> Option<bool> {
    let (mut stream, mut start) = (TcpStream::connect(address).await.ok()?, [0; "HTTP/1.1 2".len()]);
    let request = format!("GET {path} HTTP/1.1\r\nHost: {address}\r\nUser-Agent: apollo\r\nConnection: close\r\n\r\n");
    stream.write_all(request.as_bytes()).await.ok()?;
    stream.read_exact(&mut start).await.ok()?;
    // A server would log an error for an answer that nobody reads.
    let _ = timeout(USUAL_GAP / 10, tokio::io::copy(&mut stream.take(1 << 20), &mut tokio::io::sink())).await;
    Some(start.starts_with(b"HTTP/1.") && matches!(start.last(), Some(b'2' | b'3')))
}
