//! Makes an executor's job of its settings, and a step of each function with its options.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use apollo_job_manager::compile::jobfile::{Origin, compile};
use apollo_shared::model::estimate::StepHistory;
use apollo_shared::model::ids::{JobKey, StepId};
use apollo_shared::stored::spec::{JobSpec, Step};
use apollo_shared::wire::client::rpc::{Admit, GetHistory};
use serde::Deserialize;
use tokio::sync::Mutex;
use toml::Table;

use crate::client::submit::one_step::table;
use crate::client::submit::{groups, software};
use crate::client::{Client, Site, local};
use crate::output;
use crate::slurm::exported_environment;
use apollo_shared::model::files::Blob;

/// Further functions share one step for each set of options.
const MOST_NAMED: usize = 200;
const LONGEST_NAME: usize = 100;

#[derive(Deserialize)]
pub struct Settings {
    /// The keys of a job file's top level.
    job: Table,
    /// The command that starts a worker.
    worker: Vec<String>,
    /// A step's `image`, `python` or `conda`, for all calls.
    software: Table,
    /// The Python that an environment is built for.
    interpreter: String,
    export_env: bool,
    wait_for_hosts: bool,
}

fn compiled(mut job: Table, mut step: Table, worker: &[String], dir: &str) -> Result<JobSpec> {
    step.extend(table([("run", worker.to_vec())]));
    step.insert("sandbox".into(), true.into());
    job.insert("step".into(), table([("call", step)]).into());
    let compiled =
        compile(&job.to_string(), Path::new(dir), Origin::Flags).map_err(|problems| anyhow!("{problems}"))?;
    Ok(JobSpec::clone(compiled.plan.spec()))
}

impl Settings {
    /// Gives the job, and the archive of its software, which is then in the store.
    pub async fn stage(&self, client: &mut Client, key: JobKey) -> Result<(Arc<JobSpec>, Vec<Blob>)> {
        let mut spec = JobSpec {
            is_executor: true,
            user: local::user_name(),
            dir: std::env::current_dir().unwrap_or_default().to_string_lossy().into(),
            umask: Some(local::own_umask()),
            environment: self.export_env.then(exported_environment),
            ..compiled(
                self.job.clone(),
                self.software.clone(),
                &self.worker,
                if self.software.is_empty() { "/" } else { "." },
            )?
        };
        let recipes = spec.steps.iter_mut().filter_map(|step| step.recipe.as_mut());
        recipes.for_each(|recipe| recipe.interpreter = Some(self.interpreter.clone()));
        let archives =
            software::fix(client, &mut spec, key, !self.wait_for_hosts, &mut |text| output::note(text)).await?;
        Ok((Arc::new(JobSpec { steps: Vec::new(), ..spec }), archives))
    }
}

pub struct Functions {
    /// By the function's name and its options.
    pub steps: HashMap<(String, String), StepId>,
    /// How many the cluster had when the executor was made.
    pub cpus: f64,
    asker: Arc<Asker>,
}

struct Asker {
    site: Site,
    settings: Settings,
    spec: Arc<JobSpec>,
    client: Mutex<Option<Client>>,
}

impl Functions {
    pub async fn new(client: &mut Client, settings: Settings, spec: &Arc<JobSpec>) -> Result<Self> {
        groups::limit(client, spec, &mut |text| output::note(text)).await?;
        let hosts = client.hosts_in_brief().await?;
        let working = hosts.iter().filter(|status| status.host.takes_work());
        let cpus = working.map(|status| status.host.profile.capacity.cpus.as_f64()).sum();
        let asker = Asker { site: client.site.clone(), settings, spec: spec.clone(), client: Mutex::default() };
        Ok(Self { steps: HashMap::new(), cpus, asker: Arc::new(asker) })
    }

    /// The key of a function's step, in an executor that has this many.
    pub fn key(&self, name: String, options: String, steps: usize) -> (String, String) {
        let plain = |letter: char| if letter.is_alphanumeric() || "_.-".contains(letter) { letter } else { '_' };
        let key = (name.chars().take(LONGEST_NAME).map(plain).collect(), options);
        if steps < MOST_NAMED || self.steps.contains_key(&key) { key } else { ("others".into(), key.1) }
    }

    /// The step with its history, unless no host could run it. A function that has other options too gets a number.
    pub fn find(
        &self,
        (name, options): &(String, String),
    ) -> impl Future<Output = Result<(Step, Option<StepHistory>)>> + use<> {
        let name = match self.steps.keys().filter(|(other, _)| other == name).count() {
            0 => name.clone(),
            others => format!("{name}-{}", others + 1),
        };
        let (asker, options) = (self.asker.clone(), options.clone());
        async move {
            let options: Table = serde_json::from_str(&options)?;
            let plain = compiled(Table::new(), options, &asker.settings.worker, "/")?.steps.swap_remove(0);
            let mut step = Step { name, takes_calls: true, ..plain };
            asker.spec.software.iter().for_each(|software| software::equip(&mut step, software));
            let mut client = asker.client.lock().await;
            let client = match &mut *client {
                Some(client) => client,
                none => none.insert(Client::beside(&asker.site).await?),
            };
            if !asker.settings.wait_for_hosts {
                let spec = Arc::new(JobSpec { steps: vec![step.clone()], ..JobSpec::clone(&asker.spec) });
                let advice = |text: String| anyhow!(text.replace("--wait-for-hosts", "`wait_for_hosts=True`"));
                client.call(Admit { spec: spec.clone() }).await.map_err(|refusal| advice(refusal.to_string()))?;
                let limit = groups::limit(client, &spec, &mut |_| {}).await?;
                groups::admit(&spec, limit).map_err(|error| advice(format!("{error:#}")))?;
            }
            let history = client.call(GetHistory { steps: vec![step.history_key()] }).await?.pop().flatten();
            Ok((step, history))
        }
    }

    /// Lets a private daemon stop once it is idle.
    pub fn disconnect(&self) {
        self.asker.client.try_lock().map(|mut client| client.take()).ok();
    }
}
