//! The environment that each job's tasks start from.

use std::collections::{HashMap, VecDeque};
use std::ffi::OsString;
use std::path::PathBuf;

use apollo_shared::model::ids::JobKey;
use apollo_shared::model::program::Variables;
use parking_lot::Mutex;

use crate::runner::environment::Environment;

const MOST_RETRIABLE: usize = 256;

pub(crate) struct Environments {
    home: PathBuf,
    /// A private daemon gives tasks their submitter's environment. It may hold secrets, so it is never stored.
    of_submitters: Mutex<HashMap<JobKey, Environment>>,
    /// The ended jobs whose environments are kept for a retry, oldest first.
    retriable: Mutex<VecDeque<JobKey>>,
}

impl Environments {
    pub(super) fn new(home: PathBuf) -> Self {
        Self { home, of_submitters: Mutex::default(), retriable: Mutex::default() }
    }

    pub fn set(&self, job: JobKey, variables: Vec<(String, OsString)>) {
        self.retriable.lock().retain(|&other| other != job);
        self.of_submitters.lock().insert(job, Environment::of(variables));
    }

    /// The environment of a job's tasks, without the variables that describe each task.
    pub fn get(&self, job: JobKey, exported: Option<&Variables>) -> Environment {
        let Some(exported) = exported else { return self.of_submitters.lock().get(&job).cloned().unwrap_or_default() };
        // This host's home is added, so that the task can submit jobs of its own.
        Environment::of(exported.iter().cloned().chain([("APOLLO_HOME".into(), self.home.clone().into())]))
    }

    pub(super) fn close_job(&self, job: JobKey, may_be_retried: bool) {
        let (mut environments, mut retriable) = (self.of_submitters.lock(), self.retriable.lock());
        retriable.retain(|&other| other != job);
        if !may_be_retried {
            environments.remove(&job);
        } else if environments.contains_key(&job) {
            retriable.push_back(job);
        }
        if retriable.len() > MOST_RETRIABLE {
            retriable.pop_front().map(|oldest| environments.remove(&oldest));
        }
    }
}
