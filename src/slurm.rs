//! Slurm's commands, as other names of this binary. [`real`] is the other way round: Apollo inside a real Slurm.

mod columns;
mod compile;
mod format;
mod interactive;
mod queue;
pub mod real;
mod rows;
mod sacct;
mod sbatch;
mod scancel;
mod scontrol;
mod sinfo;
mod squeue;
mod srun;
mod times;

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use apollo_process_node::daemon::Home;
use apollo_process_node::runner::environment::own_environment;
use apollo_shared::model::program::{Variables, is_exportable};
use apollo_shared::wire::client::rpc::Refusal;

use crate::client::{Client, Site, local};
use crate::launch::complain;
use crate::output::{self, status, usage};

const CLUSTER: &str = "apollo";
const SHIMS: [&str; 10] = [
    "sbatch",
    "squeue",
    "scancel",
    "srun",
    "salloc",
    "sacct",
    "sacctmgr",
    "scontrol",
    "sinfo",
    "apollo-snakemake-status",
];

/// The shim that this process is, going by the name under which it was started.
pub fn invoked() -> Option<&'static str> {
    let program = PathBuf::from(std::env::args_os().next()?);
    SHIMS.into_iter().find(|name| program.file_name().is_some_and(|own| own == *name))
}

/// Runs one of the [`SHIMS`], and returns its exit status. As in Slurm, every error of the shim's own is status 1.
/// Its arguments follow the first `skipped` words of the command line.
pub async fn run(shim: &str, skipped: usize) -> u8 {
    // Workflow engines parse stderr as well as stdout, so news of waits is left out.
    output::hush();
    let words: Vec<OsString> = std::env::args_os().skip(skipped).collect();
    let outcome = match shim {
        "sbatch" => sbatch::sbatch(words).await,
        "srun" if srun::is_in_job() => srun::srun(words),
        "srun" => interactive::srun(words).await,
        "salloc" => interactive::salloc(words).await,
        "squeue" => squeue::squeue().await.map(|()| status::DONE),
        "scancel" => scancel::scancel().await.map(|()| status::DONE),
        "sacct" => sacct::sacct().await.map(|()| status::DONE),
        "sacctmgr" => sacct::sacctmgr().await.map(|()| status::DONE),
        "scontrol" => scontrol::scontrol().await.map(|()| status::DONE),
        "sinfo" => sinfo::sinfo().await.map(|()| status::DONE),
        _ => squeue::snakemake_status(&words).await.map(|()| status::DONE),
    };
    outcome.unwrap_or_else(|error| {
        if output::is_closed_pipe(&error) {
            return status::CLOSED_PIPE;
        }
        complain(shim, &error);
        status::FAILED
    })
}

/// Parses the flags of a command that clap reads. It ends the process after printing help, or at a mistake.
fn flags<T: clap::Parser>() -> T {
    T::try_parse().unwrap_or_else(|error| {
        let _ = error.print();
        std::process::exit(error.use_stderr().into())
    })
}

// This is no doc comment, since clap would show that as the command's help.
#[derive(clap::Args)]
struct Clusters {
    /// Only `apollo` and `all`; APOLLO_CLUSTER chooses another cluster
    #[arg(short = 'M', long, alias = "cluster", env = "SLURM_CLUSTERS", value_delimiter = ',')]
    clusters: Vec<String>,
}

impl Clusters {
    fn check(&self) -> Result<()> {
        let other = self.clusters.iter().find(|name| !["", "all", CLUSTER].contains(&name.as_str()));
        other.map_or(Ok(()), |name| {
            bail!("--clusters or SLURM_CLUSTERS: `{name}` cannot be honoured; set APOLLO_CLUSTER")
        })
    }
}

/// The items, with commas between them, in an environment variable.
fn list_in(variable: &str) -> Vec<String> {
    std::env::var(variable).unwrap_or_default().split(',').filter(|item| !item.is_empty()).map(String::from).collect()
}

/// Fails if any of these variables is set. Each would make Slurm's command choose other jobs, or do something else to them.
fn refuse_variables(variables: &[&str]) -> Result<()> {
    let is_set = |name: &&&str| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    variables.iter().find(is_set).map_or(Ok(()), |name| bail!("{name} cannot be honoured; unset it"))
}

/// The environment that `--export-env` sends. Within a batch job it leaves out the `SLURM` variables, which would describe
/// that job and not the new one.
pub fn exported_environment() -> Variables {
    let is_batch_job = std::env::var_os("SLURM_CLUSTER_NAME").is_some_and(|cluster| cluster == CLUSTER);
    own_environment().filter(|(name, _)| is_exportable(name) && !(is_batch_job && name.starts_with("SLURM"))).collect()
}

/// `apollo shims DIR`. It replaces only links to some `apollo`, so that it cannot take the place of a real Slurm.
pub fn install(dir: &Path, json: bool) -> Result<()> {
    let binary = std::env::current_exe().context("cannot tell where this program is")?;
    fs::create_dir_all(dir).with_context(|| format!("cannot make {}", dir.display())).map_err(usage)?;
    let dir = dir.canonicalize()?;
    let links = SHIMS.map(|name| dir.join(name));
    let is_ours = |link: &PathBuf| {
        let is_apollo = |name: &std::ffi::OsStr| name.as_encoded_bytes().starts_with(b"apollo");
        fs::read_link(link).is_ok_and(|target| target == binary || target.file_name().is_some_and(is_apollo))
    };
    if let Some(taken) = links.iter().find(|link| link.symlink_metadata().is_ok() && !is_ours(link)) {
        bail!(usage(format!("{} is there already, and is not Apollo's; choose another directory", taken.display())));
    }
    for link in &links {
        let mut beside = tempfile::Builder::new();
        let made = beside.prefix(".apollo-").make_in(&dir, |path| symlink(&binary, path));
        made.and_then(|made| Ok(made.persist(link)?)).with_context(|| format!("cannot write {}", link.display()))?;
    }
    let shown = output::safe(&dir.to_string_lossy());
    output::note(format_args!("Linked {} in {shown}.", SHIMS.join(", ")));
    let path = std::env::var_os("PATH").unwrap_or_default();
    let first = std::env::split_paths(&path).find(|folder| folder.join("sbatch").exists());
    if first.and_then(|folder| folder.canonicalize().ok()) != Some(dir) {
        let quoted = shown.replace('\'', r"'\''");
        output::note(format_args!("Put it first on your PATH:\n\n    export PATH='{quoted}':\"$PATH\"\n"));
    }
    if json { output::print_json(&links.map(|link| link.to_string_lossy().into_owned())) } else { Ok(()) }
}

/// Finds the cluster by APOLLO_HOME and APOLLO_CLUSTER, since a shim has none of Apollo's flags.
fn site() -> Result<Site> {
    let set = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    let home = Home::open(&set("APOLLO_HOME").map_or_else(local::default_home, |home| Ok(home.into()))?)?;
    Site::new(home, set("APOLLO_CLUSTER").map(|cluster| cluster.to_string_lossy().into_owned()).as_deref())
}

/// Connects to the home's daemon or else to any other host, since a workflow should outlast the daemon where it started.
async fn connect(site: &Site) -> Result<Client> {
    if site.has_connection() {
        return Client::another(site, Duration::ZERO).await;
    }
    match Client::connect(site).await {
        Err(error) if is_unreachable(&error) && !site.is_remote() => {
            Client::another(site, Duration::ZERO).await.map_err(|_| error)
        }
        client => client,
    }
}

fn is_unreachable(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Refusal::Unreachable(_)))
}
