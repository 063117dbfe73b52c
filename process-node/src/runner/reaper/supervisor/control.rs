//! Stops, freezes, thaws and kills tasks, with all their descendants.

use std::time::{Duration, Instant};

use apollo_shared::model::ids::AttemptId;
use apollo_shared::stored::record::Ending;
use apollo_shared::wire::client::running::{Nudge, Reach};
use rustc_hash::FxHashMap;
use rustix::process::{Signal, getsid, kill_process, kill_process_group};

use super::linger::Linger;
use super::{LAST_WAIT, Orphans, Pause, Phase, Supervisor, Task};
use crate::clock::uptime;
use crate::runner::RunMode;
use crate::runner::reaper::priority;
use crate::runner::reaper::procfs::ProcessScan;
use crate::runner::reaper::tree::{self, Family};

/// The time between SIGTERM and SIGKILL, unless the launch gives another.
const GRACE: Duration = Duration::from_secs(3);
/// SIGSTOP is sent in several rounds, to catch processes that were forked during an earlier round.
const FREEZING_ROUNDS: usize = 3;

impl Task {
    fn signal(&self, signal: i32, reach: Reach, orphans: &mut Orphans) {
        let Some(signal) = Signal::from_named_raw(signal) else { return };
        let chosen = match reach {
            Reach::Shell => self.roots(&mut Orphans::default()),
            Reach::Steps => tree::in_steps(self.roots(orphans)),
            Reach::All => return tree::signal_trees(self.roots(orphans), &[signal]),
        };
        chosen.into_iter().for_each(|pid| _ = kill_process(pid, signal));
    }
}

impl Supervisor {
    fn stop(&mut self, chosen: impl Fn(&Task) -> bool, why: Ending) {
        let (mut orphans, mut roots) = (self.orphans(), Vec::new());
        for task in self.tasks.values_mut().filter(|task| task.phase == Phase::Running && chosen(task)) {
            if task.has_lapsed {
                task.kill(why.clone());
                self.needs_sweep = true;
                continue;
            }
            let grace = if why == Ending::Preempted { task.launch.preemption_grace } else { task.launch.grace };
            let grace = grace.map_or(GRACE, Duration::from);
            (task.phase, task.deadline, task.ending) =
                (Phase::Stopping, Instant::now().checked_add(grace), Some(why.clone()));
            let _ = task.cgroup.as_ref().filter(|_| task.is_frozen).map(|cgroup| cgroup.freeze(false));
            roots.extend(task.roots(&mut orphans));
        }
        // SIGCONT follows, since a stopped process would not act on SIGTERM.
        tree::signal_trees(roots, &[Signal::TERM, Signal::CONT]);
    }

    pub(super) fn cancel(&mut self, attempt: AttemptId) {
        self.stop(|task| task.attempt == attempt, Ending::Cancelled);
    }

    pub(super) fn evict_all(&mut self) {
        self.stop(|_| true, Ending::Evicted);
    }

    /// Stops every task. None gets more than the default grace period, since the next daemon waits for them all.
    pub(super) fn stop_all(&mut self) {
        self.stop(|_| true, Ending::Lost);
        let latest = Instant::now() + GRACE;
        for task in self.tasks.values_mut().filter(|task| task.phase == Phase::Stopping) {
            task.deadline = Some(task.deadline.map_or(latest, |deadline| deadline.min(latest)));
        }
    }

    pub(super) fn preempt(&mut self, attempt: AttemptId) {
        let is_alive =
            |task: &&mut Task| task.attempt == attempt && matches!(task.phase, Phase::Running | Phase::Stopping);
        let mut chosen = self.tasks.values_mut().filter(is_alive);
        match chosen.next() {
            Some(task) if task.phase == Phase::Running && task.launch.preemption_grace.is_some() => {
                self.stop(|task| task.attempt == attempt, Ending::Preempted)
            }
            Some(task) => task.kill(Ending::Preempted),
            None => {}
        }
        self.needs_sweep = true;
    }

    /// Changes a task's class, and notes whether it is to be frozen. [`Self::enforce`] does the freezing and thawing.
    pub(super) fn control(&mut self, attempt: AttemptId, RunMode { class, is_frozen }: RunMode) {
        let mut running = self.tasks.iter_mut().filter(|(_, task)| task.phase == Phase::Running);
        let Some((&mark, task)) = running.find(|(_, task)| task.attempt == attempt) else { return };
        // The timeout does not run while the task is frozen.
        match (task.paused, is_frozen) {
            (None, true) => {
                let left = task.deadline.take().map(|at| at.saturating_duration_since(Instant::now()));
                task.paused = Some(Pause { since: uptime(), left });
            }
            (Some(Pause { since, left }), false) => {
                task.paused_for += uptime() - since;
                (task.paused, task.deadline) = (None, left.and_then(|left| Instant::now().checked_add(left)))
            }
            _ => {}
        }
        if std::mem::replace(&mut task.class, class) != class {
            self.spawner.await_exec(task.main);
            let uses_nice = task.cgroup.as_ref().is_none_or(|cgroup| cgroup.weigh(class, task.launch.cpus).is_err());
            let roots = self.tasks[&mark].roots(&mut self.orphans());
            let scan = ProcessScan::take(roots, self.settings.most_processes, &Family::new(&self.children));
            let own = scan.sizes.iter().map(|&(_, pid)| pid).filter(|&pid| !self.spawner.is_starting(pid));
            priority::set(&Vec::from_iter(own), class, uses_nice);
        }
    }

    /// Freezes, thaws or kills tasks, as the lease and the daemon's orders say.
    pub(super) fn enforce(&mut self) {
        let ((lease_generation, until), mut signalled) = (self.lease, Vec::new());
        let has_lapsed = uptime() >= until;
        for (&mark, task) in &mut self.tasks {
            let leased = task.launch.lease_generation;
            match task.phase {
                Phase::Running => {
                    task.has_lapsed = leased.is_some_and(|own| has_lapsed || own != lease_generation);
                    let is_frozen = task.has_lapsed || task.paused.is_some();
                    if is_frozen {
                        self.spawner.await_exec(task.main);
                    }
                    if std::mem::replace(&mut task.is_frozen, is_frozen) != is_frozen
                        && task.cgroup.as_ref().is_none_or(|cgroup| cgroup.freeze(is_frozen).is_err())
                    {
                        signalled.push((mark, is_frozen));
                    }
                }
                Phase::Stopping if leased.is_none_or(|own| own == lease_generation && !has_lapsed) => {}
                Phase::Stopping => {
                    task.kill(Ending::Evicted);
                    self.needs_sweep = true;
                }
                Phase::Killing | Phase::GivenUp => {}
            }
        }
        for (freezes, signal, rounds) in [(true, Signal::STOP, FREEZING_ROUNDS), (false, Signal::CONT, 1)] {
            let chosen = || signalled.iter().filter(|task| task.1 == freezes);
            for _ in (0..rounds).take_while(|_| chosen().next().is_some()) {
                let (mut orphans, mut roots) = (self.orphans(), Vec::new());
                for &(mark, _) in chosen() {
                    let task = &self.tasks[&mark];
                    if task.exit.is_none() {
                        let _ = kill_process_group(task.main, signal);
                    }
                    roots.extend(task.roots(&mut orphans));
                }
                tree::signal_trees(roots, &[signal]);
            }
        }
    }

    /// Sends the warning signal to each task whose timeout is as near as it asked.
    pub(super) fn warn(&mut self) {
        let is_due = |task: &Task| task.warn_at().is_some_and(|at| at <= Instant::now());
        if !self.tasks.values().any(is_due) {
            return;
        }
        let mut orphans = self.orphans();
        for task in self.tasks.values_mut().filter(|task| is_due(task)) {
            let Some(warning) = task.warning.take() else { continue };
            task.signal(warning.signal, if warning.is_for_shell { Reach::Shell } else { Reach::Steps }, &mut orphans);
        }
    }

    pub(super) fn nudge(&mut self, attempt: AttemptId, nudge: Nudge) {
        let mut orphans = self.orphans();
        let Some(task) = self.task_of(attempt).filter(|task| task.phase == Phase::Running) else { return };
        match nudge {
            Nudge::Signal(signal, reach) => task.signal(signal, reach, &mut orphans),
            Nudge::Requeue => self.stop(|task| task.attempt == attempt, Ending::Requeued),
            Nudge::Timeout(timeout) => {
                let progress = task.paused.map_or_else(uptime, |pause| pause.since) - task.started - task.paused_for;
                let left = timeout.map(|timeout| Duration::from(timeout - progress));
                match &mut task.paused {
                    Some(pause) => pause.left = left,
                    None => task.deadline = left.and_then(|left| Instant::now().checked_add(left)),
                }
            }
        }
    }

    pub(super) fn on_deadlines(&mut self) {
        let now = Instant::now();
        let is_due = |task: &Task| task.deadline.is_some_and(|at| at <= now);
        if self.tasks.values().any(is_due) {
            self.stop(is_due, Ending::TimedOut);
            for task in self.tasks.values_mut().filter(|task| is_due(task)) {
                let next = if task.phase == Phase::Stopping { Phase::Killing } else { Phase::GivenUp };
                (task.phase, task.deadline) = (next, Some(now + LAST_WAIT));
            }
            self.needs_sweep = true;
        }
    }

    pub(super) fn orphans(&self) -> Orphans {
        let mains: FxHashMap<_, _> =
            self.tasks.iter().map(|(&mark, task)| (task.main, (mark, task.exit.is_some()))).collect();
        let mut orphans = Orphans::default();
        for pid in self.children.list().into_iter().filter(|pid| mains.get(pid).is_none_or(|&(_, ended)| ended)) {
            let by_session = getsid(Some(pid)).ok().and_then(|session| mains.get(&session)).map(|&(mark, _)| mark);
            let mark = by_session.or_else(|| self.marks.on(pid).filter(|mark| self.tasks.contains_key(mark)));
            orphans.entry(mark).or_default().push(pid);
        }
        orphans
    }

    /// Kills what is due to be killed, and finishes the tasks that have no process left. Every live process of a task
    /// descends from a child of the reaper, so a task with no main process and no orphan has none.
    pub(super) fn sweep(&mut self) {
        if !std::mem::take(&mut self.needs_sweep) {
            return;
        }
        let mut orphans = self.orphans();
        let (mut to_kill, mut ended) = (Vec::new(), Vec::new());
        for task in self.tasks.values_mut().filter(|task| task.phase != Phase::Running || task.exit.is_some()) {
            let left = task.roots(&mut orphans);
            if left.is_empty() || task.phase == Phase::GivenUp {
                ended.push(task.mark);
            } else if task.phase == Phase::Running && task.linger.is_none() {
                task.linger = Some(Box::new(Linger::new()));
            } else if task.phase == Phase::Killing {
                task.cgroup.iter().for_each(|cgroup| cgroup.kill());
                // Signalling the group kills it at once, however fast it forks. Its id is not reused while it has members.
                if left.iter().any(|&pid| getsid(Some(pid)) == Ok(task.main)) {
                    let _ = kill_process_group(task.main, Signal::KILL);
                }
                to_kill.extend(left);
            }
        }
        // Without marks, an orphan in a session of its own could belong to any running task, so it stays until all have
        // ended.
        if tree::can_mark() || ended.len() == self.tasks.len() {
            to_kill.extend(orphans.remove(&None).unwrap_or_default());
        }
        tree::signal_trees(to_kill, &[Signal::KILL]);
        ended.into_iter().for_each(|mark| self.finish(mark));
    }
}
