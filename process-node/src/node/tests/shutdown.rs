use std::time::Duration;

use apollo_shared::model::ids::{JobId, LeaseGeneration};
use apollo_shared::stored::record::{Command, Ending, FileLocations, JobRecord, Presence};
use apollo_shared::wire::client::rpc::{Refusal, SoleCopies};
use apollo_shared::wire::peer::message::ToHost;

use super::harness::{HERE, Harness, PEER, task};
use crate::node::{Answer, Input, StopMode};

const NOTHING_LEFT: &str = "handed over all but []";

fn only_here() -> FileLocations {
    FileLocations { holders: vec![vec![HERE]], ..FileLocations::default() }
}

fn on_both() -> FileLocations {
    FileLocations { holders: vec![vec![HERE, PEER]], ..FileLocations::default() }
}

/// An idle host whose hand-over has come to its first question. The peer manages job 1.
fn handing_over(mode: StopMode) -> Harness {
    let mut host = Harness::new();
    host.submit(PEER, &[]).expect([]);
    host.input(Input::Stop(mode)).expect(["announce Leaving"]);
    host.commit().expect(["list live jobs"]);
    host
}

/// As [`handing_over`], and it has found that job 1 runs and has files here.
fn with_a_live_job(mode: StopMode) -> Harness {
    let mut host = handing_over(mode);
    host.answer(Answer::LiveJobs(vec![JobId(1)])).expect(["list files from job 0"]);
    host.answer(Answer::FileLocations(Vec::new())).expect(["read job 1"]);
    host.answer(Answer::Job(Box::new(host.job(1)), FileLocations::default())).expect(["ask host 2 about job 1"]);
    host
}

/// As [`handing_over`], and it has found that job 1 has ended with a file on this host only, unlike job 2.
fn with_a_last_copy() -> Harness {
    let mut host = handing_over(StopMode::Thorough);
    host.answer(Answer::LiveJobs(Vec::new())).expect(["list files from job 0"]);
    let page = vec![(JobId(1), only_here()), (JobId(2), on_both())];
    host.answer(Answer::FileLocations(page)).expect(["list files from job 3"]);
    host.answer(Answer::FileLocations(Vec::new())).expect(["read job 1"]);
    host
}

fn settled(host: &Harness, files: FileLocations) -> Answer {
    Answer::Job(Box::new(JobRecord { settled: true, ..host.job(1) }), files)
}

#[test]
fn a_host_leaves_only_after_its_tasks_results_managers_and_vote_have_gone_in_that_order() {
    let mut host = Harness::new();
    host.input(Input::Voters(vec![HERE])).expect([]);
    host.submit(HERE, &[]).expect(["load job 1 in epoch 1"]);
    host.load().expect([]);
    host.dispatch(task(1, 4, 60)).expect(["start 1", "1 started"]);
    host.dispatch(task(2, 4, 60)).expect([]);

    host.input(Input::Stop(StopMode::AtOnce)).expect(["stop 1", "2 recalled", NOTHING_LEFT, "announce Leaving"]);
    host.commit().expect([]);
    host.dispatch(task(3, 1, 1)).expect(["3 bounced"]);
    host.exit(1, Ending::Cancelled).expect(["1 ended Evicted"]);
    host.tell(11, 1, ToHost::Recorded(vec![host.attempt(1)])).expect([]);
    host.command(Command::Takeover { job: JobId(1), epoch: host.job(1).epoch, manager: PEER })
        .expect(["announce Left"]);
    host.commit().expect([]);
    host.input(Input::Voters(vec![PEER])).expect(["exit"]);
}

#[test]
fn a_host_whose_task_will_not_end_exits_without_saying_that_it_has_left() {
    let mut host = Harness::new();
    host.dispatch(task(1, 4, 60)).expect(["start 1", "1 started"]);
    host.input(Input::Stop(StopMode::AtOnce)).expect(["stop 1", NOTHING_LEFT, "announce Leaving"]);
    host.commit().expect([]);
    host.wait(9).expect([]);
    host.wait(1).expect(["exit"]);
}

#[test]
fn a_host_that_cannot_reach_the_ledger_exits_all_the_same() {
    let mut host = Harness::new();
    host.input(Input::Stop(StopMode::Thorough)).expect(["announce Leaving"]);
    let failure = Input::Announced(Presence::Leaving, Err(Refusal::Unreachable("no leader".into())));
    host.input(failure).expect(["handed over all but []: no leader", "announce Leaving"]);
    host.wait(2).expect(["exit"]);
}

#[test]
fn the_last_host_hands_nothing_over_and_waits_for_nobody() {
    let mut host = Harness::new();
    host.input(Input::Voters(vec![HERE])).expect([]);
    host.command(Command::Presence { host: PEER, lease_generation: LeaseGeneration(1), presence: Presence::Left })
        .expect([]);
    host.input(Input::Stop(StopMode::Thorough)).expect([NOTHING_LEFT, "announce Leaving"]);
    host.commit().expect(["announce Left"]);
    host.commit().expect(["exit"]);
}

#[test]
fn a_host_that_has_been_forgotten_asks_to_be_stopped() {
    Harness::new().command(Command::Forget(HERE)).expect(["leave(forgotten)"]);
}

#[test]
fn files_are_listed_only_once_tasks_have_ended_and_their_results_are_recorded() {
    let mut host = Harness::new();
    host.dispatch(task(1, 4, 60)).expect(["start 1", "1 started"]);
    host.input(Input::Stop(StopMode::Thorough)).expect(["stop 1", "announce Leaving"]);
    host.commit().expect([]);
    host.exit(1, Ending::Exited(0)).expect(["1 ended Exited(0)"]);
    host.tell(11, 1, ToHost::Recorded(vec![host.attempt(1)])).expect(["list live jobs"]);
}

#[test]
fn a_last_copy_is_repaired_and_then_the_logs_are_copied() {
    let mut host = with_a_last_copy();
    host.answer(settled(&host, only_here())).expect(["have host 2 repair job 1"]);
    host.commit().expect(["read job 1"]);
    host.answer(settled(&host, on_both())).expect(["look for logs"]);
    host.answer(Answer::HasLogs(true)).expect(["name host 2 log holder"]);
    host.commit().expect(["copy logs to host 2"]);
    host.answer(Answer::LogsCopied(Ok(()))).expect([NOTHING_LEFT, "announce Leaving"]);
}

#[test]
fn a_job_that_two_repairs_do_not_help_and_logs_that_no_host_takes_are_reported() {
    let mut host = with_a_last_copy();
    for _ in 0..2 {
        host.answer(settled(&host, only_here())).expect(["have host 2 repair job 1"]);
        host.commit().expect(["read job 1"]);
    }
    host.answer(settled(&host, only_here())).expect(["look for logs"]);
    host.answer(Answer::HasLogs(true)).expect(["name host 2 log holder"]);
    host.commit().expect(["copy logs to host 2"]);
    let refusal = Refusal::Failed("no room".into());
    host.answer(Answer::LogsCopied(Err(refusal))).expect(["handed over all but [1]: no room", "announce Leaving"]);
}

#[test]
fn a_running_job_is_waited_for_until_its_manager_no_longer_relies_on_the_host() {
    let mut host = with_a_live_job(StopMode::Thorough);
    host.answer(Answer::SoleCopies(JobId(1), Some(SoleCopies::Copying))).expect(["read job 1"]);
    host.answer(Answer::Job(Box::new(host.job(1)), FileLocations::default())).expect(["ask host 2 about job 1"]);
    host.answer(Answer::SoleCopies(JobId(1), Some(SoleCopies::None))).expect(["look for logs"]);
    host.answer(Answer::HasLogs(false)).expect([NOTHING_LEFT, "announce Leaving"]);
}

#[test]
fn a_job_whose_manager_stays_silent_is_given_up() {
    let mut host = with_a_live_job(StopMode::Thorough);
    host.wait(15).expect([]);
    host.answer(Answer::SoleCopies(JobId(1), None)).expect(["look for logs"]);
    host.answer(Answer::HasLogs(false)).expect(["handed over all but [1]", "announce Leaving"]);
}

#[test]
fn a_time_limit_or_a_second_stop_cuts_the_hand_over_short() {
    let cut_short = ["handed over all but [1]: the daemon had to stop first", "announce Leaving"];
    with_a_live_job(StopMode::Within(Duration::from_secs(1))).wait(1).expect(cut_short);
    let mut host = with_a_live_job(StopMode::Thorough);
    host.input(Input::Stop(StopMode::Thorough)).expect([]);
    host.input(Input::Stop(StopMode::AtOnce)).expect(cut_short);
}
