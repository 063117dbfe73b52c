//! What is decided of a job before it is submitted: whether any host could run it, and which host should manage it.

use std::collections::BTreeSet;

use apollo_shared::model::ids::{HostId, JobId, JobKey};
use apollo_shared::model::named::{GPUS, Units};
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::stored::record::{Command, HostProfile, HostRecord, Submit};
use apollo_shared::stored::spec::{JobSpec, Step, Submission, labels};
use apollo_shared::view::ClusterView;

use super::Node;

/// A host's report counts a new manager within this time of its being chosen.
const PICK_MEMORY: Micros = Micros::from_millis(250);
const ASKED_FOR_A_STEP: usize = 32;
const MOST_ASKED: usize = 256;

impl Node {
    /// Refuses a job with a step that no host which is up, or which a pool would start, could ever run, and names the host that comes nearest. `latest`
    /// has host records that the feed may not have brought yet.
    pub fn admit(&self, spec: &JobSpec, latest: &[HostRecord]) -> Result<(), String> {
        let arrivals = || latest.iter().filter(|host| host.takes_work());
        let hosts = || self.view.records_working().chain(arrivals()).map(|host| &host.profile);
        let pools = || self.view.pools().chain(latest.iter().flat_map(|host| &host.pools));
        let fits = |step: &Step| {
            let needs = step.first_needs();
            hosts().any(|host| host.fit(needs).is_some()) || pools().any(|pool| pool.may_fit(needs))
        };
        let Some(step) = spec.steps.iter().find(|step| !fits(step)) else {
            return spec.steps.iter().filter(|step| step.hosts > 1).try_for_each(|step| self.admit_gang(step, latest));
        };
        let need = step.first_needs().amount;
        let stock = |host: &HostProfile, name: &str| {
            host.stocks.iter().find(|stock| stock.name == name).map(|stock| stock.amount).unwrap_or_default()
        };
        let lacking = |host: &HostProfile| -> Vec<_> {
            let no_gpus = (step.gpus > Units(0) && stock(host, GPUS) == Units(0)).then(|| "no GPU".into());
            let short = step.resources.iter().filter(|(name, amount)| stock(host, name) < *amount);
            no_gpus.into_iter().chain(short.map(|(name, _)| format!("{} of `{name}`", stock(host, name)))).collect()
        };
        let faults = |host: &HostProfile| -> Vec<_> {
            let wrong = step.on.iter().filter(|(key, value)| !host.has_label(key, value));
            wrong
                .map(|(key, wanted)| match host.label(key) {
                    _ if labels::ability_in(key) == Some(labels::IMAGES) => {
                        "no support for images (`apollo doctor` says why)".into()
                    }
                    _ if labels::ability_in(key).is_some() => format!("no {}", labels::describe(key, wanted)),
                    Some(value) => format!("{key}={value}"),
                    None => format!("no label `{key}`"),
                })
                .chain(lacking(host))
                .collect()
        };
        let shortfall = |host: &HostProfile| {
            let short = need - host.capacity;
            f64::from(short.cpus.0) / f64::from(need.cpus.0.max(1))
                + short.mem.0 as f64 / need.mem.0.max(1) as f64
                + short.named.gpus().as_f64()
        };
        let sizes = hosts().chain(pools().filter_map(|pool| pool.sample.as_ref()));
        let nearest =
            sizes.min_by(|a, b| faults(a).len().cmp(&faults(b).len()).then(shortfall(a).total_cmp(&shortfall(b))));
        let would_fit = |host: &&HostRecord| !host.is_temporary() && host.profile.fit(step.first_needs()).is_some();
        if let Some(other) = self.view.remembered().find(would_fit) {
            let (name, state) = (&other.profile.name, if other.is_draining { "draining" } else { "down" });
            return Err(format!(
                "no host that is up fits step `{}`; `{name}` would, but it is {state}. Pass --wait-for-hosts to queue it anyway",
                step.name
            ));
        }
        let named = step.resources.iter().map(|(name, amount)| format!(", {amount} of `{name}`"));
        let labels: String =
            named.chain(step.on.iter().map(|(key, value)| format!(", {}", labels::describe(key, value)))).collect();
        let nearest = nearest.map_or(String::new(), |host| {
            let labels: String = faults(host).iter().map(|label| format!(", {label}")).collect();
            format!(" The nearest is `{}`, with {}{labels}.", host.name, host.capacity)
        });
        Err(format!(
            "no host fits step `{}`, which needs {need}{labels}.{nearest} Ask for less, or pass --wait-for-hosts to queue it anyway",
            step.name
        ))
    }

    fn admit_gang(&self, step: &Step, latest: &[HostRecord]) -> Result<(), String> {
        let (needs, arrivals) = (step.first_needs(), latest.iter().filter(|host| host.takes_work()));
        let fitting = self.view.records_working().chain(arrivals).filter(|host| host.profile.fit(needs).is_some());
        let count = BTreeSet::from_iter(fitting.map(|host| host.id)).len();
        let mut pools = self.view.pools().chain(latest.iter().flat_map(|host| &host.pools));
        if count >= step.hosts as usize || pools.any(|pool| pool.may_fit(needs)) {
            return Ok(());
        }
        Err(format!(
            "step `{}` needs {} hosts with {} each, and only {count} of those that are up would do. Ask for less, or pass \
             --wait-for-hosts to queue it anyway",
            step.name, step.hosts, needs.amount
        ))
    }

    /// The hosts to ask whether they see a job's directory: this one, and all others that take work. Of a large
    /// cluster only a few are asked, enough to have some that fit each step which needs the directory.
    pub fn hosts_for(&self, spec: &JobSpec) -> Vec<HostRecord> {
        let (view, here) = (&self.view, self.here);
        let mut chosen = Vec::from_iter(view.record(here));
        if view.roster().is_large() {
            for step in spec.steps.iter().filter(|step| step.needs_directory()) {
                let fits = |host: &&HostRecord| host.id != here && host.profile.fit(step.first_needs()).is_some();
                if chosen.len() < MOST_ASKED && !chosen.iter().any(fits) {
                    chosen.extend(
                        view.records_working().filter(fits).take(ASKED_FOR_A_STEP.max(2 * step.hosts as usize)),
                    );
                }
            }
        } else {
            chosen.extend(view.records_working().filter(|host| host.id != here));
        }
        chosen.into_iter().cloned().collect()
    }

    /// The host that should manage a job which is submitted, retried or repaired through this one: that with the fewest
    /// managers. Among equals it prefers this one, which saves the job's first round trip, and then the one that runs the
    /// fewest tasks. A host that is [spared](ClusterView::sparing) comes last.
    pub fn pick_manager(&mut self, now: Moment) -> HostId {
        let (view, here, own_managers) = (&self.view, self.here, self.managers.count());
        self.picks.retain(|&(_, at)| now - at < PICK_MEMORY);
        let load = |host: HostId| {
            let load = view.report(host).map(|(report, _)| report.load).unwrap_or_default();
            let managers = if host == here { own_managers } else { load.managers as usize };
            let managers = managers + self.picks.iter().filter(|(picked, _)| *picked == host).count();
            let managers = view.record(host).map_or(managers, |record| record.manager_load(managers));
            (view.sparing(host), managers, host != here, load.running)
        };
        let heard = view.ids().filter(|&host| view.is_working(host) && view.is_heard(now, host));
        let mut best = heard.map(|host| (load(host), self.rng.u32(..), host)).min().map_or(here, |best| best.2);
        // A voter without managers has no other host in view, so one is drawn from the roster.
        if view.sparing(best) > Micros::ZERO {
            best = view.partner(now, &[], &view.voters, self.rng.u64(..)).unwrap_or(best);
        }
        self.picks.push((best, now));
        best
    }

    /// The command that submits a job of this many `tasks`, to run `after` others, whose inputs are on `input_holders`.
    pub fn submit(
        &mut self,
        now: Moment,
        key: JobKey,
        submission: Submission,
        tasks: u32,
        after: Vec<JobId>,
        input_holders: Vec<HostId>,
    ) -> Command {
        let (manager, at) = (self.pick_manager(now), self.skew().to_cluster(now));
        // Enough tasks of each step to fill the cluster may start before the job has recorded anything.
        let initial_watermark = self.view.cpus_up().0.div_ceil(1_000).max(1);
        let submit = Submit { key, submission, tasks, after, manager, input_holders, initial_watermark, at };
        Command::Submit(Box::new(submit))
    }
}
