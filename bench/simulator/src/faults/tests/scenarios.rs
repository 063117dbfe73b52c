//! Scripts that are written out, each for one situation. Where that hangs on a race, a test tries a range of times.

use apollo_process_node::node::StopMode;
use apollo_shared::model::resources::{Bytes, MilliCpus, Resources};
use apollo_shared::stored::spec::JobSpec;

use super::*;
use crate::Job;
use crate::faults::script::{Crash, Scripted, add_submitted_file};

/// A job that is submitted after one second. Its tasks take one second, but those of a step `slow` take six.
fn job(steps: &str) -> Scripted {
    job_with(steps, |_| {})
}

fn job_with(steps: &str, change: impl FnOnce(&mut JobSpec)) -> Scripted {
    let compiled = Job::from_toml(&format!("axes.i.range = '1-3'\n{steps}"), |_| Micros::ZERO).unwrap();
    let mut spec = JobSpec::clone(compiled.plan.spec());
    change(&mut spec);
    let job = Job::new(spec, |step| Micros::from_secs(if step.name == "slow" { 6 } else { 1 })).unwrap();
    Scripted { job: Job { arrival: Micros::from_secs(1), ..job }, random: 0, doomed: None, after: Vec::new() }
}

/// Each host has one CPU, and each fault comes with its time in seconds.
fn script(hosts: usize, jobs: Vec<Scripted>, faults: &[(f64, Fault)]) -> Script {
    let faults: Vec<_> = faults.iter().map(|&(at, fault)| (Micros::from_secs_f64(at), fault)).collect();
    Script {
        hosts,
        capacity: Resources::new(MilliCpus::whole(1), Bytes::mib(1_024)),
        jobs,
        healed: faults.iter().map(|&(at, _)| at).max().unwrap_or_default(),
        faults,
        groups: Default::default(),
        tuning: Default::default(),
        feeds_per_check: 1,
        is_directory_hidden: false,
        has_executor: false,
        stays: Default::default(),
    }
}

/// Runs the script of each round, and sums what they exercised.
fn rounds(count: u32, script: impl Fn(u32) -> Script) -> Tally {
    let run = |round| run_script(&script(round), Rng::with_seed(round.into()), None, None);
    (0..count).fold(Tally::default(), |sum, round| sum + run(round).with_context(|| format!("round {round}")).unwrap())
}

/// What the checkers say of the sabotage, in the first round in which they notice it.
fn complaint(sabotage: Sabotage, script: &Script) -> String {
    let run = |round| run_script(script, Rng::with_seed(round), Some(sabotage), None).err();
    format!("{:#}", (0..4).find_map(run).expect("no checker noticed"))
}

const RESULTS: &str = "step.make = { each = ['i'], out.m = 'm/{i}' }";
const SLOW: &str = "step.slow.each = ['i']";

/// Three tasks in place and three in sandboxes, of six seconds each, on hosts of two CPUs.
fn six_slow_tasks(patience_percent: u64, faults: &[(f64, Fault)]) -> Script {
    let mut script = script(3, vec![job(SLOW), job("step.slow = { each = ['i'], out.m = 'm/{i}' }")], faults);
    (script.capacity.cpus, script.tuning.patience_percent) = (MilliCpus::whole(2), patience_percent);
    script
}

#[test]
fn no_task_starts_twice_when_one_daemon_or_all_are_restarted_or_killed() {
    let tally = rounds(16, |round| {
        let hosts = if round % 4 == 3 { 0..3 } else { round as usize % 4..round as usize % 4 + 1 };
        // The later time is just before the tasks end, so that they end with no daemon.
        let at = if round & 4 == 0 { 3.0 } else { 6.9 };
        let fault = |host| {
            if round & 8 == 0 { Fault::Stop(host, StopMode::Restart) } else { Fault::Crash(host, Crash::Daemon) }
        };
        six_slow_tasks(
            10,
            &Vec::from_iter(hosts.flat_map(|host| [(at, fault(host)), (at + 0.5, Fault::Restart(host))])),
        )
    });
    assert!(tally.reruns == 0 && tally.survivors > 0 && tally.renewed > 0, "{tally:?}");
}

#[test]
fn a_silent_host_is_waited_for_only_if_enough_work_is_at_stake() {
    let silence = |host| [(5.0, Fault::Pause(host)), (20.0, Fault::Resume(host))];
    let reruns = |percent| rounds(3, |host| six_slow_tasks(percent, &silence(host as usize))).reruns;
    // A host that is down counts as silent for 12 s, which leaves one second of work at stake here.
    assert_eq!((reruns(10), reruns(2_000)), (6, 0));
}

#[test]
fn a_task_with_checkpoints_loses_little_with_its_host_whether_or_not_its_manager_was_there() {
    for steps in [SLOW, "step.slow = { each = ['i'], out.m = 'm/{i}' }"] {
        for host in 0..3 {
            let jobs = || vec![job_with(steps, |spec| spec.steps[0].checkpoint = true)];
            let faults = [(6.5, Fault::Crash(host, Crash::Wipe)), (40.0, Fault::Restart(host))];
            // The task had run for five and a half seconds.
            let tally = rounds(1, |_| script(3, jobs(), &faults));
            assert!(tally.reruns == 1 && tally.resumed_secs >= 3, "{tally:?}");
        }
    }
}

/// A new manager asks a paused host for its attempts, and then gives one up, whose input is only on that host too.
#[test]
fn an_attempt_that_was_given_up_behind_a_question_about_it_is_not_waited_for_in_vain() {
    let steps = "step.make.out.m = 'm'\nstep.slow = { in.m = 'm', out.s = 's' }";
    let tally = rounds(9, |round| {
        let (host, back) = (round as usize % 3, 8.0 + f64::from(round / 3));
        script(3, vec![job(steps)], &[(2.5, Fault::Pause(host)), (back, Fault::Resume(host))])
    });
    assert!(tally.succeeded == 9 && tally.revived > 0, "{tally:?}");
}

#[test]
fn a_holder_that_is_heard_again_just_after_results_were_synced_without_it_does_not_count_as_a_copy() {
    let tally = rounds(24, |round| {
        let (host, back) = (round as usize % 2, 8.0 + f64::from(round / 2) * 0.04);
        let steps = "step.make.out.m = 'm'\nstep.slow.after = ['make']";
        script(2, vec![job(steps)], &[(4.0, Fault::Pause(host)), (back, Fault::Resume(host))])
    });
    assert!(tally.single_copies > 0 && tally.repairs > 0, "{tally:?}");
}

#[test]
fn a_result_whose_only_holder_is_wiped_before_the_job_ends_is_made_again() {
    let tally = rounds(2, |round| {
        let host = round as usize;
        let faults = [
            (0.5, Fault::FullDisk(1 - host, true)),
            (4.0, Fault::Crash(host, Crash::Wipe)),
            (5.0, Fault::FullDisk(1 - host, false)),
            (5.0, Fault::Restart(host)),
        ];
        script(2, vec![job(&format!("{RESULTS}\nstep.slow.after = ['make']"))], &faults)
    });
    assert!(tally.rebuilt > 0 && tally.succeeded == 2, "{tally:?}");
}

#[test]
fn a_job_that_is_cancelled_after_its_last_task_keeps_the_inputs_that_a_retry_needs() {
    let tally = rounds(18, |round| {
        let (host, cancel) = (round as usize % 3, 2.05 + f64::from(round / 3) * 0.04);
        let mut faults = vec![(cancel, Fault::Cancel(0)), (3.0, Fault::Crash(host, Crash::Wipe))];
        faults.extend([(4.0, Fault::Restart(host)), (20.0, Fault::Retry(0))]);
        for host in 0..3 {
            faults.extend([(0.5, Fault::FullDisk(host, true)), (3.0, Fault::FullDisk(host, false))]);
        }
        script(3, vec![job_with("step.make.out.m = 'm'", add_submitted_file)], &faults)
    });
    assert!(tally.rebuilt > 0 && tally.succeeded == tally.jobs, "{tally:?}");
}

#[test]
fn two_steps_with_random_output_do_not_outdate_each_others_readers_for_ever() {
    let steps = "step.a = { each = ['i'], out.a = 'a/{i}' }
        step.b = { each = ['i'], in.a = 'a/{i}', out.b = 'b/{i}' }
        step.c = { in.a = 'a/{i}', out.c = 'c' }
        step.d = { each = ['i'], in.b = 'b/{i}', in.c = 'c', out.d = 'd/{i}' }";
    let tally = rounds(12, |round| {
        let (host, at) = (round as usize % 3, 2.7 + f64::from(round / 3));
        let faults = [(at, Fault::Crash(host, Crash::Wipe)), (at + 1.0, Fault::Restart(host))];
        script(3, vec![Scripted { random: u32::MAX, ..job(steps) }], &faults)
    });
    assert!(tally.rebuilt > 0 && tally.succeeded == tally.jobs, "{tally:?}");
}

#[test]
fn late_packets_for_a_wiped_host_do_not_reach_the_new_host_on_its_machine() {
    let faults = [
        (0.9, Fault::Cut(2, 3)),
        (8.0, Fault::Weather(Weather { lateness: 0.5, ..Weather::default() })),
        (16.0, Fault::Crash(2, Crash::Wipe)),
        (16.0, Fault::Weather(Weather::default())),
        (16.0, Fault::Mend),
        (16.1, Fault::Restart(2)),
    ];
    let tally = rounds(4, |_| script(3, vec![job(SLOW), job(SLOW), job(RESULTS)], &faults));
    assert!(tally.hosts_lost >= 4 && tally.succeeded == tally.jobs, "{tally:?}");
}

#[test]
fn the_late_start_of_a_broken_feed_does_not_depose_a_current_manager() {
    let stormy = Weather { loss: 0.3, repeats: 0.0, lateness: 0.4 };
    let faults = [(0.9, Fault::Weather(stormy)), (8.0, Fault::Weather(Weather::default()))];
    let tally = rounds(12, |_| script(3, vec![job(SLOW), job(SLOW), job(SLOW)], &faults));
    assert!(tally.takeovers > 0 && tally.succeeded == tally.jobs, "{tally:?}");
}

/// Two of three hosts stop just after each other, so the second may hold the last reachable copy of a result.
fn two_stops() -> Script {
    let stops = [(5.0, Fault::Stop(0, StopMode::AtOnce)), (5.5, Fault::Stop(1, StopMode::Thorough))];
    let restarts = [(9.0, Fault::Restart(0)), (9.0, Fault::Restart(1))];
    script(3, vec![job(RESULTS), job(RESULTS)], &[stops, restarts].concat())
}

#[test]
fn a_host_that_stops_has_the_last_reachable_copy_of_a_result_copied_first() {
    let tally = rounds(4, |_| two_stops());
    assert!(tally.handovers == 4 && tally.repairs > 0, "{tally:?}");
    assert!(complaint(Sabotage::Handover, &two_stops()).contains("the last reachable copy"));
}

#[test]
fn a_host_says_that_it_has_left_only_once_its_tasks_have_ended() {
    let stop = || script(3, vec![job(SLOW)], &[(2.0, Fault::Stop(0, StopMode::AtOnce)), (9.0, Fault::Restart(0))]);
    assert_eq!(rounds(2, |_| stop()).succeeded, 2);
    assert!(complaint(Sabotage::Stopping, &stop()).contains("said that it had left while a task ran"));
}

#[test]
fn after_a_failed_job_only_those_run_that_needed_it_to_end_and_not_to_succeed() {
    let chain = || {
        let after = |awaited| Scripted { after: vec![awaited], ..job(RESULTS) };
        let jobs =
            vec![Scripted { doomed: Some(0), ..job(SLOW) }, after((0, false)), after((0, true)), after((2, false))];
        script(3, jobs, &[(3.0, Fault::Crash(1, Crash::Kill)), (4.0, Fault::Restart(1))])
    };
    let tally = rounds(2, |_| chain());
    assert_eq!((tally.jobs, tally.succeeded), (8, 4));
    assert!(complaint(Sabotage::Dependencies, &chain()).contains("before the job that it runs after"));
}
