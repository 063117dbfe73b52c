//! Carries out the node's orders about attempts. It gives each attempt to a [`Runner`], and tells the node how it ended.

mod calls;
mod disk;

use std::sync::Arc;

use apollo_shared::model::named::NamedResource;
use apollo_shared::stored::record::Ending;
use apollo_shared::wire::peer::message::{Dispatch, Exit};
use tokio::task::spawn_blocking;

pub(super) use self::calls::CallRunner;
use self::disk::DiskWatch;
use super::handle::NodeHandle;
use crate::node::Input;
use crate::runner::{Finished, Queued, Runner, Running, Survivor};
use crate::store::foreign;
use crate::store::home::Home;

pub(super) struct Executor {
    processes: Arc<dyn Runner>,
    builtins: Arc<dyn Runner>,
    pub calls: Arc<CallRunner>,
    disk: Arc<DiskWatch>,
    node: NodeHandle,
    /// Each attempt holds a reference to this until the node has been told of its end.
    unreported: Arc<()>,
}

impl Executor {
    pub fn new(
        processes: Arc<dyn Runner>,
        builtins: Arc<dyn Runner>,
        calls: Arc<CallRunner>,
        home: &Home,
        node: NodeHandle,
    ) -> Self {
        Self {
            processes,
            builtins,
            calls,
            disk: DiskWatch::start(home.work(), node.clone()),
            node,
            unreported: Arc::new(()),
        }
    }

    /// An order about an attempt goes to every runner, and those that do not have the attempt ignore it.
    pub fn runners(&self) -> impl Iterator<Item = &dyn Runner> {
        [&*self.processes, &*self.builtins, &*self.calls].into_iter()
    }

    pub fn start(&self, dispatch: Arc<Dispatch>, granted: Vec<NamedResource>, queued: Queued) {
        let runner = match &dispatch.work {
            work if work.run.is_some() => self.calls.clone(),
            work if work.builtin.is_some() => self.builtins.clone(),
            _ => self.processes.clone(),
        };
        let running = runner.clone().start(dispatch.clone(), granted.clone(), queued);
        if !granted.is_empty() {
            self.calls.give_up_devices(&granted);
        }
        self.follow(runner, dispatch, running);
    }

    /// Takes up the attempts that have outlived the last daemon. The node must be told of them before anything else runs.
    pub fn adopt(&self) -> Vec<Survivor> {
        let mut survivors = Vec::new();
        for runner in [&self.processes, &self.builtins] {
            for (survivor, running) in runner.clone().adopt() {
                self.follow(runner.clone(), survivor.dispatch.clone(), running);
                survivors.push(survivor);
            }
        }
        survivors
    }

    /// For a restart: true once every attempt that is left could be adopted by the next daemon as it is.
    pub fn detach(&self) -> bool {
        self.runners().map(Runner::detach).sum::<usize>() >= Arc::strong_count(&self.unreported) - 1
    }

    fn follow(&self, runner: Arc<dyn Runner>, dispatch: Arc<Dispatch>, running: Running) {
        let (attempt, is_builtin) = (dispatch.attempt, dispatch.work.builtin.is_some());
        let (disk, node, unreported) = (self.disk.clone(), self.node.clone(), self.unreported.clone());
        // The node must hear of a full disk before it hears of the exit, or it would start the next attempt on that disk.
        let suspects_disk =
            move |exit: &Exit| !is_builtin && matches!(exit.ending, Ending::Broken(_)) && exit.absent.is_empty();
        tokio::spawn(async move {
            let Some(Finished { mut exit, sandbox, files }) = running.await else { return };
            let has_files = !files.is_empty();
            let remove_files = move || crate::runner::remove_files(&files);
            if let Some(mut sandbox) = sandbox {
                foreign::spawn(move || {
                    runner.collect(&dispatch, &mut sandbox, &mut exit);
                    if suspects_disk(&exit) {
                        disk.look(true);
                    }
                    node.tell_from_thread(Input::Exited(attempt, exit));
                    drop(unreported);
                    sandbox.remove();
                    remove_files();
                });
            } else {
                if suspects_disk(&exit) {
                    let _ = spawn_blocking(move || disk.look(true)).await;
                }
                node.tell(Input::Exited(attempt, exit)).await;
                if has_files {
                    spawn_blocking(remove_files);
                }
            }
        });
    }
}
