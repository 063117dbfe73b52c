//! Keeps the submitted files, the results and the outputs of `once` tasks on two hosts, and has them checked and synced
//! before the job ends. By then the logs have their second copies too.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use apollo_shared::model::files::Pin;
use apollo_shared::model::ids::{FileId, HostId, TaskId};
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::stored::record::{Ending, FileLocations, HostRecord, JobState, Presence, Usage};
use apollo_shared::wire::client::rpc::SoleCopies;
use apollo_shared::wire::peer::message::{Absent, FetchFailure, InputFile, Keep, ToHost};

use super::context::{Context, Outgoing};
use super::files::{Files, Recourse};
use super::tasks::TaskTable;

/// The files that are copied together: one task's outputs, or with `None` the files that were submitted.
type Unit = Option<TaskId>;

const MOST_ORDERS: usize = 8;
const UNITS_AT_ONCE: usize = 1_024;
const FILES_IN_A_MESSAGE: usize = 8_192;
const LOOK_AGAIN: Micros = Micros::from_millis(250);
/// A host that fails to take a copy is passed over for this long, and twice as long the next time.
const FIRST_BACKOFF: Micros = Micros::from_secs(1);

/// A request that one host keep some units, which it has yet to answer in full.
#[derive(Default)]
struct Order {
    host: HostId,
    /// Each with its task's number of attempts, which tells one version from the next.
    units: Vec<(Unit, usize)>,
    answers_due: usize,
}

/// How far the check at the job's end has come.
#[derive(Clone, Copy, Default, PartialEq)]
enum FinalCheck {
    #[default]
    NotBegun,
    /// All tasks have ended, and each unit is being looked at once more.
    Copying,
    Syncing,
    /// The results are safe, and only the ledger has yet to hear.
    Passed,
}

#[derive(Default)]
pub struct Replicator {
    /// The hosts that keep the submitted files.
    pub input_holders: Vec<HostId>,
    units: BTreeSet<Unit>,
    /// The units that may have too few copies.
    due: BTreeSet<Unit>,
    /// The results that only silent hosts have, each with the host that is waited for.
    stranded: Vec<(Unit, HostId)>,
    /// The lasting host for whose return the job's end waits, since some results are on temporary hosts alone.
    absent_keeper: Option<HostId>,
    look_at: Moment,
    orders: BTreeMap<u64, Order>,
    next_order: u64,
    /// For each host that has failed to take a copy: the end of its backoff, and how long that was.
    backoffs: BTreeMap<HostId, (Moment, Micros)>,
    /// Why a host last failed to take a copy.
    refusal: Option<String>,
    /// The hosts where attempts have written logs, until they are asked to copy those.
    log_writers: BTreeSet<HostId>,
    final_check: FinalCheck,
    /// [`TaskTable::reopenings`] when the final check began. It is void once another task has been reopened.
    reopenings: u64,
    /// Set when the results are synced.
    pub locations: FileLocations,
}

impl Replicator {
    pub fn new(input_holders: Vec<HostId>) -> Self {
        Self { input_holders, ..Self::default() }
    }

    /// Whether the job's results are safe, after which it starts nothing more.
    pub fn is_finished(&self) -> bool {
        self.final_check == FinalCheck::Passed
    }

    /// A silent host that has the only copy of a result, or must be given one.
    pub fn awaited(&self) -> Option<HostId> {
        self.stranded.first().map(|&(_, host)| host).or(self.absent_keeper)
    }

    pub fn add(&mut self, unit: Unit) {
        self.units.insert(unit);
        self.due.insert(unit);
    }

    pub fn on_logged(&mut self, host: HostId, usage: Usage) {
        self.log_writers.extend((usage.logged != Usage::default().logged).then_some(host));
    }

    /// Has the intermediate files copied that would leave with temporary hosts. Otherwise a chain of tasks that is longer
    /// than a pool's allocations might be rebuilt for ever.
    pub fn hand_over(&mut self, cx: &Context, tasks: &mut TaskTable, files: &Files, out: &Outgoing) {
        let is = |test: fn(&HostRecord) -> bool| move |host: &HostId| cx.view.record(*host).is_some_and(test);
        let is_at_risk = |file: &FileId| {
            files.catalog.is_wanted(*file) && !files.catalog.holders(*file).iter().any(is(HostRecord::will_stay))
        };
        for host in out.hosts_used.iter().copied().filter(is(is_going_for_good)) {
            let at_risk = files.catalog.made_on(host).filter(is_at_risk);
            let at_risk = at_risk.filter(|&file| !tasks.plan().is_result(file)).filter_map(FileId::producer);
            for task in BTreeSet::from_iter(at_risk) {
                let is_new = tasks.record(task).is_some_and(|record| !record.is_handed_over);
                let has_copies = tasks.step_of(task).has_unique_outputs();
                if is_new && !has_copies && tasks.phase(task).has_succeeded() && !tasks.is_stopped() {
                    // The other holders have only the task's results, and so have the orders that are out.
                    let record = tasks.journal.edit(cx.now, task);
                    (record.is_handed_over, record.holders) = (true, vec![host]);
                    self.orders.values_mut().for_each(|order| order.units.retain(|&(unit, _)| unit != Some(task)));
                    self.add(Some(task));
                }
            }
        }
    }

    pub fn check_all(&mut self) {
        self.due.clone_from(&self.units);
        self.stranded.clear();
        self.restart_final_check();
    }

    fn restart_final_check(&mut self) {
        if !self.is_finished() {
            (self.final_check, self.absent_keeper) = (FinalCheck::NotBegun, None);
        }
    }

    /// Stops waiting for the chosen hosts to answer their orders.
    pub fn abandon(&mut self, chosen: impl Fn(HostId) -> bool) {
        for (_, order) in self.orders.extract_if(.., |_, order| chosen(order.host)).collect::<Vec<_>>() {
            self.due.extend(order.units.iter().map(|&(unit, _)| unit));
            self.restart_final_check();
        }
    }

    fn is_idle(&self) -> bool {
        self.due.is_empty() && self.stranded.is_empty() && self.orders.is_empty()
    }

    fn holders<'a>(&'a self, tasks: &'a TaskTable, unit: Unit) -> &'a [HostId] {
        unit.map_or(&self.input_holders, |task| tasks.record(task).map_or(&[], |record| &record.holders))
    }

    fn holders_mut<'a>(&'a mut self, now: Moment, tasks: &'a mut TaskTable, unit: Unit) -> &'a mut Vec<HostId> {
        tasks.journal.schedule(now);
        match unit {
            Some(task) => &mut tasks.journal.edit(now, task).holders,
            None => &mut self.input_holders,
        }
    }

    /// The unit's holders that are heard, and those of them that count as a copy.
    fn copies(&self, cx: &Context, tasks: &TaskTable, unit: Unit) -> (Vec<HostId>, Vec<HostId>) {
        let heard =
            Vec::from_iter(self.holders(tasks, unit).iter().copied().filter(|&it| cx.view.is_heard(cx.now, it)));
        let is_staying = |&host: &HostId| cx.view.record(host).is_some_and(|record| record.takes_work());
        let staying = heard.iter().copied().filter(is_staying).collect();
        (heard, staying)
    }

    fn has_keeper(&self, cx: &Context, tasks: &TaskTable, unit: Unit) -> bool {
        self.holders(tasks, unit).iter().any(|&host| cx.view.record(host).is_some_and(HostRecord::is_safekeeper))
    }

    /// Orders the copies that are missing.
    pub fn replicate(&mut self, cx: &mut Context, tasks: &mut TaskTable, files: &mut Files, out: &mut Outgoing) {
        if self.look_at <= cx.now {
            self.look_at = cx.now + LOOK_AGAIN;
            self.abandon(|host| !cx.view.may_answer(cx.now, host));
            self.due.extend(self.stranded.drain(..).map(|(unit, _)| unit));
        }
        while self.orders.len() < MOST_ORDERS && !self.due.is_empty() {
            let shunned: Vec<_> =
                self.backoffs.iter().filter(|(_, (until, _))| *until > cx.now).map(|(&host, _)| host).collect();
            let (mut wanted, mut partners) = (BTreeMap::<HostId, Vec<Unit>>::new(), BTreeMap::new());
            for unit in std::iter::from_fn(|| self.due.pop_first()).take(UNITS_AT_ONCE).collect::<Vec<_>>() {
                if self.wants_copy(cx, tasks, files, unit) {
                    // One host's files go to one partner, and different hosts' to different ones.
                    let (holders, key) = (self.holders(tasks, unit).to_vec(), files.catalog.key);
                    let salt = key.0.wrapping_add(holders.first().map_or(0, |first| u64::from(first.0) << 32));
                    let partner = *partners
                        .entry(holders)
                        .or_insert_with_key(|holders| cx.view.partner(cx.now, holders, &shunned, salt));
                    partner.into_iter().for_each(|partner| wanted.entry(partner).or_default().push(unit));
                }
            }
            self.order(cx, tasks, files, out, wanted, false);
        }
        if !self.is_idle() {
            out.wake_by(self.look_at);
        }
    }

    /// Also sees to a unit that has more holders than it needs, or none that is heard.
    fn wants_copy(&mut self, cx: &Context, tasks: &mut TaskTable, files: &mut Files, unit: Unit) -> bool {
        let (pins, (heard, staying)) = (kept_pins(tasks, files, unit), self.copies(cx, tasks, unit));
        if pins.is_empty() {
            return false;
        }
        // Copies that were made while every lasting host was away will leave with their hosts.
        let wants_keeper = staying.len() == cx.tuning.copies
            && !self.has_keeper(cx, tasks, unit)
            && cx.view.safekeeper(cx.now).is_some_and(|keeper| cx.view.can_keep(cx.now, keeper));
        if staying.len() >= cx.tuning.copies && !wants_keeper {
            // Temporary hosts do not replace a lasting one that is only draining or stopped.
            let will_stay = |&host: &HostId| cx.view.record(host).is_some_and(HostRecord::will_stay);
            let is_replaced = staying.iter().any(will_stay) || !self.has_keeper(cx, tasks, unit);
            if staying.len() < self.holders(tasks, unit).len() && is_replaced {
                *self.holders_mut(cx.now, tasks, unit) = staying;
            }
            return false;
        }
        if let Some(task) = unit.filter(|_| heard.is_empty() && !tasks.is_stopped() && has_result(&pins)) {
            match Recourse::find(cx, tasks, unit, self.holders(tasks, unit)) {
                Recourse::Await(host) => self.stranded.push((unit, host)),
                Recourse::Rebuild | Recourse::None => files.redo(cx.now, tasks, task, Ending::Vanished),
            }
        }
        !heard.is_empty()
    }

    /// Asks each host to keep its units.
    fn order(
        &mut self,
        cx: &mut Context,
        tasks: &TaskTable,
        files: &Files,
        out: &mut Outgoing,
        wanted: BTreeMap<HostId, Vec<Unit>>,
        is_final: bool,
    ) {
        for (host, units) in wanted {
            let mut kept = Vec::new();
            for &unit in &units {
                let mut sources = self.copies(cx, tasks, unit).0;
                sources.retain(|&source| source != host);
                let pins = kept_pins(tasks, files, unit).into_iter();
                kept.extend(pins.filter_map(|pin| kept_file(tasks, files, pin, &sources)));
            }
            // A result can be made again until the job ends, so it is synced only then.
            let sync = is_final || kept.iter().any(|file| !file.pin.result);
            let (serial, parts) = (self.next_order, kept.chunks(FILES_IN_A_MESSAGE));
            if !kept.is_empty() {
                let units = units.into_iter().map(|unit| (unit, version(tasks, unit))).collect();
                self.orders.insert(serial, Order { host, units, answers_due: parts.len() });
            }
            for part in parts {
                out.send(cx, host, ToHost::Keep(Arc::new(Keep { serial, files: part.to_vec(), sync })));
            }
            self.next_order += 1;
            out.hosts_used.insert(host);
        }
    }

    /// A host has answered one message of an order.
    pub fn on_kept(
        &mut self,
        cx: &Context,
        tasks: &mut TaskTable,
        files: &mut Files,
        serial: u64,
        failure: Option<FetchFailure>,
    ) {
        let Some(order) = self.orders.get_mut(&serial) else { return };
        order.answers_due -= 1;
        if order.answers_due > 0 && failure.is_none() {
            return;
        }
        let mut order = self.orders.remove(&serial).unwrap_or_default();
        order.units.retain(|&(unit, ordered)| {
            ordered == version(tasks, unit) && unit.is_none_or(|task| tasks.phase(task).has_succeeded())
        });
        if let Some(failure) = failure {
            self.on_absent(cx.now, tasks, files, &failure.absent);
            return self.on_not_kept(cx, tasks, order, failure);
        }
        let host = order.host;
        for (unit, _) in order.units {
            if !self.holders(tasks, unit).contains(&host) {
                self.holders_mut(cx.now, tasks, unit).push(host);
                let copied = Vec::from_iter(kept_pins(tasks, files, unit).iter().map(|pin| pin.file));
                files.catalog.on_copied(&copied, host);
                self.due.insert(unit);
            }
        }
    }

    fn on_not_kept(&mut self, cx: &Context, tasks: &mut TaskTable, order: Order, failure: FetchFailure) {
        let Order { host, units, .. } = order;
        self.restart_final_check();
        let name = cx.view.record(host).map_or("", |record| &record.profile.name);
        let complaint = format!("host `{name}` {}", failure.reason);
        if failure.absent.iter().all(|absent| absent.host == host) {
            let (until, length) = self.backoffs.entry(host).or_default();
            *length = (*length * 2).max(FIRST_BACKOFF);
            *until = cx.now + *length;
            self.refusal = Some(complaint.clone());
        }
        // The host may only have lacked room for a file that it had lost. Its sole copies are then asked for again.
        let are_all_sole = units.iter().all(|&(unit, _)| self.holders(tasks, unit) == [host]);
        for (unit, _) in units {
            self.due.extend(self.units.get(&unit));
            match self.holders(tasks, unit) {
                _ if !failure.is_local => {}
                &[only] if only == host && !are_all_sole => {}
                &[only] if only == host => {
                    tasks.stop(JobState::Failed, Some(complaint.clone()));
                    self.units.remove(&unit);
                }
                holders if holders.contains(&host) => self.holders_mut(cx.now, tasks, unit).retain(|&it| it != host),
                _ => {}
            }
        }
    }

    /// Strikes hosts from the holders of the files that they have said they lack.
    pub fn on_absent(&mut self, now: Moment, tasks: &mut TaskTable, files: &mut Files, absent: &[Absent]) {
        for &absent in absent {
            files.catalog.on_absent(absent);
            let (Absent { host, file, digest }, unit) = (absent, absent.file.producer());
            let is_listed = self.units.contains(&unit) && self.holders(tasks, unit).contains(&host);
            let pins = if is_listed && !self.is_finished() { kept_pins(tasks, files, unit) } else { Vec::new() };
            let kept = pins.into_iter().find(|pin| pin.file == file).and_then(|pin| kept_file(tasks, files, pin, &[]));
            if kept.is_none_or(|kept| kept.blob.digest != digest) {
                continue;
            }
            // What cannot be made again is better kept in part than not at all.
            if self.holders(tasks, unit).len() == 1 && (unit.is_none() || tasks.is_stopped()) {
                self.units.remove(&unit);
                self.due.remove(&unit);
            } else {
                self.holders_mut(now, tasks, unit).retain(|&other| other != host);
                self.due.insert(unit);
            }
            self.restart_final_check();
        }
    }

    /// Whether the job still needs a host that is stopping, and waits for its files to be copied.
    pub fn reliance(&self, cx: &Context, tasks: &TaskTable, files: &Files, host: HostId) -> SoleCopies {
        let is_only_there = |&unit: &Unit| {
            self.holders(tasks, unit).contains(&host)
                && self.copies(cx, tasks, unit).1.is_empty()
                && !kept_pins(tasks, files, unit).is_empty()
        };
        // Until this manager has heard that the host is stopping, it takes that host's copies for good ones.
        if self.is_finished() || cx.view.record(host).is_some_and(|record| record.takes_work()) {
            SoleCopies::Copying
        } else if !self.units.iter().any(is_only_there) {
            SoleCopies::None
        } else if self.due.is_empty() && self.orders.is_empty() {
            SoleCopies::Stuck
        } else {
            SoleCopies::Copying
        }
    }

    /// Call it while no task is left. True once every result is checked and synced on as many hosts as can be had.
    pub fn finish(&mut self, cx: &mut Context, tasks: &mut TaskTable, files: &mut Files, out: &mut Outgoing) -> bool {
        if self.final_check == FinalCheck::NotBegun || self.reopenings != tasks.reopenings() {
            self.check_all();
            (self.final_check, self.reopenings) = (FinalCheck::Copying, tasks.reopenings());
            self.replicate(cx, tasks, files, out);
            if self.reopenings != tasks.reopenings() {
                self.restart_final_check();
            }
        }
        if self.final_check == FinalCheck::Copying && self.is_idle() {
            // A job that has not ended can make a result again if its temporary hosts leave with it.
            let is_at_risk =
                |&unit: &Unit| !self.has_keeper(cx, tasks, unit) && has_result(&kept_pins(tasks, files, unit));
            let absent = cx.view.absent_safekeeper(cx.now).filter(|_| !tasks.is_stopped());
            match absent.filter(|_| self.units.iter().any(is_at_risk)) {
                Some(keeper) => self.absent_keeper = Some(keeper),
                None if self.absent_keeper.is_some() => self.restart_final_check(),
                None => self.sync_results(cx, tasks, files, out),
            }
        }
        match self.final_check {
            FinalCheck::Syncing if self.is_idle() => self.final_check = FinalCheck::Passed,
            FinalCheck::NotBegun => out.wake_by(cx.now),
            _ => out.wake_by(self.look_at),
        }
        self.is_finished()
    }

    /// Only the holders that are asked now count as copies, even if another is heard again before they have answered.
    fn sync_results(&mut self, cx: &mut Context, tasks: &TaskTable, files: &Files, out: &mut Outgoing) {
        let (mut held, mut holders) = (BTreeMap::<HostId, Vec<Unit>>::new(), BTreeSet::new());
        let (mut is_short, mut has_single_result) = (false, false);
        // Files on the only lasting host get no second copy, so that is nothing to warn of.
        let may_have_copy = |holders: &[HostId]| {
            let is_safe = holders.iter().any(|&host| cx.view.record(host).is_some_and(HostRecord::will_stay));
            if is_safe { cx.view.lasting_count() > 1 } else { cx.view.host_count() > 1 }
        };
        for &unit in &self.units {
            let (pins, (heard, staying)) = (kept_pins(tasks, files, unit), self.copies(cx, tasks, unit));
            if heard.is_empty() && !tasks.is_stopped() && has_result(&pins) {
                return self.restart_final_check();
            }
            if !pins.is_empty() {
                holders.insert(self.holders(tasks, unit));
                is_short |= staying.len() < cx.tuning.copies;
                has_single_result |= staying.len() < cx.tuning.copies && has_result(&pins) && may_have_copy(&staying);
                heard.into_iter().filter(|_| unit.is_some()).for_each(|host| held.entry(host).or_default().push(unit));
            }
        }
        let single_copy =
            has_single_result.then(|| self.refusal.clone().unwrap_or_else(|| "no other host takes work".into()));
        let holders = holders.into_iter().filter(|holders| !holders.is_empty()).map(<[_]>::to_vec).collect();
        (self.final_check, self.locations) = (FinalCheck::Syncing, FileLocations { holders, is_short, single_copy });
        self.order(cx, tasks, files, out, held, true);
        for host in std::mem::take(&mut self.log_writers) {
            if cx.view.host_count() > 1 && cx.view.may_answer(cx.now, host) {
                self.orders.insert(self.next_order, Order { host, units: Vec::new(), answers_due: 1 });
                out.send(cx, host, ToHost::CopyLogs(self.next_order));
                self.next_order += 1;
            }
        }
    }
}

pub fn is_going_for_good(host: &HostRecord) -> bool {
    host.is_temporary() && host.presence == Presence::Leaving
}

fn version(tasks: &TaskTable, unit: Unit) -> usize {
    unit.and_then(|task| tasks.record(task)).map_or(0, |record| record.attempts.len())
}

fn has_result(pins: &[Pin]) -> bool {
    pins.iter().any(|pin| pin.result)
}

/// The unit's files that need copies. Once all tasks have succeeded, only results do.
fn kept_pins(tasks: &TaskTable, files: &Files, unit: Unit) -> Vec<Pin> {
    let plan = tasks.plan();
    let pin = |file| Pin { job: files.catalog.key, file, result: plan.is_result(file) };
    let (pins, is_all_kept): (Vec<_>, _) = match unit {
        None => {
            let submitted = (0..plan.spec().files.len() as u32).map(FileId::submitted);
            (
                submitted
                    .filter(|&file| files.catalog.blob(file).is_some_and(|it| !it.is_nothing()))
                    .map(pin)
                    .collect(),
                true,
            )
        }
        Some(task) if tasks.phase(task).has_succeeded() => {
            let outputs = tasks.record(task).into_iter().flat_map(|record| (0..).zip(&record.outputs));
            let made =
                outputs.filter(|(_, blob)| !blob.is_nothing()).map(|(position, _)| FileId::output(task, position));
            (made.map(pin).collect(), tasks.step_of(task).has_unique_outputs())
        }
        Some(_) => return Vec::new(),
    };
    let is_handed_over = unit.and_then(|task| tasks.record(task)).is_some_and(|record| record.is_handed_over);
    let is_kept = |pin: &Pin| is_all_kept || (is_handed_over && files.catalog.is_wanted(pin.file));
    pins.into_iter().filter(|pin| pin.result || (is_kept(pin) && !tasks.is_complete())).collect()
}

fn kept_file(tasks: &TaskTable, files: &Files, pin: Pin, holders: &[HostId]) -> Option<InputFile> {
    let blob = match pin.file.producer() {
        Some(task) => *tasks.record(task)?.outputs.get(pin.file.position() as usize)?,
        None => files.catalog.blob(pin.file)?,
    };
    Some(InputFile { path: tasks.plan().file_path(pin.file), pin, blob, holders: holders.to_vec() })
}
