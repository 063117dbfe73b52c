//! Applies a job's [`LaunchOptions`] to one attempt: expands the names of its output files, and sets the variables that only
//! its host knows.

use std::ffi::OsString;
use std::path::Path;

use apollo_shared::model::named::{GPUS, NamedResource};
use apollo_shared::model::resources::Bytes;
use apollo_shared::stored::launch::{ALLOCATION, GRACE_PERIOD, LaunchOptions, PARTITION, Streams, slurm_names};
use apollo_shared::stored::spec::Labels;
use apollo_shared::wire::peer::message::{Dispatch, Variable};

use super::reaper::protocol::Launch;

/// An attempt of a job that has launch options: the job itself, or one member of its array.
pub(super) struct Member<'a> {
    dispatch: &'a Dispatch,
    options: &'a LaunchOptions,
    job: String,
    index: Option<&'a str>,
    host: &'a str,
    restarts: u32,
}

impl<'a> Member<'a> {
    pub fn of(dispatch: &'a Dispatch, host: &'a str) -> Option<Self> {
        let index = dispatch.work.variables.iter().find_map(|variable| match variable {
            (name, Variable::One(index)) if name == slurm_names::INDEX => Some(index.as_str()),
            _ => None,
        });
        let (options, restarts) = (dispatch.work.launch.as_deref()?, dispatch.work.number.saturating_sub(1));
        Some(Self { dispatch, options, job: dispatch.attempt.job.to_string(), index, host, restarts })
    }

    /// Each member of an array has an id of its own, since scripts name their scratch files by it.
    fn id(&self) -> String {
        self.options.annotations.id_of(self.dispatch.attempt.job, self.dispatch.task, self.index)
    }

    pub fn variables(&self) -> Vec<(String, OsString)> {
        let others = self.dispatch.work.gang.iter().flat_map(|gang| &gang.agents).map(|(name, _)| name.as_str());
        let hosts = slurm_names::host_list([self.host].into_iter().chain(others));
        let named = [
            (slurm_names::HOSTS, Some(hosts)),
            (slurm_names::OWN_ID, Some(self.id())),
            (slurm_names::HOST, Some(self.host.into())),
            (slurm_names::ARRAY_ID, self.index.map(|_| self.job.clone())),
            (slurm_names::RESTARTS, (self.restarts > 0).then(|| self.restarts.to_string())),
        ];
        let present = named.into_iter().filter_map(|(names, value)| Some((names, OsString::from(value?))));
        present.flat_map(|(names, value)| names.iter().map(move |&name| (name.into(), value.clone()))).collect()
    }

    /// Passes on what the submitter's process had, and tells the script what this host has given it.
    pub fn adjust(&self, launch: &mut Launch, granted: &[NamedResource], labels: &Labels) {
        let (options, Dispatch { attempt, work, need, .. }) = (self.options, self.dispatch);
        (launch.grace, launch.umask, launch.limits) = (Some(GRACE_PERIOD), options.umask, options.limits.clone());
        let mut set = |name: &str, value: &str| launch.env.push((name.into(), value.into()));
        set(ALLOCATION, &format!("{:x}-{attempt}", work.key.0));
        set(slurm_names::PARTITION, options.annotations.partition_on(labels.get(PARTITION).map(String::as_str)));
        if let Some(gpus) = granted.iter().find(|stock| stock.name == GPUS && !stock.ids.is_empty()) {
            set(slurm_names::GPUS, &gpus.ids.join(","));
        }
        // The job may have taken a whole host, or been changed since its submit.
        let (cpus, hosts) = (need.cpus.0.div_ceil(1_000), work.gang.as_ref().map_or(1, |gang| gang.size));
        set(slurm_names::CPUS, &cpus.to_string());
        set(slurm_names::CPUS_PER_HOST, &slurm_names::counts((0..hosts).map(|_| cpus)));
        if options.annotations.mem == Some(Bytes::ZERO) {
            set(slurm_names::MEM_MIB, &(need.mem.0 >> 20).to_string());
        }
    }

    /// The files for the standard streams. A later attempt appends to what the first one wrote.
    pub fn streams(&self, dir: &Path) -> Option<Streams<OsString>> {
        (!self.options.is_attached && !self.dispatch.work.is_follower()).then_some(())?;
        let Streams { input, output, error, appends } = &self.options.streams;
        let path = |pattern: &String| dir.join(self.expand(pattern)).into_os_string();
        let (input, output, error) = (input.as_ref().map(path), path(output), error.as_ref().map(path));
        Some(Streams {
            input,
            error: error.filter(|error| *error != output),
            output,
            appends: *appends || self.restarts > 0,
        })
    }

    fn expand(&self, pattern: &str) -> String {
        let index = self.index.unwrap_or(slurm_names::NO_INDEX);
        apollo_shared::stored::launch::expand(pattern, |letter| match letter {
            'j' | 'J' => Some(self.id()),
            'A' => Some(self.job.clone()),
            'a' => Some(index.into()),
            'b' => index.chars().last().map(String::from),
            'r' => Some(self.restarts.to_string()),
            'n' | 't' => Some("0".into()),
            's' => Some("batch".into()),
            'x' => Some(self.options.name.clone()),
            'u' => Some(self.options.annotations.user.clone()),
            'N' => Some(self.host.into()),
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn expand(pattern: &str, index: Option<&str>) -> String {
        let (mut options, mut dispatch) =
            (LaunchOptions { name: "a%jb".into(), ..LaunchOptions::default() }, Dispatch::default());
        (options.annotations.members, dispatch.attempt.job.0, dispatch.task.0) = (index.map(|_| 500..510), 12, 2);
        Member { dispatch: &dispatch, options: &options, job: "12".into(), index, host: "h", restarts: 3 }
            .expand(pattern)
    }

    #[test]
    fn a_pattern_is_expanded_once() {
        assert_eq!(expand("%x-%N.%4j.%%j.%q%", None), "a%jb-h.0012.%j.%q%");
        assert_eq!(expand("%A_%3a/%j.%2b.%r", Some("17")), "12_017/502.07.3");
        assert_eq!(expand(r"\%j", None), "%j");
    }

    proptest! {
        #[test]
        fn no_pattern_grows_without_bound(pattern in "[%0-9jaxé/]{0,30}") {
            prop_assert!(expand(&pattern, None).len() <= 10 * pattern.len());
        }
    }
}
