use apollo_shared::model::ids::{AttemptId, Epoch, JobId, LeaseGeneration};
use apollo_shared::model::sharing::Class;
use apollo_shared::model::time::Micros;
use apollo_shared::stored::record::{Command, Ending, Presence};
use apollo_shared::wire::peer::message::{Dispatch, GangOrder, GangPlace, ToHost};

use super::harness::{HERE, Harness, room, task};

const SUCCESS: Ending = Ending::Exited(0);

fn of_job(job: u64, epoch: u32, task: Dispatch) -> Dispatch {
    Dispatch { attempt: AttemptId { job: JobId(job), epoch: Epoch(epoch), ..task.attempt }, ..task }
}

fn patient_for(secs: u64, task: Dispatch) -> Dispatch {
    Dispatch { patience: Micros::from_secs(secs), ..task }
}

fn opportunistic(mut task: Dispatch) -> Dispatch {
    task.info.class = Class::Opportunistic;
    task
}

fn exclusive(lease_generation: u32, mut task: Dispatch) -> Dispatch {
    (task.work.is_exclusive, task.info.lease_generation) = (true, LeaseGeneration(lease_generation));
    task
}

#[test]
fn a_task_starts_when_there_is_room_and_its_manager_hears_of_its_start_and_end() {
    let mut host = Harness::new();
    host.dispatch(task(1, 3, 10)).expect(["start 1", "1 started"]);
    host.dispatch(task(2, 2, 10)).expect([]);
    host.exit(1, SUCCESS).expect(["1 ended Exited(0)", "start 2", "2 started"]);
}

#[test]
fn a_short_task_is_backfilled_and_one_that_would_delay_a_wide_task_is_not() {
    let mut host = Harness::new();
    host.dispatch(task(1, 2, 10)).expect(["start 1", "1 started"]);
    host.dispatch(task(2, 4, 10)).expect([]);
    host.dispatch(task(3, 1, 60)).expect([]);
    host.dispatch(task(4, 1, 5)).expect(["start 4", "4 started out of turn"]);
}

#[test]
fn a_better_jobs_task_is_requeued_ahead_of_one_that_came_earlier() {
    let mut host = Harness::new();
    host.dispatch(of_job(12, 1, task(1, 4, 10))).expect(["start 1", "1 started"]);
    host.dispatch(of_job(12, 1, task(2, 4, 10))).expect([]);
    host.dispatch(task(3, 4, 10)).expect([]);
    host.exit(1, SUCCESS).expect(["1 ended Exited(0)", "start 3", "3 started out of turn"]);
}

#[test]
fn a_manager_is_told_only_of_a_start_that_it_does_not_expect() {
    let (mut host, mut foreseen) = (Harness::new(), of_job(12, 1, task(2, 4, 10)));
    foreseen.info.predicted.wait = Micros::from_secs(10);
    host.dispatch(task(1, 4, 10)).expect(["start 1", "1 started"]);
    host.dispatch(foreseen).expect([]);
    assert_eq!(host.told_starts, []);
    host.dispatch(task(3, 4, 30)).expect([]);
    assert_eq!(host.told_starts, [(3, 10), (2, 40)]);
}

#[test]
fn a_task_that_would_wait_too_long_is_bounced() {
    let mut host = Harness::new();
    host.dispatch(task(1, 4, 10)).expect(["start 1", "1 started"]);
    host.dispatch(patient_for(5, task(2, 1, 1))).expect(["2 bounced"]);
    host.dispatch(patient_for(15, task(3, 1, 1))).expect([]);
}

#[test]
fn a_queued_task_is_recalled_when_its_manager_asks_or_the_task_ahead_overruns() {
    let mut host = Harness::new();
    host.dispatch(task(1, 4, 2)).expect(["start 1", "1 started"]);
    host.dispatch(task(2, 4, 1)).expect([]);
    host.tell(11, 1, ToHost::Recall(host.attempt(1))).expect([]);
    host.tell(11, 1, ToHost::Recall(host.attempt(2))).expect(["2 recalled"]);
    host.dispatch(patient_for(3, task(3, 4, 1))).expect([]);
    host.wait(4).expect(["3 recalled"]);
}

#[test]
fn an_opportunistic_task_is_frozen_while_a_regular_one_needs_its_cpus() {
    let mut host = Harness::new();
    host.dispatch(opportunistic(task(1, 4, 60))).expect(["start 1", "1 started"]);
    host.dispatch(task(2, 1, 10)).expect(["start 2", "2 started", "freeze 1", "1 frozen"]);
    host.exit(2, SUCCESS).expect(["2 ended Exited(0)", "thaw 1", "1 thawed"]);
}

#[test]
fn an_opportunistic_task_is_killed_for_its_memory_and_the_regular_one_starts_once_it_is_gone() {
    let mut host = Harness::new();
    host.dispatch(opportunistic(Dispatch { need: room(1, 3), ..task(1, 1, 60) })).expect(["start 1", "1 started"]);
    host.dispatch(Dispatch { need: room(1, 2), ..task(2, 1, 10) }).expect(["kill 1"]);
    host.exit(1, Ending::Preempted).expect(["1 ended Preempted", "start 2", "2 started"]);
}

#[test]
fn once_the_lease_has_run_out_only_tasks_that_may_run_twice_start() {
    let mut host = Harness::new();
    host.dispatch(exclusive(1, task(1, 4, 60))).expect(["start 1", "1 started"]);
    host.dispatch(exclusive(1, task(2, 1, 1))).expect([]);
    host.is_cut_off = true;
    host.wait(12).expect(["2 recalled"]);
    host.exit(1, SUCCESS).expect(["1 ended Exited(0)"]);
    host.dispatch(exclusive(1, task(3, 1, 1))).expect(["3 bounced"]);
    host.dispatch(task(4, 1, 1)).expect(["start 4", "4 started"]);
}

#[test]
fn a_host_that_was_lost_and_taken_back_refuses_exclusive_tasks_of_its_old_lease() {
    let mut host = Harness::new();
    let presence = |presence| Command::Presence { host: HERE, lease_generation: LeaseGeneration(1), presence };
    host.command(presence(Presence::Lost)).expect([]);
    host.command(presence(Presence::Up)).expect(["lease generation 2"]);
    host.dispatch(exclusive(1, task(1, 1, 1))).expect(["1 bounced"]);
    host.dispatch(exclusive(2, task(2, 1, 1))).expect(["start 2", "2 started"]);
}

#[test]
fn a_new_manager_adopts_what_runs_and_the_old_one_is_fenced_out() {
    let mut host = Harness::new();
    host.dispatch(task(1, 3, 10)).expect(["start 1", "1 started"]);
    host.dispatch(task(2, 3, 10)).expect([]);
    host.tell(11, 2, ToHost::Adopt).expect(["2 recalled", "holding [1]"]);
    host.dispatch(task(3, 1, 1)).expect([]);
    host.tell(11, 1, ToHost::Stop).expect([]);
    host.tell(11, 2, ToHost::Stop).expect(["stop 1"]);
}

#[test]
fn a_follower_that_is_given_up_is_evicted_and_one_that_is_halted_is_only_stopped() {
    let mut host = Harness::new();
    for serial in [1, 2] {
        let mut follower = task(serial, 1, 10);
        follower.work.gang = Some(Box::new(GangPlace { rank: 1, size: 2, agents: Vec::new() }));
        let commit = ToHost::Gang(follower.attempt, GangOrder::Commit);
        host.dispatch(follower).tell(11, 1, commit).expect([&format!("start {serial}"), &format!("{serial} started")]);
    }
    host.tell(11, 1, ToHost::Supersede(host.attempt(1))).expect(["evict 1"]);
    host.tell(11, 1, ToHost::Halt(host.attempt(2))).expect(["stop 2"]);
}

#[test]
fn a_result_is_kept_for_a_new_manager_until_the_ledger_has_it() {
    let mut host = Harness::new();
    host.dispatch(task(1, 1, 1)).expect(["start 1", "1 started"]);
    host.exit(1, SUCCESS).expect(["1 ended Exited(0)"]);
    host.tell(11, 2, ToHost::Adopt).expect(["holding [1]"]);
    host.tell(11, 2, ToHost::Recorded(vec![host.attempt(1)])).expect([]);
    host.tell(11, 3, ToHost::Adopt).expect(["holding []"]);
}
