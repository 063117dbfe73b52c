use std::sync::Arc;

use apollo_shared::ids::{Epoch, HostId, HostKey, JobId, JobKey, TaskId};
use apollo_shared::record::{Batch, Command, HostProfile, JobEnd, JobState, TaskRecord, Verdict};
use apollo_shared::spec::Submission;
use apollo_shared::time::Moment;
use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

fn join(host: u64, start: u64) -> Command {
    let (key, address) = (HostKey(host), ([127, 0, 0, 1], 1).into());
    let profile = HostProfile { key, name: "same".into(), address, capacity: Default::default(), labels: [].into() };
    Command::Join { profile, start, rename: true }
}

fn submit(key: u64, after: Option<u64>) -> Command {
    let submission = Submission { spec: Arc::default(), blobs: Vec::new(), origin: HostId(1), history: Vec::new() };
    let after = after.map(JobId).into_iter().collect();
    Command::Submit { key: JobKey(key), submission, tasks: 1, after, manager: HostId(1), at: Moment(0) }
}

fn record(job: u64, epoch: u32, number: u64, end: Option<JobState>) -> Command {
    let (job, epoch, tasks) = (JobId(job), Epoch(epoch), vec![TaskRecord::default()]);
    let end = end.map(|state| JobEnd { state, cause: None, at: Moment(0), learnt: Vec::new() });
    Command::Record(vec![Batch { job, epoch, number, tasks, progress: Default::default(), end }])
}

fn run(records: &mut MemoryRecords, command: Command) -> Verdict {
    apply(records, command, &mut Vec::new()).unwrap()
}

#[test]
fn a_restart_of_its_host_deposes_a_manager() {
    let mut records = MemoryRecords::new();
    [join(1, 1), submit(7, None), join(1, 2)].into_iter().for_each(|command| _ = run(&mut records, command));
    assert_eq!(run(&mut records, record(1, 1, 0, None)), Verdict::Recorded { deposed: vec![JobId(1)] });
    assert!(Reader(&records).tasks(JobId(1), TaskId(0)).unwrap().is_empty());
    assert_eq!(run(&mut records, record(1, 2, 0, None)), Verdict::Recorded { deposed: Vec::new() });
}

fn command() -> impl Strategy<Value = Command> {
    let end = proptest::option::of(proptest::sample::select(&[JobState::Succeeded, JobState::Failed]));
    prop_oneof![
        (1..3u64, 0..3u64).prop_map(|(host, start)| join(host, start)),
        (0..4u64, proptest::option::of(1..4u64)).prop_map(|(key, after)| submit(key, after)),
        (1..4u64, 1..3u32, 0..2u64, end).prop_map(|(job, epoch, number, end)| record(job, epoch, number, end)),
        (1..4u64).prop_map(|job| Command::Cancel { job: JobId(job), at: Moment(0) }),
        (1..4u64, 1..3u32).prop_map(|(job, epoch)| Command::Retry {
            job: JobId(job),
            epoch: Epoch(epoch),
            manager: HostId(1)
        }),
    ]
}

proptest! {
    #[test]
    fn a_repeated_command_changes_nothing_and_every_unsettled_job_has_a_manager(commands in vec(command(), 1..40)) {
        let mut records = MemoryRecords::new();
        for command in commands {
            run(&mut records, command.clone());
            let once = records.clone();
            run(&mut records, command);
            prop_assert!(records == once);
            let mut open = Reader(&records).jobs(JobId(0)).unwrap();
            open.retain(|job| !job.settled);
            prop_assert_eq!(Reader(&records).managed_by(HostId(1)).unwrap(), open);
        }
    }
}
