//! Stops, freezes, thaws and kills tasks, with all their descendants.

use std::time::{Duration, Instant};

use apollo_shared::ids::AttemptId;
use apollo_shared::record::Ending;
use rustc_hash::FxHashMap;
use rustix::process::{Pid, Signal, getsid, kill_process, kill_process_group};

use super::{LAST_WAIT, Stage, Supervisor, Task};
use crate::node::Footing;
use crate::reaper::census::Census;
use crate::reaper::tree::{self, Family};
use crate::reaper::{priority, uptime};

/// Between TERM and KILL.
const GRACE: Duration = Duration::from_secs(3);
/// More than one, for what was forked while the first went through.
const FREEZING_ROUNDS: usize = 3;

impl Supervisor {
    pub(super) fn stop(&mut self, chosen: impl Fn(&Task) -> bool, why: Ending) {
        let (mut orphans, mut roots) = (self.orphans(), Vec::new());
        for (mark, task) in self.tasks.iter_mut().filter(|(_, task)| task.stage == Stage::Running && chosen(task)) {
            if task.has_lapsed {
                task.kill(why.clone());
                self.needs_sweep = true;
                continue;
            }
            (task.stage, task.deadline, task.ending) =
                (Stage::Stopping, Some(Instant::now() + GRACE), Some(why.clone()));
            let _ = task.cgroup.as_ref().filter(|_| task.is_frozen).map(|cgroup| cgroup.freeze(false));
            roots.push(task.main);
            roots.extend(orphans.remove(&Some(*mark)).unwrap_or_default());
        }
        // A stopped process would not act on TERM.
        tree::signal_trees(roots, &[Signal::TERM, Signal::CONT]);
    }

    pub(super) fn preempt(&mut self, attempt: AttemptId) {
        let is_alive =
            |task: &&mut Task| task.attempt == attempt && matches!(task.stage, Stage::Running | Stage::Stopping);
        self.tasks.values_mut().filter(is_alive).for_each(|task| task.kill(Ending::Preempted));
        self.needs_sweep = true;
    }

    /// A freeze or a thaw is carried out by [`Self::enforce`].
    pub(super) fn control(&mut self, attempt: AttemptId, Footing { class, is_frozen }: Footing) {
        let Some((&mark, task)) =
            self.tasks.iter_mut().find(|(_, task)| task.attempt == attempt && task.stage == Stage::Running)
        else {
            return;
        };
        // Its timeout counts only the time that it may run.
        match (task.paused, is_frozen) {
            (None, true) => {
                task.paused = Some(task.deadline.take().map(|at| at.saturating_duration_since(Instant::now())))
            }
            (Some(left), false) => {
                (task.paused, task.deadline) = (None, left.and_then(|left| Instant::now().checked_add(left)))
            }
            _ => {}
        }
        if std::mem::replace(&mut task.class, class) != class {
            let uses_nice = task.cgroup.as_ref().is_none_or(|cgroup| cgroup.weigh(class, task.cpus).is_err());
            let main = task.main;
            let roots = [main].into_iter().chain(self.orphans().remove(&Some(mark)).unwrap_or_default()).collect();
            let census = Census::take(roots, self.most_processes, &Family::new(&self.children));
            priority::set(&census.sizes.iter().map(|&(_, pid)| pid).collect::<Vec<_>>(), class, uses_nice);
        }
    }

    /// Freezes, thaws or kills tasks, as the lease and the daemon's orders say.
    pub(super) fn enforce(&mut self) {
        let ((tenure, until), mut signalled) = (self.lease, Vec::new());
        let has_lapsed = uptime() >= until;
        for (&mark, task) in &mut self.tasks {
            match task.stage {
                Stage::Running if task.tenure.is_none_or(|own| own == tenure) => {
                    task.has_lapsed = has_lapsed && task.tenure.is_some();
                    let is_frozen = task.has_lapsed || task.paused.is_some();
                    if std::mem::replace(&mut task.is_frozen, is_frozen) != is_frozen
                        && task.cgroup.as_ref().is_none_or(|cgroup| cgroup.freeze(is_frozen).is_err())
                    {
                        signalled.push((mark, task.main, is_frozen));
                    }
                }
                Stage::Stopping if task.tenure.is_none_or(|own| own == tenure && !has_lapsed) => {}
                Stage::Running | Stage::Stopping => {
                    task.kill(Ending::Evicted);
                    self.needs_sweep = true;
                }
                Stage::Killing | Stage::GivenUp => {}
            }
        }
        for (freezes, signal, rounds) in [(true, Signal::STOP, FREEZING_ROUNDS), (false, Signal::CONT, 1)] {
            let chosen = || signalled.iter().filter(|task| task.2 == freezes);
            for _ in (0..rounds).take_while(|_| chosen().next().is_some()) {
                let (mut orphans, mut roots) = (self.orphans(), Vec::new());
                for &(mark, main, _) in chosen() {
                    let _ = kill_process_group(main, signal);
                    roots.extend([main].into_iter().chain(orphans.remove(&Some(mark)).unwrap_or_default()));
                }
                tree::signal_trees(roots, &[signal]);
            }
        }
    }

    /// Signals the tasks whose timeouts are as near as they asked.
    pub(super) fn warn(&mut self) {
        for task in self.tasks.values_mut() {
            let is_due = task.warn_at().is_some_and(|at| at <= Instant::now());
            let Some(warning) = task.warning.take_if(|_| is_due) else { continue };
            match Signal::from_named_raw(warning.signal) {
                Some(signal) if warning.is_for_shell => _ = kill_process(task.main, signal),
                Some(signal) => tree::signal_trees(tree::children(task.main), &[signal]),
                None => {}
            }
        }
    }

    pub(super) fn on_deadlines(&mut self) {
        let now = Instant::now();
        let is_due = |task: &Task| task.deadline.is_some_and(|at| at <= now);
        if self.tasks.values().any(is_due) {
            self.stop(is_due, Ending::TimedOut);
            for task in self.tasks.values_mut().filter(|task| is_due(task)) {
                let next = if task.stage == Stage::Stopping { Stage::Killing } else { Stage::GivenUp };
                (task.stage, task.deadline) = (next, Some(now + LAST_WAIT));
            }
            self.needs_sweep = true;
        }
    }

    /// The children that are no task's main process, by the mark of their task.
    pub(super) fn orphans(&self) -> FxHashMap<Option<u64>, Vec<Pid>> {
        let mains: FxHashMap<_, _> =
            self.tasks.iter().map(|(&mark, task)| (task.main, (mark, task.main_ended))).collect();
        let mut orphans = FxHashMap::<_, Vec<_>>::default();
        for pid in self.children.list().into_iter().filter(|pid| mains.get(pid).is_none_or(|&(_, ended)| ended)) {
            let by_session = getsid(Some(pid)).ok().and_then(|session| mains.get(&session)).map(|&(mark, _)| mark);
            let mark = by_session.or_else(|| self.marks.on(pid).filter(|mark| self.tasks.contains_key(mark)));
            orphans.entry(mark).or_default().push(pid);
        }
        orphans
    }

    /// Kills what is due to be killed, and ends the tasks of which nothing is left. Every living descendant leads back
    /// to one of our children, so a task with no main process and no orphan has none.
    pub(super) fn sweep(&mut self) {
        if !std::mem::take(&mut self.needs_sweep) {
            return;
        }
        let mut orphans = self.orphans();
        let (mut doomed, mut ended) = (Vec::new(), Vec::new());
        for (&mark, task) in self.tasks.iter().filter(|(_, task)| task.stage != Stage::Running) {
            let mut left = orphans.remove(&Some(mark)).unwrap_or_default();
            left.extend((!task.main_ended).then_some(task.main));
            if left.is_empty() || task.stage == Stage::GivenUp {
                ended.push(mark);
            } else if task.stage == Stage::Killing {
                task.cgroup.iter().for_each(|cgroup| cgroup.kill());
                // The group goes in one stroke, however fast it forks. Its number is not reused while it has members.
                if left.iter().any(|&pid| getsid(Some(pid)) == Ok(task.main)) {
                    let _ = kill_process_group(task.main, Signal::KILL);
                }
                doomed.extend(left);
            }
        }
        // Without marks, an orphan in a session of its own could be any running task's.
        if tree::can_mark() || ended.len() == self.tasks.len() {
            doomed.extend(orphans.remove(&None).unwrap_or_default());
        }
        tree::signal_trees(doomed, &[Signal::KILL]);
        ended.into_iter().for_each(|mark| self.finish(mark));
    }
}
