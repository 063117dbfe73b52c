//! The commands that change the roster.

use apollo_shared::model::ids::{Boot, HostId, LeaseGeneration};
use apollo_shared::stored::record::{HostProfile, HostRecord, Presence, Relabelling, Verdict};

use super::{Change, Result, Writer, keys};

impl Writer<'_> {
    pub(super) fn save_host(&mut self, mut host: HostRecord) -> Result<HostRecord> {
        host.version = self.read().roster_version()? + 1;
        self.put(keys::ROSTER, &host.version)?;
        self.put(&keys::host(host.id), &host)?;
        self.changes.push(Change::Host(host.clone()));
        Ok(host)
    }

    fn host_under(&self, key: &[u8]) -> Result<Option<HostRecord>> {
        self.read().value(key)?.map_or(Ok(None), |id| self.read().host(id))
    }

    pub(super) fn join(
        &mut self,
        mut profile: HostProfile,
        id: Option<HostId>,
        boot: Boot,
        rename: bool,
    ) -> Result<Verdict> {
        let refused = |reason: &str| Ok(Verdict::Refused(reason.into()));
        let known: Option<HostId> = self.read().value(&keys::host_by_key(profile.key))?;
        let before = known.map_or(Ok(None), |id| self.read().host(id))?;
        // A temporary host is forgotten whenever it leaves, and may come again.
        let is_barred = |host: &HostRecord| host.is_forgotten && !host.is_temporary();
        if known.is_some() && before.as_ref().is_none_or(is_barred) {
            return refused("this host has been forgotten; to join as a new one, delete its home");
        }
        match &before {
            Some(host) if host.boot == boot => return Ok(Verdict::Joined(host.clone())),
            Some(host) if host.boot > boot => {
                return refused("this home is a copy of one that has been started since; delete it");
            }
            // A recovered ledger may not know this host. The host may then keep its id, unless another has it.
            None if id.map(|id| self.read().host(id)).transpose()?.flatten().is_some() => {
                return refused("another host has this home's id; to join as a new one, delete the home");
            }
            None if profile.allocation().map(|(pool, _)| self.has_pool(pool)).transpose()? == Some(false) => {
                return refused("the pool that started this host has been removed");
            }
            _ => {}
        }
        let last: HostId = self.read().value(keys::LAST_HOST)?.unwrap_or_default();
        let id = before.as_ref().map(|host| host.id).or(id).unwrap_or(HostId(last.0.saturating_add(1)));
        let (wanted, mut suffix) = (profile.name.clone(), 1);
        while let Some(other) = self.host_under(&keys::host_by_name(&profile.name))?.filter(|other| other.id != id) {
            // The same name at the same address is the same machine, with a new disk.
            if rename && other.profile.address != profile.address {
                suffix += 1;
                profile.name = format!("{wanted}-{suffix}");
            } else if other.is_gone() && before.is_none() {
                self.forget(other.id)?;
            } else {
                return Ok(Verdict::NameTaken(other.id));
            }
        }
        if let Some(before) = before.as_ref().filter(|before| !before.is_forgotten) {
            self.records.remove(&keys::host_by_name(&before.profile.name))?;
        }
        self.put(keys::LAST_HOST, &last.max(id))?;
        self.put(&keys::host_by_key(profile.key), &id)?;
        self.put(&keys::host_by_name(&profile.name), &id)?;
        let mut host =
            HostRecord { lease_generation: LeaseGeneration(1), ..HostRecord::unconfirmed(id, boot, profile) };
        if let Some(before) = before {
            host.lease_generation = LeaseGeneration(before.lease_generation.0.saturating_add(1));
            (host.is_draining, host.log_holder, host.pools) = (before.is_draining, before.log_holder, before.pools);
            for Relabelling { key, flag, value } in before.relabelled {
                if host.profile.labels.get(&key) == flag.as_ref() {
                    host.relabel(&key, value);
                }
            }
        }
        self.learn_from(&host.profile)?;
        let host = self.save_host(host)?;
        // The host's managers died with its last daemon, so each of their jobs starts a new epoch.
        for job in self.read().managed_by(id)? {
            self.reassign(job, id)?;
        }
        Ok(Verdict::Joined(host))
    }

    pub(super) fn set_presence(
        &mut self,
        id: HostId,
        lease_generation: LeaseGeneration,
        presence: Presence,
    ) -> Result<Verdict> {
        self.change_host(id, |host| match (host.presence, presence) {
            _ if host.lease_generation != lease_generation => {}
            (Presence::Lost, Presence::Up) if !host.is_forgotten => {
                (host.presence, host.lease_generation) =
                    (presence, LeaseGeneration(lease_generation.0.saturating_add(1)));
            }
            (Presence::Up, Presence::Leaving) | (Presence::Up | Presence::Leaving, Presence::Left | Presence::Lost) => {
                host.presence = presence;
            }
            _ => {}
        })
    }

    /// Frees the host's name, and removes its pools. Its record stays for as long as jobs may refer to it.
    pub(super) fn forget(&mut self, id: HostId) -> Result<Verdict> {
        if let Some(host) = self.read().host(id)?.filter(|host| !host.is_forgotten) {
            self.records.remove(&keys::host_by_name(&host.profile.name))?;
            host.pools.iter().try_for_each(|pool| self.remove_pool(pool.settings.id).map(drop))?;
        }
        let last_job = self.read().last_job()?;
        self.change_host(id, |host| (host.is_forgotten, host.last_job) = (true, host.last_job.or(Some(last_job))))
    }

    /// Of a lasting host only its key stays, by which its home is refused if it ever starts again.
    pub(super) fn drop_host(&mut self, id: HostId) -> Result<Verdict> {
        let oldest_job = self.read().oldest_job()?;
        if let Some(host) = self.read().host(id)?.filter(|host| host.may_be_dropped(oldest_job)) {
            if host.is_temporary() {
                self.records.remove(&keys::host_by_key(host.profile.key))?;
            }
            let dropped = self.save_host(HostRecord { presence: Presence::Dropped, ..host })?;
            self.put(keys::LAST_DROP, &dropped.version)?;
            self.records.remove(&keys::host(id))?;
        }
        Ok(Verdict::Done)
    }

    pub(super) fn relabel(&mut self, id: HostId, changes: Vec<(String, Option<String>)>) -> Result<Verdict> {
        /// Every host has every other's record.
        const MOST_LABELS: usize = 256;
        let known = self.read().host(id)?.map(|host| host.profile.labels).unwrap_or_default();
        let added = changes.iter().filter(|(key, value)| value.is_some() && !known.contains_key(key)).count();
        if added > 0 && known.len() + added > MOST_LABELS {
            return Ok(Verdict::Refused(format!("a host has at most {MOST_LABELS} labels")));
        }
        self.change_host(id, |host| changes.into_iter().for_each(|(key, value)| host.relabel(&key, value)))
    }

    pub(super) fn change_host(&mut self, id: HostId, change: impl FnOnce(&mut HostRecord)) -> Result<Verdict> {
        let Some(before) = self.read().host(id)? else {
            return Ok(Verdict::Refused(format!("there is no host #{id}")));
        };
        let mut host = before.clone();
        change(&mut host);
        if host != before {
            self.save_host(host)?;
        }
        Ok(Verdict::Done)
    }
}
