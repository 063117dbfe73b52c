//! A host, as the ledger stores it.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::pool::{PoolId, PoolSettings, Temporary};
use crate::model::ids::{Boot, HostId, HostKey, JobId, LeaseGeneration};
use crate::model::named::NamedResource;
use crate::model::resources::Resources;
use crate::stored::spec::{Labels, Needs, labels};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostRecord {
    pub id: HostId,
    pub boot: Boot,
    pub profile: HostProfile,
    pub lease_generation: LeaseGeneration,
    pub presence: Presence,
    pub is_draining: bool,
    pub is_forgotten: bool,
    /// The newest job when the host was forgotten. The record is dropped once no job up to that one is left.
    pub last_job: Option<JobId>,
    /// The host that keeps a copy of this one's logs.
    pub log_holder: Option<HostId>,
    /// The pools that this host runs.
    pub pools: Vec<Pool>,
    /// What `apollo label` has changed in the profile's labels.
    pub relabelled: Vec<Relabelling>,
    /// The version of the roster at this record's last change. That version counts the changes to all hosts' records.
    pub version: u64,
}

/// A label that differs from the daemon's own flags. It holds for as long as those give the same value as they did.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Relabelling {
    pub key: String,
    pub flag: Option<String>,
    pub value: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Presence {
    Up,
    /// The host's daemon is stopping its tasks.
    Leaving,
    Left,
    /// The host stayed silent until its lease had run out.
    Lost,
    /// The ledger no longer has the record. This is never stored, and only tells other hosts to drop it too.
    Dropped,
}

impl HostRecord {
    /// The record that a daemon assumes for itself until the ledger has answered.
    pub fn unconfirmed(id: HostId, boot: Boot, profile: HostProfile) -> Self {
        Self {
            id,
            boot,
            profile,
            lease_generation: LeaseGeneration(0),
            presence: Presence::Up,
            is_draining: false,
            is_forgotten: false,
            last_job: None,
            log_holder: None,
            pools: Vec::new(),
            relabelled: Vec::new(),
            version: 0,
        }
    }

    /// Sets a label, or with `None` takes it away.
    pub fn relabel(&mut self, key: &str, value: Option<String>) {
        let labels = &mut self.profile.labels;
        let before = labels.remove(key);
        labels.extend(value.clone().map(|value| (key.into(), value)));
        let flag = self.relabelled.extract_if(.., |it| it.key == key).next().map_or(before, |earlier| earlier.flag);
        self.relabelled.extend((flag != value).then(|| Relabelling { key: key.into(), flag, value }));
    }

    pub fn is_gone(&self) -> bool {
        matches!(self.presence, Presence::Left | Presence::Lost | Presence::Dropped)
    }

    /// Whether the record is kept only because jobs refer to it.
    pub fn is_history(&self) -> bool {
        self.is_forgotten && self.is_gone()
    }

    /// Whether no job can refer to the host any more, if this is the oldest that the ledger has.
    pub fn may_be_dropped(&self, oldest_job: Option<JobId>) -> bool {
        self.is_history() && self.last_job.is_some_and(|last| oldest_job.is_none_or(|oldest| oldest > last))
    }

    pub fn is_temporary(&self) -> bool {
        self.profile.temporary.is_some()
    }

    /// Whether the host takes work, and is not temporary.
    pub fn will_stay(&self) -> bool {
        self.takes_work() && !self.is_temporary()
    }

    /// Whether the host is a lasting one whose files will be there again, even if it is draining or stopped.
    pub fn is_safekeeper(&self) -> bool {
        !self.is_temporary() && !self.is_forgotten && self.presence != Presence::Lost
    }

    /// Whether this host may take over files from `other`, which is leaving. A lasting host has no use for a temporary
    /// one, and a temporary host would rather give them to a lasting one that is draining than take them along.
    pub fn may_take_over_from(&self, other: &Self) -> bool {
        match other.is_temporary() {
            true => self.takes_work() || (self.is_safekeeper() && self.presence == Presence::Up),
            false => self.will_stay(),
        }
    }

    /// How many managers the host counts as having, if it has `managers`. Jobs go to temporary hosts only when the
    /// lasting ones have many.
    pub fn manager_load(&self, managers: usize) -> usize {
        managers + if self.is_temporary() { 32 } else { 0 }
    }

    /// Whether the host may be given tasks, managers and files to keep.
    pub fn takes_work(&self) -> bool {
        self.presence == Presence::Up && !self.is_draining && !self.is_forgotten
    }

    /// Whether all that ran under the leases of `lease_generation` has surely stopped.
    pub fn has_outlived(&self, lease_generation: LeaseGeneration) -> bool {
        self.lease_generation > lease_generation || (self.lease_generation == lease_generation && self.is_gone())
    }
}

/// What a host says of itself when it starts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostProfile {
    pub key: HostKey,
    pub name: String,
    pub address: SocketAddr,
    pub capacity: Resources,
    pub labels: Labels,
    /// What the named part of `capacity` stands for. If there are any, GPUs are the first.
    pub stocks: Vec<NamedResource>,
    pub isolation: Isolation,
    pub temporary: Option<Box<Temporary>>,
    /// What software the host can run: its processor's architecture, each `python3.N` that it has, and perhaps images.
    pub abilities: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pool {
    pub settings: PoolSettings,
    /// The largest of the pool's hosts so far. `None` until one has joined.
    pub sample: Option<HostProfile>,
}

impl Pool {
    /// Whether the pool's hosts could run the task. Until one has joined, only their labels are known.
    pub fn may_fit(&self, needs: Needs) -> bool {
        let has_label = |(key, wanted): (&String, &String)| {
            labels::ability_in(key).is_some() || labels::meets(self.settings.labels.get(key).map(|own| &**own), wanted)
        };
        match &self.sample {
            Some(sample) => {
                sample.fit(needs).is_some() && needs.on.get("name").is_none_or(|wanted| labels::meets(None, wanted))
            }
            None => needs.named.is_empty() && needs.on.iter().all(has_label),
        }
    }
}

/// How a host holds tasks to their limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Isolation {
    /// The reaper looks at each task's processes several times a second.
    #[default]
    Watch,
    Cgroup,
}

impl HostProfile {
    /// The profile of a lasting host with no labels, no named resources and no cgroups.
    pub fn plain(key: HostKey, name: String, address: SocketAddr, capacity: Resources) -> Self {
        let (labels, stocks, isolation, temporary, abilities) = Default::default();
        Self { key, name, address, capacity, labels, stocks, isolation, temporary, abilities }
    }

    /// The pool that started this host, and the id of its allocation.
    pub fn allocation(&self) -> Option<(PoolId, &str)> {
        self.temporary.as_ref()?.allocation.as_ref().map(|(pool, id)| (*pool, id.as_str()))
    }

    /// What a task would take of this host's capacity. `None` if it could never run here.
    pub fn fit(&self, needs: Needs) -> Option<Resources> {
        let mut need = needs.amount;
        if needs.takes_all.cpus {
            need.cpus = need.cpus.max(self.capacity.cpus);
        }
        if needs.takes_all.mem {
            need.mem = self.capacity.mem;
        }
        for (name, amount) in needs.named {
            let (place, stock) = need.named.0.iter_mut().zip(&self.stocks).find(|(_, stock)| stock.name == *name)?;
            *place = if stock.ids.is_empty() { *amount } else { amount.in_devices() };
        }
        (self.capacity.covers(need) && self.matches(needs.on)).then_some(need)
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        if key == "name" { Some(&self.name) } else { self.labels.get(key).map(String::as_str) }
    }

    pub fn matches(&self, wanted: &Labels) -> bool {
        wanted.iter().all(|(key, value)| self.has_label(key, value))
    }

    pub fn has_label(&self, key: &str, wanted: &str) -> bool {
        match labels::ability_in(key) {
            Some(ability) if ability.starts_with(labels::FEATURE) => self
                .labels
                .iter()
                .any(|(key, value)| labels::meets(Some(key), wanted) || labels::meets(Some(value), wanted)),
            Some(ability) => self.abilities.iter().any(|own| own == ability),
            None => labels::meets(self.label(key), wanted),
        }
    }
}
