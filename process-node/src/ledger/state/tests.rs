use std::sync::Arc;

use apollo_shared::model::ids::{Boot, Epoch, HostId, HostKey, JobId, JobKey, LeaseGeneration, TaskId};
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::stored::record::*;
use apollo_shared::stored::spec::Submission;
use apollo_shared::wire::peer::lease::{LEASE, Renewal};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::*;
use crate::ledger::leader::controller::Controller;

pub(crate) fn profile(host: u64) -> HostProfile {
    let (key, address) = (HostKey(host), ([127, 0, 0, 1], host as u16).into());
    HostProfile {
        key,
        name: "same".into(),
        address,
        capacity: Default::default(),
        labels: [].into(),
        stocks: Vec::new(),
        isolation: Default::default(),
        temporary: None,
        abilities: Vec::new(),
    }
}

fn join(host: u64, boot: u32) -> Command {
    Command::Join { profile: profile(host), id: None, boot: Boot(boot), rename: true }
}

fn submit(key: u64, after: Option<u64>) -> Command {
    let submission = Submission { spec: Arc::default(), blobs: Vec::new(), history: Vec::new() };
    let (key, after) = (JobKey(key), after.map(JobId).into_iter().collect());
    Command::Submit(Box::new(Submit {
        key,
        submission,
        tasks: 1,
        after,
        manager: HostId(1),
        input_holders: Vec::new(),
        initial_watermark: 1,
        at: Moment(0),
    }))
}

fn record(job: u64, epoch: u32, number: u64, end: Option<JobState>) -> Command {
    let (job, epoch, tasks) = (JobId(job), Epoch(epoch), vec![TaskRecord::default()]);
    let (end, (progress, input_holders, watermarks)) =
        (end.map(|state| JobEnd::bare(state, None, Moment(0))), Default::default());
    Command::Record(vec![Batch {
        job,
        epoch,
        number,
        tasks,
        progress,
        input_holders,
        watermarks,
        end,
        ..Batch::default()
    }])
}

fn run(records: &mut MemoryRecords, command: Command) -> Verdict {
    apply(records, command, &mut Vec::new()).unwrap()
}

fn after(commands: impl IntoIterator<Item = Command>) -> MemoryRecords {
    let mut records = MemoryRecords::new();
    commands.into_iter().for_each(|command| _ = run(&mut records, command));
    records
}

#[test]
fn a_restart_of_its_host_deposes_a_manager() {
    let mut records = after([join(1, 1), submit(7, None), join(1, 2)]);
    assert_eq!(run(&mut records, record(1, 1, 0, None)), Verdict::Recorded { deposed: vec![JobId(1)] });
    assert!(Reader(&records).tasks(JobId(1), TaskId(0)).unwrap().is_empty());
    assert_eq!(run(&mut records, record(1, 2, 0, None)), Verdict::Recorded { deposed: Vec::new() });
}

#[test]
fn a_retried_submit_makes_one_job_and_pruning_leaves_nothing_of_it() {
    let mut records = after([submit(7, None), submit(7, None), record(1, 1, 0, Some(JobState::Succeeded))]);
    assert_eq!(Reader(&records).jobs(JobId(0)).unwrap().len(), 1);
    run(&mut records, Command::Prune(Ended { at: Moment(0), job: JobId(1) }));
    assert!(records.keys().all(|key| key.starts_with(b"#")), "{records:?}");
}

#[test]
fn one_fast_clock_of_two_prunes_nothing_and_both_do() {
    let ended = after([join(1, 1), join(2, 1), submit(7, None), record(1, 1, 0, Some(JobState::Succeeded))]);
    let prunes = |years_ahead: [u64; 2]| {
        let mut controller = Controller::new(Moment(0));
        (0..20).any(|tick| {
            let now = Moment(0) + Controller::TICK * tick;
            for (host, years) in [1, 2].map(HostId).into_iter().zip(years_ahead) {
                let asked = now + Micros::from_secs(years * 365 * 86_400);
                let renewal = Renewal { host, boot: Boot(1), asked, ..Renewal::default() };
                controller.on_renewal(now, Reader(&ended), &renewal).unwrap();
            }
            controller.tick(now, Reader(&ended)).unwrap().iter().any(|command| matches!(command, Command::Prune(_)))
        })
    };
    assert_eq!([prunes([0, 1]), prunes([1, 1])], [false, true]);
}

#[test]
fn the_newest_jobs_are_found_across_the_gap_that_a_recovery_leaves() {
    let mut records = after([submit(7, None), submit(8, None)]);
    recover(&mut records, Moment(0)).unwrap();
    run(&mut records, submit(9, None));
    let ids = |before, count| {
        Vec::from_iter(Reader(&records).newest_jobs(JobId(before), count, |_| true).unwrap().iter().map(|job| job.id.0))
    };
    assert_eq!((ids(u64::MAX, 2), ids(1_000_003, 5), ids(0, 5)), (vec![1_000_003, 2], vec![2, 1], vec![]));
}

/// Ticks at the times given, with host 2 renewing its lease before each. Gives what was proposed, and when.
fn watch(times: impl Iterator<Item = u64>) -> Vec<(Micros, Command)> {
    let (mut records, mut controller, mut proposed) =
        (after([join(1, 1), join(2, 1), submit(7, None)]), Controller::new(Moment(0)), Vec::new());
    for time in times.map(Micros::from_millis) {
        let now = Moment(0) + time;
        let renewal = Renewal { host: HostId(2), boot: Boot(1), asked: now, ..Renewal::default() };
        controller.on_renewal(now, Reader(&records), &renewal).unwrap();
        for command in controller.tick(now, Reader(&records)).unwrap() {
            run(&mut records, proposed.push_mut((time, command)).1.clone());
        }
    }
    proposed
}

#[test]
fn a_spared_host_takes_no_job_over_while_a_busier_one_can() {
    let (records, late) = (after([join(1, 1), join(2, 1), join(3, 1), submit(7, None)]), Moment(0) + LEASE / 4);
    let successor = |is_spared| {
        let mut controller = Controller::new(Moment(0));
        (1..10).for_each(|tick| controller.note_running(Moment(0) + Controller::TICK * tick));
        let idle = Renewal { host: HostId(2), boot: Boot(1), asked: late, is_spared, ..Renewal::default() };
        for renewal in [Renewal { host: HostId(3), managers: 5, is_spared: false, ..idle.clone() }, idle] {
            controller.on_renewal(late, Reader(&records), &renewal).unwrap();
        }
        controller.tick(late, Reader(&records)).unwrap()
    };
    let takeover = |host| [Command::Takeover { job: JobId(1), epoch: Epoch(1), manager: HostId(host) }];
    assert_eq!([successor(false), successor(true)], [takeover(2), takeover(3)]);
}

#[test]
fn a_silent_hosts_job_moves_soon_and_the_host_is_lost_only_after_its_lease() {
    let [(moved, takeover), (lost, loss)] = watch((0..20_000).step_by(200)).try_into().unwrap();
    assert_eq!(takeover, Command::Takeover { job: JobId(1), epoch: Epoch(1), manager: HostId(2) });
    assert_eq!(
        loss,
        Command::Presence { host: HostId(1), lease_generation: LeaseGeneration(1), presence: Presence::Lost }
    );
    assert!(moved < Micros::from_secs(3) && lost > LEASE);
}

#[test]
fn a_host_that_joins_or_restarts_has_a_whole_lease_in_which_to_be_heard() {
    let (mut records, mut controller, mut losses) = (after([join(1, 1)]), Controller::new(Moment(0)), Vec::new());
    for millis in (0..60_000).step_by(200) {
        if millis == 30_000 {
            [join(1, 2), join(2, 1)].into_iter().for_each(|command| _ = run(&mut records, command));
        }
        for command in controller.tick(Moment(0) + Micros::from_millis(millis), Reader(&records)).unwrap() {
            losses.push(millis);
            run(&mut records, command);
        }
    }
    assert_eq!(losses, [12_000, 42_000, 42_000]);
}

#[test]
fn a_leader_that_stood_still_declares_nobody_lost() {
    assert_eq!(watch([0, 200, 60_000, 60_200].into_iter()), []);
}

fn command() -> impl Strategy<Value = Command> {
    let end = proptest::option::of(select(&[JobState::Succeeded, JobState::Failed]));
    let (job, epoch, host) =
        (|| (1..4u64).prop_map(JobId), || (1..4u32).prop_map(Epoch), || (1..3u32).prop_map(HostId));
    let presence = select(&[Presence::Up, Presence::Leaving, Presence::Left, Presence::Lost]);
    prop_oneof![
        (1..3u64, 0..3u32).prop_map(|(host, boot)| join(host, boot)),
        (0..4u64, proptest::option::of(1..4u64)).prop_map(|(key, after)| submit(key, after)),
        (1..4u64, 1..3u32, 0..2u64, end).prop_map(|(job, epoch, number, end)| record(job, epoch, number, end)),
        job().prop_map(|job| Command::Cancel { job, at: Moment(0) }),
        (job(), epoch(), host()).prop_map(|(job, epoch, manager)| Command::Retry { job, epoch, manager }),
        (job(), epoch(), host()).prop_map(|(job, epoch, manager)| Command::Takeover { job, epoch, manager }),
        (job(), epoch(), host()).prop_map(|(job, epoch, manager)| Command::Repair { job, epoch, manager }),
        (host(), 1..3u32, presence).prop_map(|(host, lease_generation, presence)| Command::Presence {
            host,
            lease_generation: LeaseGeneration(lease_generation),
            presence
        }),
        host().prop_map(Command::Forget),
        job().prop_map(|job| Command::Prune(Ended { at: Moment(0), job })),
    ]
}

proptest! {
    #[test]
    fn a_repeated_command_changes_nothing_and_every_open_job_has_one_manager(commands in vec(command(), 1..60)) {
        let mut records = MemoryRecords::new();
        for command in commands {
            run(&mut records, command.clone());
            let once = records.clone();
            run(&mut records, command);
            prop_assert!(records == once);
            let jobs = Reader(&records).jobs(JobId(0)).unwrap();
            prop_assert_eq!(Reader(&records).oldest_ended().unwrap().1, jobs.iter().filter(|job| job.settled).count() as u64);
            for host in [HostId(1), HostId(2)] {
                let open: Vec<_> = jobs.iter().filter(|job| job.needs_manager() && job.manager == host).cloned().collect();
                prop_assert_eq!(Reader(&records).managed_by(host).unwrap(), open);
            }
        }
    }
}

#[test]
fn a_recovered_ledger_forgets_a_scope_that_may_have_grown_since() {
    let scope = Vec::from_iter(Some(1..9));
    let batch = Batch { job: JobId(1), epoch: Epoch(1), scope: scope.clone(), ..Batch::default() };
    let mut records = after([join(1, 1), submit(1, None), Command::Record(vec![batch])]);
    assert_eq!(Reader(&records).scope(JobId(1)).unwrap(), scope);
    recover(&mut records, Moment(0)).unwrap();
    assert_eq!(Reader(&records).scope(JobId(1)).unwrap(), []);
}
