//! The reaper's line to its daemon: orders, the time without a daemon, and the next daemon's arrival.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use apollo_shared::codec::REAPER;
use apollo_shared::model::ids::{AttemptId, LeaseGeneration};
use apollo_shared::model::time::Micros;
use apollo_shared::transport::{frame_as, take_frame};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::net::SendFlags;

use super::watch::Monitor;
use super::{DAEMON, LISTENER, Supervisor, Task};
use crate::clock::uptime;
use crate::runner::reaper::protocol::{Desired, End, Event, Kept, Order, Settings};
use crate::runner::{RunMode, Signal};
use crate::store::home::REAPER_SOCKET;

/// While there is no daemon, or a task has a stdin, the reaper looks this often whether their time is up.
pub(super) const LOOK_GAP: Duration = Duration::from_secs(1);

/// The socket on which daemons reach the reaper.
pub(super) struct Door {
    listener: UnixListener,
    inode: Option<u64>,
}

fn socket_inode(settings: &Settings) -> Option<u64> {
    fs::metadata(Path::new(&settings.home).join(REAPER_SOCKET)).ok().map(|meta| meta.ino())
}

impl Door {
    /// Lets in the daemon that has started the reaper, and reads its settings.
    pub fn open(listener: UnixListener) -> io::Result<(Self, UnixStream, Settings)> {
        let (mut daemon, mut bytes) = (listener.accept()?.0, vec![0; size_of::<u32>()]);
        listener.set_nonblocking(true)?;
        daemon.read_exact(&mut bytes)?;
        let length = bytes.first_chunk().map_or(0, |&header| u32::from_le_bytes(header));
        (&mut daemon).take(length.into()).read_to_end(&mut bytes)?;
        match take_frame(REAPER, &mut bytes.as_slice()).map_err(io::Error::other)? {
            Some(Order::Attach(settings)) => Ok((Self { listener, inode: socket_inode(&settings) }, daemon, settings)),
            _ => Err(io::Error::other("the daemon gave no settings")),
        }
    }
}

impl Task {
    pub(super) fn kept(&self, end: Option<End>) -> Kept {
        let now = uptime();
        Kept {
            attempt: self.attempt,
            record: self.record.clone(),
            collected: None,
            age: now - self.started,
            frozen_for: self.paused_for + self.paused.map_or(Micros::ZERO, |pause| now - pause.since),
            mode: RunMode { class: self.class, is_frozen: self.paused.is_some() },
            end,
            is_end_known: false,
        }
    }
}

impl Supervisor {
    /// Whether there is a daemon to serve, or anything to keep for one.
    pub(super) fn is_needed(&self) -> bool {
        !self.tasks.is_empty() || (self.door.is_some() && (self.daemon.is_some() || !self.ended.is_empty()))
    }

    pub(super) fn on_orders(&mut self) {
        let Some(daemon) = &mut self.daemon else { return };
        let Ok(read @ 1..) = daemon.read(&mut self.buffer) else { return self.on_daemon_gone() };
        self.received.extend(&self.buffer[..read]);
        let mut received = std::mem::take(&mut self.received);
        let mut rest = received.as_slice();
        loop {
            match take_frame(REAPER, &mut rest) {
                Ok(Some(order)) => self.obey(order),
                Ok(None) => break,
                // A daemon that speaks another version cannot adopt the tasks, and waits for them to be gone.
                Err(_) => {
                    self.close();
                    return self.on_daemon_gone();
                }
            }
        }
        received.drain(..received.len() - rest.len());
        self.received = received;
    }

    pub(super) fn task_of(&mut self, attempt: AttemptId) -> Option<&mut Task> {
        self.tasks.values_mut().find(|task| task.attempt == attempt)
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Attach(settings) => self.attach(settings),
            Order::Close => self.close(),
            Order::Launch(attempt, launch, record) => self.launch(attempt, launch, record),
            Order::Watch(attempt) => {
                let Some(task) = self.task_of(attempt) else { return };
                // The daemon may have read the log already, while this order was on its way.
                task.watched = !std::mem::take(&mut task.has_untold_output);
                if !task.watched {
                    self.tell(&Event::Wrote(attempt));
                }
            }
            Order::Lease(lease_generation, until) => {
                self.lease = self.lease.max((lease_generation, until));
                self.enforce();
            }
            Order::Extend(attempt, lease_generation) => {
                let own = self.task_of(attempt).and_then(|task| task.launch.lease_generation.as_mut());
                own.into_iter().for_each(|own| *own = lease_generation);
            }
            Order::DiskBudget(budget) => self.disk_budget = budget,
            Order::Control(attempt, Desired::Run(mode)) => self.control(attempt, mode),
            Order::Control(attempt, Desired::End(Signal::Stop)) => self.cancel(attempt),
            Order::Control(attempt, Desired::End(Signal::Preempt)) => self.preempt(attempt),
            Order::Nudge(attempt, nudge) => self.nudge(attempt, nudge),
            Order::Feed(attempt, feed) => {
                let Some(stdin) = self.task_of(attempt).and_then(|task| task.feed.as_mut()) else { return };
                stdin.offer(&feed);
                let fed = stdin.progress();
                self.tell(&Event::Fed(attempt, fed));
            }
            Order::Collected(attempt, result) => {
                self.ended.entry(attempt).and_modify(|kept| kept.collected = Some(result));
            }
            Order::Forget(attempts) => attempts.iter().for_each(|attempt| _ = self.ended.remove(attempt)),
        }
    }

    /// Reports an attempt's end, and keeps it until the daemon says that it is recorded.
    pub(super) fn on_end(&mut self, mut kept: Kept) {
        if let Some(end) = kept.end.clone() {
            self.tell(&Event::Ended(kept.attempt, end));
        }
        kept.is_end_known = self.daemon.is_some();
        self.ended.insert(kept.attempt, kept);
    }

    fn on_daemon_gone(&mut self) {
        let Some(daemon) = self.daemon.take() else { return };
        let _ = epoll::delete(&self.poller, &daemon);
        (self.received, self.unsent) = Default::default();
        self.unattended_since = uptime();
        // Whoever reads the daemon's stderr to its end must not be kept waiting by the reaper.
        let _ = File::options().write(true).open("/dev/null").map(rustix::stdio::dup2_stderr);
        if let Some(door) = &self.door
            && epoll::add(&self.poller, &door.listener, EventData::new_u64(LISTENER), EventFlags::IN).is_err()
        {
            self.close();
        }
    }

    /// The next daemon is let in only now, when all orders of the last one have been read.
    pub(super) fn on_knock(&mut self) {
        let Some(Door { listener, .. }) = &self.door else { return };
        if let Ok((daemon, _)) = listener.accept()
            && epoll::add(&self.poller, &daemon, EventData::new_u64(DAEMON), EventFlags::IN).is_ok()
        {
            let _ = epoll::delete(&self.poller, listener);
            self.caller = Some(daemon);
        }
    }

    /// Takes the daemon that was let in for the present one, once it has something to say.
    pub(super) fn greet_caller(&mut self) {
        if let Some(caller) = self.caller.take() {
            self.daemon = Some(caller);
        }
    }

    fn attach(&mut self, settings: Settings) {
        if self.door.is_none() {
            return self.on_daemon_gone();
        }
        // The new daemon's join ends the lease generation, which tells managers that these tasks have stopped running.
        let never = LeaseGeneration(0);
        self.lease = (never, Micros::ZERO);
        for task in self.tasks.values_mut() {
            task.launch.lease_generation = task.launch.lease_generation.and(Some(never));
        }
        self.enforce();
        self.spawner.configure(&settings);
        // The reaper may start tasks only under the cgroup that it is in itself, wherever the new daemon is.
        let cgroup = self.settings.cgroup.take();
        (self.monitor, self.settings) = (Monitor::new(settings.detected), Settings { cgroup, ..settings });
        let running = Vec::from_iter(self.tasks.values().map(|task| task.kept(None)));
        let ended = Vec::from_iter(self.ended.values().cloned());
        running.into_iter().chain(ended).for_each(|kept| self.tell(&Event::Kept(Box::new(kept))));
        self.ended.values_mut().for_each(|kept| kept.is_end_known = true);
        self.tell(&Event::AllKept);
    }

    /// Stops all tasks, and lets no other daemon in. The reaper exits once the tasks are gone.
    fn close(&mut self) {
        if self.shut_door() {
            self.stop_all();
        }
    }

    /// False if it was shut already.
    pub(super) fn shut_door(&mut self) -> bool {
        let Some(door) = self.door.take() else { return false };
        let _ = epoll::delete(&self.poller, &door.listener);
        if socket_inode(&self.settings) == door.inode {
            let _ = fs::remove_file(Path::new(&self.settings.home).join(REAPER_SOCKET));
        }
        true
    }

    /// How long until the tasks have gone without a daemon for as long as they may. `None` while there is one.
    pub(super) fn time_unattended_left(&self) -> Option<Micros> {
        let is_unattended = self.daemon.is_none() && self.door.is_some();
        is_unattended.then(|| self.settings.unattended_for - (uptime() - self.unattended_since))
    }

    /// Stops the tasks if no daemon has come in time, or none can come because the home has been removed.
    pub(super) fn look_at_attendance(&mut self) {
        let is_removed = || self.door.as_ref().is_some_and(|door| socket_inode(&self.settings) != door.inode);
        if self.time_unattended_left().is_some_and(|left| left == Micros::ZERO || is_removed()) {
            self.close();
        }
    }

    pub(super) fn tell(&mut self, event: &Event) {
        // An event is no larger than the orders that it comes from, which have fitted in frames.
        if self.daemon.is_some() {
            let _ = frame_as(REAPER, event, &mut self.unsent);
        }
    }

    /// Never blocks, because a daemon that hangs must not keep its tasks from being frozen.
    pub(super) fn send(&mut self) {
        let Some(daemon) = self.daemon.as_ref().filter(|_| !self.unsent.is_empty()) else { return };
        match rustix::net::send(daemon, &self.unsent, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
            Ok(sent) => _ = self.unsent.drain(..sent),
            Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR) => {}
            // The daemon is gone, but its last orders may still be unread.
            Err(_) => self.unsent.clear(),
        }
    }
}
