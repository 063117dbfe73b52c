//! What can happen in a run with faults.

use std::sync::Arc;

use apollo_process_node::node::{Input, Sender};
use apollo_shared::model::ids::{AttemptId, HostId};
use apollo_shared::model::time::Moment;
use apollo_shared::stored::record::{Batch, Command};
use apollo_shared::wire::calls::Event as Heard;
use apollo_shared::wire::peer::lease::Renewal;
use apollo_shared::wire::peer::message::{Dispatch, Keep, Packet};

use super::script::Fault;

pub(super) enum Event {
    Fault(Fault),
    /// A user submits the script's job of this number.
    Submit(usize),
    Packet(HostId, Packet),
    /// On this machine, and void unless that is still in this [life](super::machine::Machine::life).
    Local(usize, u32, Local),
    /// A call reaches the ledger, from this machine in this life.
    Call(usize, u32, Call),
    Executor(Act),
    ControllerTick,
    /// The faults are over, and it is time to see whether the cluster has converged.
    Healed,
}

/// What reaches the executor's client, with the number of the line that it comes on.
pub(super) enum Act {
    Tick,
    Events(u32, Vec<Heard>),
    HangUp(u32),
}

pub(super) enum Local {
    Input(Input),
    /// From the ledger's feed, with when the ledger sent them.
    Feed(Moment, Vec<Input>),
    Alarm,
    /// The daemon joins the cluster and opens the ledger's feed, if it has yet to.
    Poll,
    Fetch(Arc<Dispatch>),
    Keep(Sender, Arc<Keep>),
    /// The reaper has something to do, even if the daemon is paused or gone.
    Reap,
    /// The call that a run is at.
    CallEnded(AttemptId),
    /// The daemon stores the attempt's checkpoint directory.
    Checkpoint(AttemptId),
    Probe(AttemptId),
    /// The reaper has gone without a daemon for as long as it may.
    Unattended,
    /// The node has finished its shutdown.
    Exit,
}

#[derive(Clone)]
pub(super) enum Call {
    /// With `false` it is a repeat, whose answer nobody waits for.
    Record(Vec<Batch>, bool),
    Renew(Renewal),
    Command(Command),
}
