//! The variables that a task starts from, and those that Apollo sets or withholds.

use std::collections::HashMap;
use std::ffi::OsString;

use apollo_shared::model::program::is_exportable;

/// Numerical libraries start a thread for each core of the machine unless one of these tells them otherwise.
pub const THREAD_COUNTS: [&str; 14] = [
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "JULIA_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "RCPP_PARALLEL_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "LOKY_MAX_CPU_COUNT",
    "PYTHON_CPU_COUNT",
    "GOMAXPROCS",
];
/// The thread count that a step launcher has put in [`THREAD_COUNTS`], where it differs from `APOLLO_CPUS`.
pub const STEP_THREADS: &str = "APOLLO_STEP_THREADS";
/// Lists, with commas, those of [`THREAD_COUNTS`] that the user has set.
pub(super) const USER_THREADS: &str = "APOLLO_USER_THREADS";
pub(super) const CHECKPOINT: &str = "APOLLO_CHECKPOINT";
/// The path of the task's description of its gang.
pub const GANG: &str = "APOLLO_GANG";
pub(super) const DEVICE_ORDER: &str = "CUDA_DEVICE_ORDER";

/// This process's variables. Inside a task, those that describe the task's own allocation are left out, since a job
/// that the task submits gets another allocation.
pub fn own_environment() -> impl Iterator<Item = (String, OsString)> {
    let threads = std::env::var_os(STEP_THREADS).or_else(|| std::env::var_os("APOLLO_CPUS"));
    let users = std::env::var(USER_THREADS).unwrap_or_default();
    let tools = std::env::var_os(GANG).and_then(|gang| Some(std::path::Path::new(&gang).parent()?.to_owned()));
    let is_given = move |name: &str, value: &OsString| match name {
        DEVICE_ORDER => threads.is_some(),
        _ if THREAD_COUNTS.contains(&name) => {
            threads.as_ref() == Some(value) && users.split(',').all(|own| own != name)
        }
        _ => false,
    };
    let all = std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
    all.filter(move |(name, value)| !is_given(name, value)).filter_map(move |(name, value)| match &tools {
        Some(tools) => super::mpi::outside_gang(tools, &name, value).map(|value| (name, value)),
        None => Some((name, value)),
    })
}

/// An environment, as its differences from the daemon's.
#[derive(Clone, Default)]
pub(crate) struct Environment {
    pub set: Vec<(String, OsString)>,
    pub unset: Vec<OsString>,
}

/// Secrets and settings of the daemon that tasks must not inherit.
pub(crate) const WITHHELD: [&str; 6] = ["APOLLO_TOKEN", "APOLLO_LOG", CHECKPOINT, GANG, STEP_THREADS, USER_THREADS];

impl Environment {
    /// The environment that has these variables, and of the daemon's own only those that are not exportable.
    pub fn of(variables: impl IntoIterator<Item = (String, OsString)>) -> Self {
        let mut set: HashMap<_, _> =
            variables.into_iter().filter(|(name, _)| !WITHHELD.contains(&name.as_str())).collect();
        let mut unset = Vec::new();
        for (name, value) in std::env::vars_os() {
            let text = name.to_string_lossy();
            match set.get(&*text) {
                Some(wanted) if *wanted == value => _ = set.remove(&*text),
                Some(_) => {}
                // The daemon's variables that are not exportable stay, such as its home, which a task needs to submit jobs.
                None if !is_exportable(&text) => {}
                None => unset.push(name),
            }
        }
        Self { set: set.into_iter().collect(), unset }
    }

    pub fn get(&self, name: &str) -> Option<OsString> {
        let inherited = || std::env::var_os(name).filter(|_| self.unset.iter().all(|unset| unset != name));
        self.set.iter().find(|(own, _)| own == name).map(|(_, value)| value.clone()).or_else(inherited)
    }
}
