//! What a host offers, from what it was told and what it finds, and how it holds tasks to their limits.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use apollo_resource_monitor::{detect_capacity, detect_gpus, make_gpu_files};
use apollo_shared::model::named::{GPUS, Named, NamedResource, Units};
use apollo_shared::model::resources::Resources;
use rustix::process::{Resource, getrlimit};

use crate::daemon::Options;
use crate::runner::reaper::{self, cgroup};

const MOST_PROCESSES: u32 = 4_096;

#[derive(Clone)]
pub enum Gpus {
    Count(u32),
    Ids(NamedResource),
}

pub(crate) struct Equipment {
    pub capacity: Resources,
    /// The part of the capacity that was detected, and not given by a flag.
    pub detected: Resources,
    pub stocks: Vec<NamedResource>,
    /// The cgroup under which tasks run, or why there is none.
    pub cgroup: Result<PathBuf, String>,
    pub no_images: Option<String>,
    pub most_processes: u32,
    /// How many tasks can run at once within the limits on open files and on processes.
    pub most_tasks: u32,
}

impl Equipment {
    pub fn find(options: &Options) -> Result<Self> {
        let found = detect_capacity().context("cannot tell this host's CPUs and memory")?;
        let mut stocks = [vec![gpus(options.gpus.as_ref())?], options.resources.clone()].concat();
        ensure!(stocks.len() <= Named::KINDS, "a host has at most {} named resources", Named::KINDS - 1);
        for (position, stock) in stocks.iter().enumerate() {
            let is_new = stocks[..position].iter().all(|other| other.name != stock.name);
            ensure!(is_new, "--resource has `{}` twice", stock.name);
        }
        let capacity = Resources {
            cpus: options.cpus.unwrap_or(found.cpus),
            mem: options.mem.unwrap_or(found.mem),
            named: Named::of(stocks.iter().map(|stock| stock.amount)),
        };
        if capacity.named == Named::NONE {
            stocks.clear();
        }
        let declared = Resources::new(
            options.cpus.map(|_| found.cpus).unwrap_or_default(),
            options.mem.map(|_| found.mem).unwrap_or_default(),
        );
        // A private daemon lives in the cgroup of whatever command started it.
        let cgroup = match options.private_for {
            Some(_) => Err("it is a private daemon".into()),
            None => {
                cgroup::claim().inspect_err(|reason| tracing::info!("tasks are watched, and get no cgroups: {reason}"))
            }
        };
        // All of a user's processes count against one limit, so one task must not come near it.
        let limits = [getrlimit(Resource::Nproc).current, cgroup.as_deref().ok().and_then(cgroup::most_processes)];
        let quarter = limits.into_iter().flatten().min().and_then(|most| u32::try_from(most / 4).ok());
        let most_processes = options.most_processes.unwrap_or(quarter.unwrap_or(u32::MAX).clamp(64, MOST_PROCESSES));
        let by_files = getrlimit(Resource::Nofile).maximum.and_then(|most| reaper::most_tasks(most).try_into().ok());
        let most_tasks = by_files.into_iter().chain(quarter).min().unwrap_or(u32::MAX).max(1);
        Ok(Self {
            capacity,
            detected: found - declared,
            stocks,
            cgroup,
            no_images: crate::runner::software::why_no_images(),
            most_processes,
            most_tasks,
        })
    }
}

fn gpus(declared: Option<&Gpus>) -> Result<NamedResource> {
    let visible = std::env::var_os("CUDA_VISIBLE_DEVICES");
    if visible.is_none() && declared.is_none() {
        make_gpu_files();
    }
    let found = detect_gpus().map_err(|reason| anyhow!(reason))?;
    let Some(visible) = visible else {
        return Ok(match declared {
            None => found,
            Some(Gpus::Count(count)) => NamedResource::of_ids(GPUS, (0..*count).map(|id| id.to_string()).collect()),
            Some(Gpus::Ids(stock)) => stock.clone(),
        });
    };
    let stock = match declared {
        None => Some(found),
        Some(&Gpus::Count(count)) => (Units::whole(count) <= found.amount)
            .then(|| NamedResource::of_ids(GPUS, found.ids[..count as usize].into())),
        Some(Gpus::Ids(stock)) => stock.ids.iter().all(|id| found.ids.contains(id)).then(|| stock.clone()),
    };
    stock.with_context(|| format!("--gpus asks for a GPU that is not in CUDA_VISIBLE_DEVICES={}", visible.display()))
}
