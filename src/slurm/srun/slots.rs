//! How the steps of a job share out its hosts, CPUs and devices, with no process to ask.
//!
//! A step holds a slot by binding a socket to the slot's name in Linux's abstract namespace. Only one socket can have a name,
//! the kernel frees it however its process ends, and no file is left behind.

use std::io::{self, ErrorKind};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use anyhow::{Context, Result};
use apollo_process_node::runner::environment::GANG;
use apollo_shared::stored::launch::ALLOCATION;

const MOST_SEATS: usize = 1_024;
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// The job's CPUs, its GPUs, or its devices of one named resource.
pub(super) struct Pool {
    /// The environment variable in which the job finds these ids.
    pub variable: String,
    pub ids: Vec<String>,
    pub wanted: usize,
}

/// What a step has been given of one host. Other steps can have it once this is dropped.
pub(super) struct Slots {
    pub host: usize,
    pub tasks: u32,
    /// The pools, cut down to the ids that this step holds.
    pools: Vec<Pool>,
    locks: Vec<UnixDatagram>,
}

/// The variable that names the step which holds a pool's ids. A step that one of its tasks starts takes from those ids.
fn holder_variable(pool: &Pool) -> String {
    format!("APOLLO_HOLDER_OF_{}", pool.variable)
}

/// Takes the lock of this name. `None` if another step of this job holds it.
fn lock(name: &[&str]) -> io::Result<Option<UnixDatagram>> {
    let job =
        [ALLOCATION, GANG, "SLURM_JOB_ID"].into_iter().find_map(|name| std::env::var(name).ok()).unwrap_or_default();
    let name = format!("apollo/{}", blake3::hash(format!("{job} {name:?}").as_bytes()));
    match UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => Ok(None),
        bound => bound.map(Some),
    }
}

/// Chooses a host for each of `shares` of a step's tasks, and waits until all that those want is free at once. A step that
/// `overlaps` takes the first ids, whoever has them.
pub(super) fn wait_for(
    required: &[usize],
    allowed: &[usize],
    shares: &[u32],
    overlaps: bool,
    pools_on: impl Fn(usize, u32) -> Result<Vec<Pool>>,
) -> Result<Vec<Slots>> {
    let has_choice = allowed.len() > shares.len();
    let try_take = || -> Result<Option<Vec<Slots>>> {
        let needs_turn = has_choice || (!overlaps && !pools_on(allowed[0], shares[0])?.is_empty());
        // Steps take turns, or two could each get half of what they want, time after time.
        let turn = needs_turn.then(|| lock(&["turn"])).transpose()?;
        if matches!(turn, Some(None)) {
            return Ok(None);
        }
        let mut hosts = Vec::new();
        for &host in allowed {
            let (steps, seat) = if has_choice { take_seat(host)? } else { (0, None) };
            hosts.push((!required.contains(&host), steps, host, seat));
        }
        hosts.sort_unstable_by_key(|&(is_optional, steps, host, _)| (is_optional, steps, host));
        let mut chosen: Vec<Slots> = Vec::new();
        for (is_optional, _, host, seat) in hosts {
            let Some(&tasks) = shares.get(chosen.len()) else { break };
            match Slots::try_take(host, tasks, pools_on(host, tasks)?, overlaps)? {
                Some(slots) => chosen.push_mut(slots).locks.extend(seat),
                None if is_optional => {}
                None => return Ok(None),
            }
        }
        chosen.sort_unstable_by_key(|slots| slots.host);
        Ok(Some(chosen).filter(|chosen| chosen.len() == shares.len()))
    };
    let mut pause = FIRST_PAUSE;
    loop {
        if let Some(chosen) = try_take()? {
            return Ok(chosen);
        }
        std::thread::sleep(pause);
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

/// Takes the first free one of a host's numbered seats. That number is about how many other steps are there.
fn take_seat(host: usize) -> io::Result<(usize, Option<UnixDatagram>)> {
    for seat in 0..MOST_SEATS {
        if let Some(lock) = lock(&["seat", &host.to_string(), &seat.to_string()])? {
            return Ok((seat, Some(lock)));
        }
    }
    Ok((MOST_SEATS, None))
}

impl Slots {
    fn try_take(host: usize, tasks: u32, pools: Vec<Pool>, overlaps: bool) -> Result<Option<Self>> {
        let (mut slots, place) = (Self { host, tasks, pools: Vec::new(), locks: Vec::new() }, host.to_string());
        for pool in pools {
            let (holder, mut ids) = (std::env::var(holder_variable(&pool)).unwrap_or_default(), Vec::new());
            let mut candidates = pool.ids.iter().enumerate();
            while ids.len() < pool.wanted {
                let Some((position, id)) = candidates.next() else { return Ok(None) };
                // A script may list an id twice, to let two steps have it.
                let repeat = pool.ids[..position].iter().filter(|&other| other == id).count().to_string();
                let name = [&place, &pool.variable, &holder, id, &repeat].map(String::as_str);
                let lock =
                    if overlaps { None } else { lock(&name).context("cannot reserve the step's part of the job")? };
                ids.extend((overlaps || lock.is_some()).then(|| id.clone()));
                slots.locks.extend(lock);
            }
            slots.pools.push(Pool { ids, ..pool });
        }
        Ok(Some(slots))
    }

    /// The ids that the step holds of a pool. `None` if it has asked for none of that pool.
    pub fn ids(&self, variable: &str) -> Option<&[String]> {
        self.pools.iter().find(|pool| pool.variable == variable).map(|pool| &*pool.ids)
    }

    /// The variables that tell the step's tasks which step holds each pool.
    pub fn holders(&self) -> impl Iterator<Item = (String, String)> {
        self.pools.iter().map(|pool| (holder_variable(pool), std::process::id().to_string()))
    }
}
