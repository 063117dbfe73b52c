//! What a daemon leaves with its reaper of each attempt, and how the next daemon takes the attempt up from that.
//!
//! The records are in the format [`REAPER`], since the next daemon may be of a later build.

use std::ffi::OsString;
use std::sync::Arc;

use apollo_shared::codec::{MAX_FRAME, REAPER};
use apollo_shared::model::estimate::Estimate;
use apollo_shared::model::files::{Blob, Pin, UndeclaredFile};
use apollo_shared::model::ids::{HostKey, JobKey, TaskId};
use apollo_shared::model::named::{Named, NamedResource, Units};
use apollo_shared::model::resources::{Bytes, MilliCpus, Resources};
use apollo_shared::stored::record::{Checkpoint, DispatchInfo, Ending, Remains, Usage};
use apollo_shared::wire::peer::message::{Dispatch, Exit, GangPlace, OutputFile, Work};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::ProcessRunner;
use super::replicas::{Prober, Replica};
use crate::runner::reaper::protocol::{Desired, Kept, Order};
use crate::runner::sandbox::{Sandbox, SavedSandbox};
use crate::runner::{Finished, Queued, Running, Signal, Survivor, checkpoint};
use apollo_shared::model::program::SoftwareId;

/// A larger record is not kept, and its attempt runs again after a restart. Only a sandbox with no declared outputs, and
/// some 100,000 input files, has one.
const LARGEST_RECORD: usize = MAX_FRAME / 4;

/// An attempt at its launch.
#[derive(Serialize, Deserialize)]
pub(crate) struct Launched {
    /// A home that has joined another cluster since has a new key, and there the attempt's id means something else.
    host: HostKey,
    job: JobKey,
    task: TaskId,
    name: String,
    info: DispatchInfo,
    cpus: MilliCpus,
    mem: Bytes,
    /// By name, since the next daemon may number its resources otherwise.
    named: Vec<(String, Units)>,
    granted: Vec<NamedResource>,
    runtime: Estimate,
    queued: Queued,
    is_exclusive: bool,
    has_stdin: bool,
    has_checkpoint: bool,
    /// Each output's path and pin, and whether it is a directory.
    outputs: Vec<(String, Pin, bool)>,
    keeps_undeclared: bool,
    sandbox: Option<SavedSandbox>,
    toolchain: Option<u64>,
    files: Vec<OsString>,
    software: Option<SoftwareId>,
    prober: Option<Prober>,
    /// Its rank in its gang, and the gang's size.
    gang: Option<(u32, u32)>,
}

/// An attempt once its outputs are in the store.
#[derive(Serialize, Deserialize)]
pub(crate) struct Collected {
    ending: Ending,
    usage: Usage,
    outputs: Vec<Blob>,
    undeclared: Vec<UndeclaredFile>,
    toolchain: Option<u64>,
    checkpoint: Option<Checkpoint>,
    remains: Option<Box<Remains>>,
}

fn encode(record: &impl Serialize) -> ByteBuf {
    Some(REAPER.encode(record)).filter(|bytes| bytes.len() <= LARGEST_RECORD).unwrap_or_default().into()
}

pub(super) fn collected(exit: &Exit) -> ByteBuf {
    let Exit { ending, usage, outputs, undeclared, toolchain, checkpoint, remains, .. } = exit.clone();
    encode(&Collected { ending, usage, outputs, undeclared, toolchain, checkpoint, remains })
}

impl ProcessRunner {
    /// The record of an attempt that has been `prepared`.
    pub(super) fn launched(
        &self,
        dispatch: &Dispatch,
        granted: &[NamedResource],
        queued: Queued,
        prepared: &Finished,
    ) -> ByteBuf {
        let (work, amounts) = (&dispatch.work, self.host.stocks.iter().zip(dispatch.need.named.0));
        encode(&Launched {
            host: self.host.key,
            job: work.key,
            task: dispatch.task,
            name: work.task.clone(),
            info: dispatch.info,
            cpus: dispatch.need.cpus,
            mem: dispatch.need.mem,
            named: amounts.filter(|(_, need)| need.0 > 0).map(|(stock, need)| (stock.name.clone(), need)).collect(),
            granted: granted.into(),
            runtime: dispatch.runtime,
            queued,
            is_exclusive: work.is_exclusive,
            has_stdin: work.has_stdin,
            has_checkpoint: work.has_checkpoint,
            outputs: work.outputs.iter().map(|output| (output.path.clone(), output.pin, output.directory)).collect(),
            keeps_undeclared: work.keeps_undeclared,
            sandbox: prepared.sandbox.as_ref().map(Sandbox::save),
            toolchain: prepared.exit.toolchain,
            files: prepared.files.iter().map(Into::into).collect(),
            software: work.program.software,
            gang: work.gang.as_ref().map(|gang| (gang.rank, gang.size)),
            prober: work.replica.as_ref().and_then(|_| self.with_replica(dispatch.attempt, |it| it.prober.clone())),
        })
    }

    /// Takes up one attempt of an earlier daemon. One that cannot be taken up is killed, and its manager runs it again.
    pub(super) fn take_up(self: &Arc<Self>, kept: Kept) -> Option<(Survivor, Running)> {
        let Kept { attempt, record, collected, age, frozen_for, mode, end, is_end_known } = kept;
        let Some(launched) =
            REAPER.decode::<Launched>(&record).ok().filter(|it| it.host == self.host.key && !attempt.is_worker())
        else {
            self.order_soon(Order::Control(attempt, Desired::End(Signal::Preempt)));
            self.order_soon(Order::Forget(vec![attempt]));
            return None;
        };
        let Launched { task, info, runtime, is_exclusive, has_stdin, keeps_undeclared, granted, queued, .. } = launched;
        let amount_of = |name: &str| launched.named.iter().find(|(own, _)| own == name).map_or(Units(0), |own| own.1);
        let named = Named::of(self.host.stocks.iter().map(|stock| amount_of(&stock.name)));
        let outputs = launched.outputs.into_iter().map(|(path, pin, directory)| OutputFile { path, pin, directory });
        let work = Work {
            key: launched.job,
            task: launched.name,
            outputs: outputs.collect(),
            is_exclusive,
            has_stdin,
            has_checkpoint: launched.has_checkpoint,
            keeps_undeclared,
            gang: launched.gang.map(|(rank, size)| Box::new(GangPlace { rank, size, agents: Vec::new() })),
            replica: launched.prober.as_ref().map(Prober::order),
            ..Work::default()
        };
        let need = Resources { cpus: launched.cpus, mem: launched.mem, named };
        let dispatch = Arc::new(Dispatch { attempt, task, need, runtime, info, work, ..Dispatch::default() });
        let mut finished = Finished {
            exit: Box::new(Exit { toolchain: launched.toolchain, ..Ending::Lost.into() }),
            sandbox: launched.sandbox.filter(|_| collected.is_none()).map(|saved| Sandbox::reopen(saved, is_end_known)),
            files: launched.files.into_iter().map(Into::into).collect(),
        };
        let mut survivor = Survivor { dispatch, granted, queued, age, frozen_for, mode, exit: None };
        let watched = self.watch_over(&survivor.dispatch, mode, true);
        self.active.lock().entry(attempt).and_modify(|active| {
            active.software = launched.software.and_then(|id| self.shelf.get(id));
            active.replica =
                launched.prober.map(|prober| Box::new(Replica { prober, is_ready: None, is_adopted: true }));
        });
        let Some(end) = end else {
            return Some((survivor, Box::pin(self.clone().supervise(attempt, watched, finished))));
        };
        let checkpoint = self.conclude(attempt, end, &mut finished.exit);
        let checkpoint = checkpoint.filter(|_| collected.is_none() && checkpoint::dir_of(&self.stem(attempt)).exists());
        if let Some(bytes) = collected {
            *finished.exit = REAPER.decode(&bytes).map_or(Ending::Lost.into(), |collected| {
                let Collected { ending, usage, outputs, undeclared, toolchain, checkpoint, remains } = collected;
                Exit {
                    ending,
                    usage,
                    outputs,
                    undeclared,
                    toolchain,
                    checkpoint,
                    remains,
                    absent: Vec::new(),
                    listing: None,
                    calls: Vec::new(),
                }
            });
        }
        survivor.exit = (finished.sandbox.is_none() && checkpoint.is_none()).then(|| finished.exit.clone());
        let runner = self.clone();
        let closing = async move {
            runner.last_checkpoint(attempt, checkpoint, &mut finished.exit).await;
            Some(finished)
        };
        Some((survivor, Box::pin(closing)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runner::reaper::protocol::Event;

    /// Never change the snapshot of a version that has been released: reapers of that version outlive an upgrade.
    #[test]
    fn all_that_a_daemon_and_its_reaper_exchange_has_the_layout_of_its_version() {
        let layout = crate::schema::describe::<(Order, Event, Launched, Collected)>();
        insta::assert_snapshot!(format!("reaper-protocol-{}", REAPER.version), layout, "");
    }
}
