//! The same tasks in two forms: a job file for Apollo, and a plain list for its peers.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Serialize;

pub const TRUE: &str = "/bin/true";

#[derive(Clone, Serialize)]
pub struct PlainTask {
    pub argv: Vec<String>,
    pub cpus: u32,
    /// Positions of earlier tasks.
    pub after: Vec<usize>,
}

pub struct Workload {
    /// Holds `job.toml`, `tasks.json` and any inputs. Tasks of the peers run here.
    pub dir: PathBuf,
    pub tasks: Vec<PlainTask>,
}

impl Workload {
    pub fn write(dir: &Path, job_file: &str, tasks: Vec<PlainTask>) -> Result<Self> {
        fs::create_dir_all(dir)?;
        fs::write(dir.join("job.toml"), job_file)?;
        fs::write(dir.join("tasks.json"), serde_json::to_vec(&tasks)?)?;
        Ok(Self { dir: dir.into(), tasks })
    }

    /// Independent tasks that do nothing.
    pub fn array(dir: &Path, count: usize) -> Result<Self> {
        let job = format!("axes.i.range = '1-{count}'\n[step.nothing]\neach = ['i']\nrun = ['{TRUE}']\n");
        Self::write(dir, &job, vec![nothing(None); count])
    }

    /// Tasks that do nothing, each after the last.
    pub fn chain(dir: &Path, count: usize) -> Result<Self> {
        let mut job = format!("[defaults]\nrun = ['{TRUE}']\n[step.s0]\n");
        for link in 1..count {
            write!(job, "[step.s{link}]\nafter = ['s{}']\n", link - 1)?;
        }
        Self::write(dir, &job, (0..count).map(|link| nothing(link.checked_sub(1))).collect())
    }
}

fn nothing(after: Option<usize>) -> PlainTask {
    PlainTask { argv: vec![TRUE.into()], cpus: 1, after: after.into_iter().collect() }
}
