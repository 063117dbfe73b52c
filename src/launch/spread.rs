//! `spread`: a command on each of the task's hosts.

use std::ffi::OsString;
use std::fs::File;

use anyhow::{Result, bail};
use apollo_shared::stored::launch::ranks_per_host;

use super::{Hosts, Process, Step, run};
use crate::output::usage;

/// What makes `torchrun` one job on all hosts, where each would else run one of its own. It is for the process of this
/// rank among `size`, one on each host. A command line that asks for another number of hosts is left to itself.
pub fn torch_variables(process: &mut Process, rank: usize, size: usize) {
    let line = process.argv.join(" ".as_ref()).to_string_lossy().into_owned();
    let told =
        line.split_once("--nnodes").and_then(|(_, rest)| rest.get(1..)?.split(' ').next()?.parse::<usize>().ok());
    if let (Ok(leader), Ok(port)) = (std::env::var("APOLLO_LEADER"), std::env::var("APOLLO_PORT"))
        && !line.contains("--standalone")
        && told.is_none_or(|told| told == size)
    {
        let own = [
            ("NNODES", size.to_string()),
            ("NODE_RANK", rank.to_string()),
            ("MASTER_ADDR", leader),
            ("MASTER_PORT", port),
        ];
        own.into_iter().for_each(|(name, value)| set_unless_given(process, &format!("PET_{name}"), value));
    }
}

fn set_unless_given(process: &mut Process, name: &str, value: impl ToString) {
    if std::env::var_os(name).is_none() {
        process.set(name, value);
    }
}

/// Runs `count` copies, or one on each host, and gives the status of the first that fails.
pub fn spread(count: Option<u32>, argv: Vec<OsString>) -> Result<u8> {
    if std::env::var_os("APOLLO_TASK").is_none() {
        bail!(usage("`spread` works only inside a task, as in `apollo run --hosts 2 -- spread -- hostname`"));
    }
    let mut hosts = Hosts::of_this_task()?;
    if hosts.gang.as_ref().is_some_and(|gang| gang.rank > 0) {
        bail!(usage("`spread` works only on a task's first host, and this process has been spread already"));
    }
    let size = count.unwrap_or(hosts.names.len() as u32);
    let shares = Vec::from_iter(ranks_per_host(size, hosts.names.len() as u32).take_while(|&share| share > 0));
    hosts.prepare(0..shares.len())?;
    let mut processes = Vec::new();
    for (host, &share) in shares.iter().enumerate() {
        for local_rank in 0..share {
            let (rank, mut process) = (processes.len(), Process::new(host, argv.clone())?);
            if rank > 0 {
                process.streams[0] = File::open("/dev/null")?.into();
            }
            let numbers = [("RANK", rank as u32), ("SIZE", size), ("LOCAL_RANK", local_rank)];
            numbers.into_iter().for_each(|(name, number)| process.set(&format!("APOLLO_{name}"), number));
            // These are how `torch.distributed` finds its peers, if it is not started by `torchrun`.
            let numbers = [("RANK", rank as u32), ("WORLD_SIZE", size), ("LOCAL_RANK", local_rank)];
            numbers.into_iter().for_each(|(name, number)| set_unless_given(&mut process, name, number));
            for (name, own) in [("MASTER_ADDR", "APOLLO_LEADER"), ("MASTER_PORT", "APOLLO_PORT")] {
                std::env::var(own).into_iter().for_each(|value| set_unless_given(&mut process, name, value));
            }
            torch_variables(&mut process, rank, size as usize);
            hosts.share_threads(&mut process, None, share);
            processes.push(process);
        }
    }
    let step = Step { name: Some("spread"), time: None, kills_on_bad_exit: true, serves_pmi: size > 1, gathers: true };
    run(&step, &hosts, processes)
}
